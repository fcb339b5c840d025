"""Ultralytics' detection loss, on a Network's outputs."""

from collections.abc import Collection
from types import SimpleNamespace

import torch
from torch import Tensor

from rkqat.detector.library import DEFAULT_CFG, v8DetectionLoss
from rkqat.detector.model import Detector


def joined(outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Box logits and class logits of all strides, as (image, channel, anchor)."""
    boxes, scores = (
        torch.cat([level.flatten(2) for level in outputs[start::2]], 2) for start in (0, 1)
    )
    return boxes, scores


class DetectionLoss:
    def __init__(self, detector: Detector, labelled: Collection[int], device: torch.device) -> None:
        """Only the `labelled` classes count: the others are unknown in the images, not absent."""
        count = len(detector.names)
        head = SimpleNamespace(
            stride=torch.tensor(detector.strides).float(), nc=count, reg_max=detector.box_bins
        )
        # All that the loss reads from a model.
        self.criterion = v8DetectionLoss(
            SimpleNamespace(
                parameters=lambda: iter([torch.empty(0, device=device)]),
                args=DEFAULT_CFG,
                model=[head],
                class_weights=torch.tensor([float(index in labelled) for index in range(count)]),
            )
        )

    def __call__(self, logits: list[Tensor], batch: dict[str, Tensor]) -> Tensor:
        """The box, class and DFL terms together, for one image."""
        boxes, scores = joined(logits)
        terms, _ = self.criterion({"boxes": boxes, "scores": scores, "feats": logits[::2]}, batch)
        return terms.sum() / len(boxes)
