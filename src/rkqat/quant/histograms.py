"""What the float network's tensors hold on sample images."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

BINS = 2**16  # one for each float16 value, which is fine near zero whatever the outliers
Part = tuple[str, int]
"""A tensor and, for a concat, the index of one of its inputs; otherwise 0."""


class Histograms:
    def __init__(self, device: torch.device) -> None:
        self.counts: dict[Part, Tensor] = defaultdict(lambda: torch.zeros(BINS, device=device))

    def add(self, part: Part, values: Tensor, gradients: Tensor | None = None) -> None:
        """Each value counts once, or as its squared gradient."""
        bins = _flat(values.half()).view(torch.uint16).int()
        weights = None if gradients is None else _flat(gradients * gradients)
        self.counts[part] += bins.bincount(weights, BINS)

    def read(self) -> Mapping[Part, tuple[Tensor, Tensor]]:
        """The values that occurred, and how much each counts."""
        filled = {part: counts.nonzero()[:, 0] for part, counts in self.counts.items()}
        return {
            part: (bins.to(torch.uint16).view(torch.float16).float(), self.counts[part][bins])
            for part, bins in filled.items()
        }


def _flat(values: Tensor) -> Tensor:
    return values.permute(0, 2, 3, 1).flatten()  # no copy, in channels-last layout
