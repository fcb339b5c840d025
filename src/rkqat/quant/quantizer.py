"""The quantizer of one activation tensor."""

import torch
from torch import Tensor, distributed, nn

from rkqat.quant.grid import (
    HIGHEST,
    STEPS,
    Grid,
    grid_from,
    scale_spanning,
    straight_through,
    symmetric_ends,
)
from rkqat.quant.scheme import Scheme
from rkqat.quant.tail import Tail

EMA_MOMENTUM = 0.01


class Quantizer(nn.Module):
    """Holds a range as its lower end and the logarithm of its scale, which stays positive."""

    low: Tensor

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme
        self.frozen = False
        self.widening = 1.0
        self.register_buffer("low", torch.tensor(0.0))
        self.log_scale = nn.Parameter(torch.tensor(1 / STEPS).log(), scheme.scale == "learned")

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor) -> None:
        if self.scheme.symmetric_activations:
            low, high = symmetric_ends(low, high)
        self.low.copy_(low.clamp(max=0))
        self.log_scale.copy_(scale_spanning(low, high).log())

    def grid(self) -> Grid:
        # A frozen scale gets no gradient at all, so the optimizer's momentum cannot move it.
        log_scale = self.log_scale.detach() if self.frozen else self.log_scale
        scale = log_scale.exp() * self.widening
        if self.scheme.symmetric_activations:
            return Grid(scale, torch.zeros_like(self.low))
        return grid_from(self.low, scale)

    def forward(self, tail: Tail, fused: bool = False) -> Tensor:
        if self.scheme.scale == "ema" and self.training and not self.frozen:
            self._follow(*(end.float() for end in tail.activated().detach().aminmax()))
        grid = self.grid()
        if self.scheme.lsq_gradient:
            factor = (tail.values[0].numel() * HIGHEST) ** -0.5
            grid = Grid(*(straight_through(part * factor, part) for part in grid))
        return tail.rounded(grid, fused)

    def _follow(self, low: Tensor, high: Tensor) -> None:
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(ends := torch.stack([-low, high]), distributed.ReduceOp.MAX)
            low, high = -ends[0], ends[1]
        if self.scheme.symmetric_activations:
            low, high = symmetric_ends(low, high)
        current_high = self.low + self.log_scale.exp() * STEPS
        self.set_range(self.low.lerp(low, EMA_MOMENTUM), current_high.lerp(high, EMA_MOMENTUM))
