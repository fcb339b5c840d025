"""A convolution whose BN is folded into the weights that get quantized."""

import copy
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from rkqat.quant.grid import Grid, straight_through


class FoldedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None) -> None:
        super().__init__()
        self.conv, self.norm = copy.deepcopy(conv), copy.deepcopy(norm)
        self.norm_frozen = False
        self.settled = False
        self.input_means: Tensor | None = None
        """By channel. With them, it trains in bfloat16 on a CPU."""

    def gain(self) -> Tensor:
        """What BN multiplies each output channel by."""
        if self.norm is None:
            return self.conv.weight.new_ones(self.conv.out_channels)
        assert self.norm.running_var is not None
        return self.norm.weight * torch.rsqrt(self.norm.running_var + self.norm.eps)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of the one convolution that equals this one and its BN."""
        gain = self.gain()
        bias = torch.zeros_like(gain) if self.conv.bias is None else self.conv.bias
        if self.norm is not None:
            assert self.norm.running_mean is not None
            bias = (bias - self.norm.running_mean) * gain + self.norm.bias
        return self.conv.weight * gain.view(-1, 1, 1, 1), bias

    @torch.no_grad()
    def set_folded(self, weight: Tensor, bias: Tensor) -> None:
        """Makes `folded` give these, with BN's statistics and gain as they are."""
        shift = self.conv.bias if self.norm is None else self.norm.bias
        if shift is not None:
            shift += bias - self.folded()[1]
        gain = self.gain().view(-1, 1, 1, 1)
        self.conv.weight.copy_((weight / gain).where(gain != 0, self.conv.weight))

    def fold(self) -> None:
        """Folds for good: BN and its parameters are gone afterwards."""
        self.conv.weight, self.conv.bias = (nn.Parameter(each.detach()) for each in self.folded())
        self.norm = None

    def settle(self, grid_of: Callable[[Tensor], Grid] | None) -> None:
        """Folds and rounds for good, so that no later call has to."""
        self.fold()
        if grid_of:
            self.conv.weight.copy_(grid_of(self.conv.weight).snap(self.conv.weight))
        self.settled = True

    def settle_in_bfloat16(self, input_means: Tensor) -> None:
        weight, bias = self._in_bfloat16(*self.folded(), input_means)
        self.settle(None)
        self.conv.weight, self.conv.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)

    def forward(self, inputs: Tensor, grid_of: Callable[[Tensor], Grid] | None) -> Tensor:
        """Rounds the folded weights to the grid that `grid_of` gives for them; None is float."""
        if self.settled:
            return self._convolve(inputs, self.conv.weight, self.conv.bias)
        weight, bias = self.folded()
        snapped = grid_of(weight).snap(weight.detach()) if grid_of else weight
        if self.norm is None or self.norm_frozen or not self.training:
            weight = straight_through(weight, snapped)
            if self.training and self.input_means is not None:
                weight, bias = self._in_bfloat16(weight, bias, self.input_means)
            return self._convolve(inputs, weight, bias)
        return self.norm(self.convolve_unfolded(inputs, snapped - weight))

    def convolve_unfolded(self, inputs: Tensor, folded_error: Tensor | None = None) -> Tensor:
        """Compute BatchNorm's input. `folded_error`, the quantization error of the folded weight,
        is divided by BatchNorm's scale and added to the weight."""
        weight = self.conv.weight
        if folded_error is not None:
            gain = self.gain().view(-1, 1, 1, 1)
            weight = weight + (folded_error / gain.where(gain != 0, 1)).detach()
        return self._convolve(inputs, weight, self.conv.bias)

    def _in_bfloat16(self, weight: Tensor, bias: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        """The short weights, and a float32 bias that makes up for their mean error. Otherwise
        whole channels would shift, and training would learn to undo what the NPU never does."""
        short = weight.bfloat16()
        error = (weight.detach() - short.detach()).unflatten(0, (self.conv.groups, -1))
        shifts = (error * means.view(self.conv.groups, 1, -1, 1, 1)).sum((2, 3, 4))
        return short, bias + shifts.flatten()

    def _convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        conv = self.conv
        if weight.dtype == torch.bfloat16:
            # conv2d would insist on a bfloat16 bias.
            padding = cast(tuple[int, ...], conv.padding)
            return torch.mkldnn_convolution(
                inputs.bfloat16(), weight, bias, padding, conv.stride, conv.dilation, conv.groups
            )
        return functional.conv2d(
            inputs, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups
        )
