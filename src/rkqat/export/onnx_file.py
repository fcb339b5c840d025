"""Writes a Network as ONNX, with a QuantizeLinear/DequantizeLinear pair for each quantizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from rkqat.board.decode import Head
from rkqat.export.layouts import arrange
from rkqat.quant.graph import INPUT, Op
from rkqat.quant.grid import Grid
from rkqat.quant.network import Network
from rkqat.storage import replacing

OPSET = 13  # the first with per-channel scales
IR_VERSION = 7


def write_onnx(network: Network, head: Head, path: Path) -> None:
    save_onnx(as_onnx(network, head), path)


def save_onnx(model: onnx.ModelProto, path: Path) -> None:
    with replacing(path) as scratch:
        onnx.save(model, scratch)


@torch.no_grad()
def as_onnx(network: Network, head: Head) -> onnx.ModelProto:
    """The model takes RGB from 0 to 1 in NCHW layout; conversion adds the division by 255."""
    writer, size = _Writer(network.eval()), head.size
    for op in network.graph.ops:
        writer.add(op)
    outputs = network(torch.zeros(1, *size, 3, dtype=torch.uint8, device=network.device))
    graph = helper.make_graph(
        writer.nodes,
        "rkqat",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [1, 3, *size])],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, list(values.shape))
            for name, values in zip(network.graph.outputs, outputs, strict=True)
        ],
        writer.constants,
    )
    model = helper.make_model(
        graph,
        producer_name="rkqat",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    arrange(model, head.outputs)
    onnx.checker.check_model(model, full_check=True)
    return model


class _Writer:
    """Names each node and tensor `<operation or tensor>:<role>`, so that the audit can trace a
    compiled layer back to its operation."""

    def __init__(self, network: Network) -> None:
        self.network, self.placement = network, network.placement
        self.with_pair = self.placement.rounded_when_written | self.placement.declared
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, op: Op) -> None:
        inputs = [self._read(op, index) for index in range(len(op.inputs))]
        if op.outputs[0] in self.with_pair:
            unrounded = f"{op.name}:unrounded"
            self._compute(op, inputs, [unrounded])
            self._pair(op.outputs[0], unrounded, op.outputs[0])
        else:
            self._compute(op, inputs, op.outputs)

    def _read(self, op: Op, index: int) -> str:
        tensor, private = op.inputs[index], f"{op.name}:input{index}"
        int8 = op.name in self.placement.int8_ops
        if int8 and tensor in self.placement.rounded_when_read:
            return self._pair(tensor, tensor, private)
        if not int8 and tensor in self.with_pair:
            # Sharing a DequantizeLinear with an FP16 reader would pull the INT8 readers into FP16.
            self._dequantize(tensor, private)
            return private
        return tensor

    def _compute(self, op: Op, inputs: list[str], outputs: Sequence[str]) -> None:
        match op.kind:
            case "conv":
                self._conv(op, inputs[0], outputs)
            case "add":
                self._node("Add", op.name, inputs, outputs)
            case "concat":
                self._node("Concat", op.name, inputs, outputs, axis=1)
            case "split":
                self._node("Split", op.name, inputs, outputs, axis=1)
            case "maxpool":
                window = {key: np.broadcast_to(v, 2).tolist() for key, v in op.attributes.items()}
                self._node(
                    "MaxPool", op.name, inputs, outputs, kernel_shape=window["kernel_size"],
                    strides=window["stride"], pads=window["padding"] * 2,
                )  # fmt: skip
            case "resize":
                factors = torch.tensor([1, 1, *np.broadcast_to(op.attributes["scale_factor"], 2)])
                scales = self._constant(f"{op.name}:scales", factors.float())
                self._node(
                    "Resize", op.name, [inputs[0], "", scales], outputs, mode="nearest",
                    coordinate_transformation_mode="asymmetric", nearest_mode="floor",
                )  # fmt: skip

    def _conv(self, op: Op, source: str, outputs: Sequence[str]) -> None:
        folded = self.network.conv(op)
        weight, bias = folded.folded()
        weight_name = self._constant(f"{op.name}:weight", weight)
        if op.name in self.placement.int8_ops:
            grid = Grid(*(part.squeeze() for part in self.network.scheme.weight_grid(weight)))
            weight_name = self._round(grid, weight_name, f"{op.name}:rounded_weight", axis=0)
        conv, result = folded.conv, f"{op.name}:sum"
        self._node(
            "Conv", op.name, [source, weight_name, self._constant(f"{op.name}:bias", bias)],
            [result] if op.activation else outputs, kernel_shape=conv.kernel_size,
            strides=conv.stride, pads=[*conv.padding] * 2, dilations=conv.dilation,
            group=conv.groups,
        )  # fmt: skip
        if op.preactivation in self.placement.declared:
            result = self._pair(op.preactivation, result, f"{op.name}:preactivation")
        if op.activation == "silu":
            self._node("Sigmoid", f"{op.name}:sigmoid", [result], [f"{op.name}:gate"])
            self._node("Mul", f"{op.name}:silu", [result, f"{op.name}:gate"], outputs)
        elif op.activation:
            self._node(op.activation.title(), f"{op.name}:{op.activation}", [result], outputs)

    def _pair(self, tensor: str, source: str, target: str) -> str:
        return self._round(self.network.quantizer(tensor).grid(), source, target)

    def _round(self, grid: Grid, source: str, target: str, **axis: int) -> str:
        parameters = [
            self._constant(f"{target}:scale", grid.scale),
            self._constant(f"{target}:zero_point", grid.zero_point.to(torch.int8)),
        ]
        levels = f"{target}:levels"
        self._node("QuantizeLinear", f"{target}:q", [source, *parameters], [levels], **axis)
        self._dequantize(target, target, **axis)
        return target

    def _dequantize(self, rounded: str, target: str, **axis: int) -> None:
        inputs = [f"{rounded}:{part}" for part in ("levels", "scale", "zero_point")]
        self._node("DequantizeLinear", f"{target}:dq", inputs, [target], **axis)

    def _constant(self, name: str, values: Tensor) -> str:
        self.constants.append(numpy_helper.from_array(values.detach().cpu().numpy(), name))
        return name

    def _node(
        self, kind: str, name: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> None:
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, **attributes))
