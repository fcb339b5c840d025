"""The elementwise end of an operation: its activation and its rounding.

Step by step, they cost about as much as the convolution before them. Fused, they are one pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rkqat.quant.compiling import compiled
from rkqat.quant.grid import Grid, fake_quantize

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
}


class Tail(NamedTuple):
    """Values that have yet to go through their activation."""

    values: Tensor
    activation: str | None = None

    def activated(self) -> Tensor:
        return ACTIVATIONS[self.activation](self.values) if self.activation else self.values

    def rounded(self, grid: Grid, fused: bool) -> Tensor:
        if not fused:
            return _rounded(self, grid)
        # Flat, every layer and batch size fits one kernel. In channels-last layout it is no copy.
        pixels = self.values.permute(0, 2, 3, 1)
        flat = compiled(_rounded)(self._replace(values=pixels.flatten()), grid)
        return flat.view(pixels.shape).permute(0, 3, 1, 2)


def _rounded(tail: Tail, grid: Grid) -> Tensor:
    """Rounds in float32, whatever type the convolutions work in."""
    exact = tail._replace(values=tail.values.float()).activated()
    return fake_quantize(exact, grid).to(tail.values.dtype)
