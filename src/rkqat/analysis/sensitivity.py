"""How far each rounding in the twin moves the float model's detections.

One backward pass gives the effect of all of them: the gradient of a random sum of the detections,
times a rounding's actual error, has on average the square of the shift that this error causes.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rkqat.detector.loss import joined
from rkqat.hardware import side_by_side
from rkqat.quant.graph import INPUT
from rkqat.quant.network import FLOAT, Network

LEAST_CONFIDENCE = 0.1
SIDE_WEIGHT = 2
"""A side that moves by 1% of its box counts like a confidence that moves by 0.02."""


@dataclass(frozen=True)
class Shifts:
    """Summed squares. Independent roundings add up."""

    weights: Counter[str]
    """By convolution."""
    tensors: Counter[str]


def detection_shifts(reference: Network, twin: Network, images: Iterable[np.ndarray]) -> Shifts:
    convs = [op for op in twin.graph.convs if op.name in twin.placement.int8_ops]
    placement, reference = twin.placement, reference.for_inference()
    rounded = sorted((placement.rounded_when_written | placement.rounded_when_read) - {INPUT})
    grids = {name: twin.quantizer(name).grid() for name in rounded}
    network = twin.for_inference()
    network.placement = FLOAT  # `observe` rounds instead, where autograd does not see it
    parameters = [p for op in convs for p in network.conv(op).parameters()]
    originals = [p for op in convs for p in reference.conv(op).parameters()]
    changes = [ours - theirs for ours, theirs in zip(parameters, originals, strict=True)]
    network.requires_grad_()

    def effects_on(numbered: tuple[int, np.ndarray]) -> list[float]:
        seed, image = numbered
        pixels = torch.from_numpy(image)[None].to(network.device)
        tensors, errors = {}, {}

        def observe(name: str, values: Tensor) -> None:
            if name in grids:
                tensors[name], errors[name] = values, grids[name].snap(values.data) - values.data
                values.data += errors[name]

        with torch.no_grad():
            expected = reference(pixels)
        probe = _probe(network(pixels, observe=observe), expected, seed)
        gradients = torch.autograd.grad(probe, [*parameters, *map(tensors.__getitem__, rounded)])
        causes = [*changes, *map(errors.__getitem__, rounded)]
        return [(a * b).sum().item() for a, b in zip(gradients, causes, strict=True)]

    effects = np.nan_to_num(list(side_by_side(effects_on, enumerate(images))))
    # A convolution's bias makes up for its weights, so the two are one cause.
    of_weights = effects[:, : len(parameters)].reshape(len(effects), -1, 2).sum(2)
    of_tensors = effects[:, len(parameters) :]
    return Shifts(_squares([op.name for op in convs], of_weights), _squares(rounded, of_tensors))


def _squares(names: list[str], effects: np.ndarray) -> Counter[str]:
    return Counter(dict(zip(names, np.square(effects).sum(0).tolist(), strict=True)))


def _probe(outputs: list[Tensor], expected: list[Tensor], seed: int) -> Tensor:
    """The confidences and sides of the float model's detections, each with a random sign."""
    (boxes, scores), (true_boxes, true_scores) = joined(outputs), joined(expected)
    detected = true_scores[0] >= LEAST_CONFIDENCE
    anchors = detected.any(0)
    sides, true_sides = (_distances(each[0, :, anchors]) for each in (boxes, true_boxes))
    sizes = true_sides + true_sides.roll(2, 0) + 1e-3
    weights = SIDE_WEIGHT * true_scores[0, :, anchors].amax(0).sqrt() / sizes
    values = torch.cat([scores[0, detected], (sides * weights).flatten()])
    signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return (values * signs.to(values)).sum()


def _distances(logits: Tensor) -> Tensor:
    shares = logits.unflatten(0, (4, -1)).softmax(1)
    return torch.arange(shares.shape[1]).to(shares) @ shares
