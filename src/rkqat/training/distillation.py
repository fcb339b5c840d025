"""The loss that pulls the quantized network towards the float one. It needs no labels."""

import torch
from torch import Tensor
from torch.nn import functional

from rkqat.detector.loss import joined


def distillation_loss(student: list[Tensor], teacher: list[Tensor]) -> Tensor:
    """KL divergence of the class scores, plus that of the box bins weighted by the top score.

    Both lists hold logits. The sum is divided by the teacher's total confidence.
    """
    levels = zip(student[::2], student[1::2], teacher[::2], teacher[1::2], strict=True)
    by_level = [_sums(*map(_by_anchor, level)) for level in levels]
    divergence, confidence = torch.stack(by_level).sum(0)
    return divergence / confidence.clamp(min=1)


def _by_anchor(logits: Tensor) -> Tensor:
    return logits.permute(0, 2, 3, 1).flatten(0, 2)  # no copy, in channels-last layout


def _sums(boxes: Tensor, scores: Tensor, teacher_boxes: Tensor, teacher_scores: Tensor) -> Tensor:
    targets = teacher_scores.sigmoid()
    # The difference of two cross-entropies, taken before the sum, where it loses few digits.
    by_class = functional.softplus(scores) - functional.softplus(teacher_scores)
    by_class = by_class.addcmul(targets, teacher_scores - scores)
    bins, teacher_bins = (
        each.unflatten(1, (4, -1)).log_softmax(2) for each in (boxes, teacher_boxes)
    )
    by_bin = teacher_bins.exp() * (teacher_bins - bins)
    confidence = targets.amax(1)
    divergence = by_class.sum() + (by_bin.sum((1, 2)) * confidence).sum() / 4
    return torch.stack([divergence, confidence.sum()])


class CurvatureProbe:
    """A random sum of the logits, whose squared gradient is on average the distillation loss's
    second derivative at the float model (its Fisher information), up to the divisor."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, logits: list[Tensor]) -> Tensor:
        boxes, scores = joined(logits)
        probabilities = scores.detach().sigmoid()
        bins = boxes.unflatten(1, (4, -1)).log_softmax(2)
        bin_weights = bins.detach().exp() * probabilities.amax(1)[:, None, None] / 4
        score_weights = probabilities * (1 - probabilities)
        return self._signed_sum(scores, score_weights) + self._signed_sum(bins, bin_weights)

    def _signed_sum(self, values: Tensor, weights: Tensor) -> Tensor:
        signs = torch.randint(2, values.shape, generator=self.generator).to(values) * 2 - 1
        return (values * weights.sqrt() * signs).sum()
