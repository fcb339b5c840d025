"""Narrows the range of the box logits without moving a box.

A side's distance comes from a softmax over its bins, so any amount may be taken off all of them.
Taking off a linear estimate of the top logit leaves the bins that matter in a narrow band.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from rkqat.quant.graph import INPUT, Op
from rkqat.quant.grid import grid_spanning
from rkqat.quant.network import Network

ANCHORS_PER_IMAGE = 64
MOST_SEARCHED = 8192
RIDGE = 1e-3
DEPTHS = torch.linspace(8, 16, 9)
"""Candidates for how far the range reaches below the estimated top logit."""
HEIGHTS = 2 * 8 ** torch.linspace(0, 1, 13)
"""And above it."""
ENOUGH_IMAGES, HEADROOM = 100, 4
"""Fewer images miss the rare high logits, and a side whose top bins are clipped moves far. So the
range gets this much more height for each factor of e that is missing."""


class BoxCentring:
    def __init__(self, network: Network) -> None:
        self.network, outputs = network, network.graph.outputs
        writers = {op.outputs[0]: op for op in network.graph.ops}
        self.levels = [
            (writers[boxes], scores)
            for boxes, scores in zip(outputs[::2], outputs[1::2], strict=True)
            if writers[boxes].name in network.placement.int8_ops
        ]
        self.anchors: dict[str, list[tuple[Tensor, Tensor]]] = {s: [] for _, s in self.levels}
        self.images = 0

    def read(self, tensors: Mapping[str, Tensor]) -> None:
        """Keeps the features of the most confident anchors."""
        self.images += len(tensors[INPUT])
        for op, scores in self.levels:
            confidence = tensors[scores].amax(1).flatten().sigmoid()
            top = confidence.topk(min(ANCHORS_PER_IMAGE * len(tensors[scores]), len(confidence)))
            features = tensors[op.inputs[0]].permute(0, 2, 3, 1).flatten(0, 2)
            self.anchors[scores].append((features[top.indices], top.values))

    @torch.no_grad()
    def apply(self) -> None:
        for op, scores in self.levels:
            self._centre(op, *map(torch.cat, zip(*self.anchors[scores], strict=True)))

    def _centre(self, op: Op, features: Tensor, confidence: Tensor) -> None:
        folded = self.network.conv(op)
        weight, bias = folded.folded()
        logits = functional.linear(features, weight.flatten(1), bias).unflatten(1, (4, -1))
        tops, confidence = logits.amax(2), confidence + 1e-12
        slopes, offsets = _linear_fit(features, tops, confidence)
        # The range has to suit images that the fit has not seen.
        estimates = _estimates_from_the_other_half(features, tops, confidence)
        low, high = _best_range(logits - estimates[..., None], confidence)
        high = high + HEADROOM * math.log(max(ENOUGH_IMAGES / self.images, 1))
        # A range with zero in its middle suits symmetric grids too.
        middle, bins = (low + high) / 2, logits.shape[2]
        folded.set_folded(
            weight - slopes.T.repeat_interleave(bins, 0).view_as(weight),
            bias - offsets.repeat_interleave(bins) - middle,
        )
        self.network.quantizer(op.outputs[0]).set_range(low - middle, high - middle)


def _estimates_from_the_other_half(features: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    estimates = torch.empty_like(targets)
    middle = len(targets) // 2
    first, second = slice(max(middle, 1)), slice(middle, None)
    for own, other in ((first, second), (second, first)):
        slopes, offsets = _linear_fit(features[other], targets[other], weights[other])
        estimates[own] = features[own] @ slopes + offsets
    return estimates


def _linear_fit(features: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    shares = weights / weights.sum()
    mean = shares @ features
    centred = (features - mean).double()
    weighted = centred.T * shares
    covariance = weighted @ centred
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-12)
    slopes = torch.linalg.solve(covariance, weighted @ targets.double()).float()
    return slopes, shares @ targets - mean @ slopes


def _best_range(logits: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
    """The one that moves the sides least, for the size of their boxes."""
    top = confidence.topk(min(MOST_SEARCHED, len(confidence)))
    logits = logits[top.indices]
    exact = _distances(logits)
    weights = top.values[:, None] / (exact + exact.roll(2, 1) + 1).square()
    ranges = torch.cartesian_prod(-DEPTHS, HEIGHTS).to(logits.device)
    costs = [
        ((_distances(grid_spanning(low, high).snap(logits)) - exact).square() * weights).sum()
        for low, high in ranges
    ]
    low, high = ranges[torch.stack(costs).argmin()]
    return low, high


def _distances(logits: Tensor) -> Tensor:
    return logits.softmax(2) @ torch.arange(logits.shape[2]).to(logits)
