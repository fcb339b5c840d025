"""Runs a quantized Network on bytes, for CPUs with exact 8-bit dot products."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rkqat.quant.folding import FoldedConv
from rkqat.quant.graph import INPUT, Op
from rkqat.quant.grid import HIGHEST, LOWEST, STEPS, Grid
from rkqat.quant.network import Network
from rkqat.quant.placement import KEEP_THE_GRID

ONEDNN_ACTIVATIONS = {"silu": "swish", "relu": "relu", None: "none"}


class Coding(NamedTuple):
    """A grid for unsigned bytes."""

    scale: float
    zero: int


class Held(NamedTuple):
    """Bytes with their coding, or floats without one."""

    data: Tensor
    coding: Coding | None = None

    def values(self) -> Tensor:
        if self.coding is None:
            return self.data
        return self.data.float().sub_(self.coding.zero).mul_(self.coding.scale)

    def on(self, coding: Coding | None) -> Held:
        if coding is None or coding == self.coding:
            return self
        steps = (self.values() / coding.scale).round_()
        return Held(steps.add_(coding.zero).clamp_(0, STEPS).to(torch.uint8), coding)


class IntegerTwin:
    """Equals the network but for float32's errors in sums, which integers do not make."""

    def __init__(self, network: Network) -> None:
        self.network, self.placement = network.for_inference(), network.placement
        grids = {name: self.network.quantizer(name).grid() for name in self.placement.tensors}
        # A run that diverged is scored once more before its own check says so.
        self.codings = {
            name: Coding(float(grid.scale), int(grid.zero_point.nan_to_num()) - LOWEST)
            for name, grid in grids.items()
        }
        self.weight_grids = {
            op: network.scheme.weight_grid(network.conv(op).folded()[0])
            for op in network.graph.convs
            if op.name in self.placement.int8_ops and network.conv(op).conv.groups == 1
        }
        self.convs: dict[tuple[Op, torch.Size], Callable[..., Tensor]] = {}

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        graph, images = self.network.graph, pixels.permute(0, 3, 1, 2)
        as_it_is = INPUT in self.codings
        tensors = {INPUT: Held(images, self.codings[INPUT]) if as_it_is else Held(images / 255)}
        for op in graph.ops:
            rounds = self.placement.rounded_when_read if op.name in self.placement.int8_ops else ()
            inputs = [
                tensors[name].on(self.codings[name] if name in rounds else None)
                for name in op.inputs
            ]
            tensors |= zip(op.outputs, self._run(op, inputs), strict=True)
        return [tensors[name].values() for name in graph.outputs]

    def _run(self, op: Op, inputs: list[Held]) -> list[Held]:
        int8, first = op.name in self.placement.int8_ops, inputs[0]
        rounds = op.outputs[0] in self.placement.rounded_when_written
        coding = self.codings[op.outputs[0]] if rounds else None
        if op in self.weight_grids and first.coding and op.activation in ONEDNN_ACTIVATIONS:
            assert coding is not None
            if (key := (op, first.data.shape)) not in self.convs:
                self.convs[key] = _integer_conv(
                    self.network.conv(op), self.weight_grids[op], first, coding, op.activation
                )
            return [Held(self.convs[key](first.data), coding)]
        if op.kind in ("split", "resize"):  # PyTorch pools no bytes in this layout
            return [Held(t.values, first.coding) for t in self.network.run(op, [first.data], int8)]
        if op.kind == "concat" and coding:
            return [Held(torch.cat([each.on(coding).data for each in inputs], 1), coding)]
        (tail,) = self.network.run(op, [each.values() for each in inputs], int8)
        return [Held(tail.activated()).on(first.coding if op.kind in KEEP_THE_GRID else coding)]


def _integer_conv(
    folded: FoldedConv, grid: Grid, source: Held, target: Coding, activation: str | None
) -> Callable[[Tensor], Tensor]:
    """oneDNN takes no zero point for weights. So it convolves the input twice over, and each
    weight's steps from zero are split between the two."""
    conv, kernels = folded.conv, torch.ops.onednn
    assert source.coding is not None
    # Two bytes add up to -255 but not to 255.
    signs = torch.where(grid.zero_point == LOWEST, -1, 1)
    steps = grid.steps(conv.weight) * signs
    first = steps.clamp(LOWEST, HIGHEST)
    weight = torch.cat([first, steps - first], 1).to(torch.int8)
    scales = (grid.scale * signs).flatten().expand(len(weight)).contiguous()
    zeros = torch.zeros(len(weight), dtype=torch.long)
    window = conv.stride, conv.padding, conv.dilation, conv.groups
    batch, channels, *size = source.data.shape
    shape = [batch, 2 * channels, *size]
    packed = kernels.qconv_prepack(weight, scales, *source.coding, *window, shape)
    arguments: list[object] = [*source.coding, packed, scales, zeros, conv.bias, *window, *target]
    arguments += [None, ONEDNN_ACTIVATIONS[activation], [], ""]
    return lambda data: kernels.qconv_pointwise(torch.cat([data, data], 1), *arguments)
