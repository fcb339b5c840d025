"""How tensors are quantized. Placement says which ones."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from rkqat.quant.grid import Grid, weight_grid


@dataclass(frozen=True)
class Scheme:
    scale: Literal["learned", "ema", "fixed"] = "fixed"
    symmetric_activations: bool = False
    per_channel_weights: bool = True
    lsq_gradient: bool = False
    """Divides a scale's gradient by the root of (values in one image's tensor * highest level)."""

    def weight_grid(self, weight: Tensor) -> Grid:
        return weight_grid(weight, self.per_channel_weights)
