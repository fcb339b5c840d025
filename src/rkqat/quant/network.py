"""Runs a Graph in PyTorch: in float, or as the twin of the NPU's INT8 model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from rkqat.quant.folding import FoldedConv
from rkqat.quant.graph import INPUT, Graph, Op
from rkqat.quant.placement import Placement
from rkqat.quant.quantizer import Quantizer
from rkqat.quant.scheme import Scheme
from rkqat.quant.tail import Tail

FLOAT, FIXED = Placement(), Scheme()
Observer = Callable[[str, Tensor], None]


class Network(nn.Module):
    def __init__(
        self,
        graph: Graph,
        convs: Mapping[str, FoldedConv],
        placement: Placement = FLOAT,
        scheme: Scheme = FIXED,
    ) -> None:
        super().__init__()
        self.graph, self.placement, self.scheme = graph, placement, scheme
        self.convs = nn.ModuleDict({_key(name): copy.deepcopy(c) for name, c in convs.items()})
        self.convs.requires_grad_()
        self.quantizers = nn.ModuleDict(
            {
                _key(tensor): Quantizer(scheme if tensor in placement.adjustable else FIXED)
                for tensor in placement.tensors
            }
        )
        self.shared_from: dict[str, str] = {}
        """For a tensor that uses another's quantizer, that other tensor."""
        self.eval().to(memory_format=torch.channels_last)

    def with_placement(self, placement: Placement, scheme: Scheme = FIXED) -> Network:
        """A copy with new, uncalibrated quantizers; with none, for an empty placement."""
        convs = {op.name: self.conv(op) for op in self.graph.convs}
        return Network(self.graph, convs, placement, scheme).to(self.device)

    @torch.no_grad()
    def for_inference(self, quantized: bool = True) -> Network:
        """A copy that computes what `eval()` would, with its weights folded and rounded once."""
        network = copy.deepcopy(self) if quantized else self.with_placement(FLOAT)
        for op in self.graph.convs:
            int8 = op.name in network.placement.int8_ops
            network.conv(op).settle(self.scheme.weight_grid if int8 else None)
        return network.eval().requires_grad_(False)

    @torch.no_grad()
    def input_means(self, pixels: Tensor) -> dict[Op, Tensor]:
        """What each convolution reads on average, by channel."""
        means: dict[str, Tensor] = {}
        self(pixels, observe=lambda name, values: means.update({name: values.mean((0, 2, 3))}))
        return {op: means[op.inputs[0]] for op in self.graph.convs}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def conv(self, op: Op) -> FoldedConv:
        return cast(FoldedConv, self.convs[_key(op.name)])

    def quantizer(self, tensor: str) -> Quantizer:
        return cast(Quantizer, self.quantizers[_key(self.shared_from.get(tensor, tensor))])

    def share_quantizer(self, owner: str, tensors: Iterable[str]) -> None:
        self.shared_from |= dict.fromkeys(tensors, owner)

    def get_extra_state(self) -> Tensor:
        names = self.placement.tensors
        return torch.tensor([names.index(self.shared_from.get(name, name)) for name in names])

    def set_extra_state(self, state: Tensor) -> None:
        names = self.placement.tensors
        owners = zip(names, (names[index] for index in state.tolist()), strict=True)
        self.shared_from = {name: owner for name, owner in owners if name != owner}

    def freeze(self, *, norms: bool, scales: bool) -> None:
        for module in self.modules():
            if isinstance(module, FoldedConv):
                module.norm_frozen = norms
            elif isinstance(module, Quantizer):
                module.frozen = scales

    def widen(self, factor: float) -> None:
        """Makes the ranges `factor` times as wide as their own scales say."""
        for tensor in self.placement.adjustable:
            self.quantizer(tensor).widening = factor

    def fold_norms(self) -> None:
        for conv in self.convs.values():
            cast(FoldedConv, conv).fold()

    def forward(
        self,
        pixels: Tensor,
        *,
        quantized: bool = True,
        logits: bool = False,
        fused: bool = False,
        observe: Observer | None = None,
    ) -> list[Tensor]:
        """The outputs, in float32, for uint8 images in NHWC layout, which is what the NPU takes.

        With `logits`, outputs that end in a sigmoid stop before it, as losses need.
        `fused` compiles what follows each convolution. `observe` sees each tensor before it is
        rounded.
        """
        tensors = self.normalize_input(pixels)
        if observe:
            observe(INPUT, tensors[INPUT])
        for op in self.graph.ops:
            tensors |= self.forward_op(
                op, tensors, quantized=quantized, logits=logits, fused=fused, observe=observe
            )
            for name in self.graph.released_tensors[op.name]:
                del tensors[name]
        return [tensors[name] for name in self.graph.outputs]

    @staticmethod
    def normalize_input(pixels: Tensor) -> dict[str, Tensor]:
        return {INPUT: pixels.permute(0, 3, 1, 2) / 255}

    def forward_op(
        self,
        op: Op,
        tensors: Mapping[str, Tensor],
        *,
        quantized: bool = True,
        logits: bool = False,
        fused: bool = False,
        observe: Observer | None = None,
    ) -> dict[str, Tensor]:
        """Compute the outputs of `op` from `tensors`. The options are those of `forward`."""
        placement, outputs = self.placement if quantized else FLOAT, self.graph.outputs

        def write(name: str, tail: Tail) -> Tensor:
            if name in outputs:
                tail = tail._replace(values=tail.values.float())
                if logits and tail.activation == "sigmoid":
                    return tail.values
            if observe:
                tail = Tail(tail.activated())
                observe(name, tail.values)
            if name not in placement.rounded_when_written:
                return tail.activated()
            # The small outputs would not repay kernels of their own.
            return self.quantizer(name)(tail, fused and name not in outputs)

        int8 = op.name in placement.int8_ops
        inputs = [tensors[name] for name in op.inputs]
        tails = self.run(op, self.quantize_inputs(op, inputs, fused) if int8 else inputs, int8)
        if observe and op.activation:
            observe(op.preactivation, tails[0].values)
        return {name: write(name, tail) for name, tail in zip(op.outputs, tails, strict=True)}

    def quantize_inputs(self, op: Op, inputs: list[Tensor], fused: bool = False) -> list[Tensor]:
        """Fake-quantize the FP16 inputs of an INT8 operation. Pixels are already quantized."""
        return [
            self.quantizer(name)(Tail(values), fused)
            if name in self.placement.rounded_when_read and name != INPUT
            else values
            for name, values in zip(op.inputs, inputs, strict=True)
        ]

    def run(self, op: Op, inputs: list[Tensor], int8: bool) -> list[Tail]:
        match op.kind:
            case "conv":
                sums = self.conv(op)(inputs[0], self.scheme.weight_grid if int8 else None)
                return [Tail(sums, op.activation)]
            case "add":
                return [Tail(inputs[0] + inputs[1])]
            case "concat":
                return [Tail(torch.cat(inputs, 1))]
            case "split":
                return [*map(Tail, inputs[0].chunk(len(op.outputs), 1))]
            case "maxpool":
                return [Tail(functional.max_pool2d(inputs[0], **op.attributes))]
            case "resize":
                return [Tail(functional.interpolate(inputs[0], **op.attributes))]


def _key(name: str) -> str:
    return name.replace(".", "/")  # a module's name may not hold dots
