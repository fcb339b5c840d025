"""The NPU's INT8 grid: value = (level - zero_point) * scale, for levels from -128 to 127."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

LOWEST, HIGHEST = -128, 127
STEPS = HIGHEST - LOWEST
SMALLEST_SCALE = 1e-9


class Grid(NamedTuple):
    scale: Tensor
    zero_point: Tensor
    """Whole numbers, held as floats."""

    def steps(self, values: Tensor) -> Tensor:
        """Each value's level, counted from the zero point."""
        # In two calls, which is several times faster with tensors for limits.
        steps = (values / self.scale).round_().clamp_(min=LOWEST - self.zero_point)
        return steps.clamp_(max=HIGHEST - self.zero_point)

    def snap(self, values: Tensor) -> Tensor:
        return self.steps(values).mul_(self.scale)


def straight_through(values: Tensor, rounded: Tensor) -> Tensor:
    """Exactly `rounded`, with the gradient of `values`."""
    return rounded.detach() + (values - values.detach())


def grid_from(low: Tensor, scale: Tensor) -> Grid:
    """The grid that starts at `low`, shifted by under half a step so that zero lies on it."""
    zero_point = (LOWEST - low / scale).clamp(LOWEST, HIGHEST)
    return Grid(scale, straight_through(zero_point, zero_point.round()))


def scale_spanning(low: Tensor, high: Tensor) -> Tensor:
    return ((high.clamp(min=0) - low.clamp(max=0)) / STEPS).clamp(min=SMALLEST_SCALE)


def grid_spanning(low: Tensor, high: Tensor) -> Grid:
    return grid_from(low.clamp(max=0), scale_spanning(low, high))


def symmetric_ends(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The narrowest range that covers both ends and has its zero point at 0."""
    scale = torch.maximum(low / LOWEST, high / HIGHEST).clamp(min=SMALLEST_SCALE)
    return scale * LOWEST, scale * HIGHEST


def weight_grid(weight: Tensor, per_channel: bool = True) -> Grid:
    """From each output channel's minimum to its maximum, or the tensor's, as the toolkit's is."""
    low, high = weight.detach().reshape(len(weight) if per_channel else 1, -1).aminmax(dim=1)
    return grid_spanning(low.view(-1, 1, 1, 1), high.view(-1, 1, 1, 1))


def fake_quantize(values: Tensor, grid: Grid) -> Tensor:
    """`grid.snap` for one grid, with gradients for the values, the scale and the zero point."""
    if not torch.is_grad_enabled():
        return grid.snap(values)
    return _FakeQuantize.apply(values, grid.scale, grid.zero_point)


class _FakeQuantize(torch.autograd.Function):
    """Learned step size quantization (Esser et al., 2020), in few passes over the activations."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        rounded = (values / scale).round_()
        snapped = rounded.clamp(min=LOWEST - zero_point).clamp_(max=HIGHEST - zero_point)
        inside = rounded.eq_(snapped)
        ctx.save_for_backward(values, snapped.mul_(scale), inside, scale)
        return snapped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        values, snapped, inside, scale = ctx.saved_tensors
        passed = gradient * inside
        if not any(ctx.needs_input_grad[1:]):
            return passed, None, None
        # Inside the range the scale moves the rounding error; outside, the clipped value.
        for_scale = torch.addcmul(snapped, values, inside, value=-1).mul_(gradient).sum() / scale
        for_zero_point = (passed.sum() - gradient.sum()) * scale
        return passed, for_scale, for_zero_point
