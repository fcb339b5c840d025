"""Rounds weights so that their errors cancel on real inputs (GPTQ: Frantar et al., 2022)."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from rkqat.quant.folding import FoldedConv
from rkqat.quant.grid import HIGHEST, LOWEST
from rkqat.quant.network import Network

PATCHES_ACROSS = 16
"""About this many patches are taken along each side of an image."""
LEAST_DAMPING, DAMPING = 0.01, 0.1
BLOCK, BAND = 64, 192


class Patches:
    """Running sums over the patches that a convolution reads, with their channels last."""

    def __init__(self, weight: Tensor) -> None:
        size = weight[0].numel()
        self.count, self.sums = 0, weight.new_zeros(size)
        self.products = weight.new_zeros(size, size)
        """Whole only on and above the diagonal."""

    def add(self, conv: nn.Conv2d, inputs: Tensor) -> None:
        rows, columns = map(int, conv.padding)
        windows = inputs.permute(0, 2, 3, 1)
        if rows or columns:
            windows = functional.pad(windows, (0, 0, columns, columns, rows, rows))
        for axis, side in enumerate(inputs.shape[2:]):
            step, gap = conv.stride[axis], conv.dilation[axis]
            step *= max(round(side / step / PATCHES_ACROSS), 1)
            reach = gap * (conv.kernel_size[axis] - 1) + 1
            windows = windows.unfold(1 + axis, reach, step)[..., ::gap]
        patches = windows.movedim(3, -1).reshape(-1, len(self.sums))
        self.count += len(patches)
        self.sums += patches.sum(0)
        for start in range(0, len(self.sums), BAND):
            rest = patches[:, start:]
            self.products[start : start + BAND, start:].addmm_(rest[:, :BAND].T, rest)

    @property
    def mean(self) -> Tensor:
        return self.sums / self.count

    def covariance(self) -> Tensor:
        """Damped more when there are few patches, where it tends to rounding to the nearest."""
        mean = self.mean.double()
        products = self.products.triu() + self.products.triu(1).T
        covariance = products.double() / self.count - mean.outer(mean)
        damping = LEAST_DAMPING + DAMPING * len(mean) / self.count
        variances = covariance.diagonal()
        # The floor keeps the matrix invertible where float32 sums cancel, as on blank images.
        floor = 1e-4 * self.products.diagonal().mean() / self.count + 1e-12
        variances += damping * (variances.abs() + variances.abs().mean()) / 2 + floor
        return covariance


class WeightRounding:
    """Of each INT8 convolution. Grouped ones are left as they are."""

    def __init__(self, network: Network) -> None:
        self.network = network
        # Convolutions that read one tensor through the same window see the same patches.
        self.groups: dict[tuple, list[FoldedConv]] = defaultdict(list)
        for op in network.graph.convs:
            conv = network.conv(op).conv
            if op.name in network.placement.int8_ops and conv.groups == 1:
                window = conv.kernel_size, conv.stride, conv.padding, conv.dilation
                self.groups[op.inputs[0], window].append(network.conv(op))
        self.patches = {key: Patches(g[0].conv.weight) for key, g in self.groups.items()}

    def read(self, tensors: Mapping[str, Tensor]) -> None:
        for key, group in self.groups.items():
            self.patches[key].add(group[0].conv, tensors[key[0]])

    @torch.no_grad()
    def apply(self) -> None:
        """Moves the weights onto their grids."""
        for key, group in self.groups.items():
            seen = self.patches.pop(key)
            order, spread = _compensation(seen.covariance())
            for folded in group:
                weight, bias = folded.folded()
                grid = self.network.scheme.weight_grid(weight)
                levels = _channels_last(weight / grid.scale + grid.zero_point).T[order]
                levels = _rounded(levels, spread)[order.argsort()].T
                levels = levels.reshape(weight.movedim(1, -1).shape).movedim(-1, 1)
                rounded = (levels - grid.zero_point) * grid.scale
                folded.set_folded(rounded, bias + _channels_last(weight - rounded) @ seen.mean)


def _channels_last(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).flatten(1)


def _compensation(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The order in which to round the inputs, and how much of each one's error each later one
    takes up. That is the inverse's Cholesky factor, found without forming the inverse."""
    order = covariance.diagonal().argsort(descending=True, stable=True)
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(covariance[backwards][:, backwards]).flip(0, 1)
    diagonal = upper.diagonal().diag()
    return order, torch.linalg.solve_triangular(upper, diagonal, upper=True, left=False).float()


def _rounded(levels: Tensor, spread: Tensor) -> Tensor:
    """Rounds one input's weights at a time, and moves the others to make up for the error."""
    levels = levels.contiguous()
    # A grid runs from the lowest weight to the highest, so those two must stay at its ends.
    ends = (levels == levels.amin(0)) | (levels == levels.amax(0))
    nearest = levels.round().clamp(LOWEST, HIGHEST)
    lowest, highest = nearest.where(ends, LOWEST), nearest.where(ends, HIGHEST)
    errors = torch.empty_like(levels)
    for start in range(0, len(levels), BLOCK):
        end = min(start + BLOCK, len(levels))
        for row in range(start, end):
            rounded = levels[row].round().clamp(lowest[row], highest[row])
            errors[row] = levels[row] - rounded
            levels[row] = rounded
            levels[row + 1 : end].addr_(spread[row, row + 1 : end], errors[row], alpha=-1)
        levels[end:] -= spread[start:end, end:].T @ errors[start:end]
    return levels
