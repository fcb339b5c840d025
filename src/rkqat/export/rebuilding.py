"""Rebuilds an ONNX graph as a Network, so that it can be calibrated, trained and analysed."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from rkqat.errors import RkqatError
from rkqat.export.editing import dimensions, input_of, probe, probe_image
from rkqat.export.runtime import simplified
from rkqat.quant.folding import FoldedConv
from rkqat.quant.graph import INPUT, Graph, Kind, Op, unique_name
from rkqat.quant.network import Network

ULTRALYTICS_WEIGHT = re.compile(r"(?:\w+\.)*?(model\.\d+[\w.]*?)(?:\.conv)?[.:]weight")


def rebuild(model: onnx.ModelProto, output_names: Sequence[str]) -> Network:
    """Raises if an operation has no rule, or if the result computes anything else."""
    builder = _Builder(simplified(model), output_names)
    for node in builder.nodes:
        if node.output[0] not in builder.tensors:
            builder.visit(node)
    network = Network(Graph(tuple(builder.ops), tuple(output_names)), builder.convs)
    network.requires_grad_(False)
    image = probe_image(*dimensions(input_of(model))[2:])
    expected = probe(model, [each.name for each in model.graph.output])
    try:
        outputs = network(torch.from_numpy(image)[None])
        torch.testing.assert_close(
            [each[0].numpy() for each in outputs], expected, rtol=1e-2, atol=1e-3
        )
    except (AssertionError, RuntimeError, KeyError) as error:
        raise RkqatError("Its layers compute something else in PyTorch.") from error
    return network


class _Builder:
    """Names operations as the tracer does: `model.LAYER` and then their path in the layer."""

    def __init__(self, model: onnx.ModelProto, output_names: Sequence[str]) -> None:
        self.nodes = model.graph.node
        self.constants = {c.name: numpy_helper.to_array(c) for c in model.graph.initializer}
        self.outputs = dict(zip((o.name for o in model.graph.output), output_names, strict=True))
        self.tensors = {input_of(model).name: INPUT}
        self.ops: list[Op] = []
        self.convs: dict[str, FoldedConv] = {}
        weights = [node.input[1] for node in self.nodes if node.op_type == "Conv"]
        self.has_names = all(map(ULTRALYTICS_WEIGHT.fullmatch, weights))

    def visit(self, node: onnx.NodeProto) -> None:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        given = [self.constants[name] for name in node.input if name in self.constants]
        match node.op_type:
            case "Conv" if len(given) == len(node.input) - 1 and given[0].ndim == 4:
                self._add_conv(node, attributes, *given)
            case "Add" if not given:
                self._add("add", node, node.output)
            case "Concat" if not given and attributes["axis"] == 1:
                self._add("concat", node, node.output)
            case "Split" if attributes.get("axis") == 1:
                self._add("split", node, node.output)
            case "Slice" if len(given) > 2 and given[2].tolist() == [1]:
                parts = [each for each in self._readers(node.input[0]) if each.op_type == "Slice"]
                parts.sort(key=lambda each: self.constants.get(each.input[1], given[0]).tolist())
                self._add("split", node, [each.output[0] for each in parts])
            case "MaxPool":
                window = {"kernel_size": attributes["kernel_shape"], **_window(attributes)}
                self._add("maxpool", node, node.output, **window)
            case "Resize" if attributes.get("mode", b"nearest") == b"nearest" and given:
                self._add("resize", node, node.output, **_enlargement(given[-1]))
            case _:
                raise RkqatError(
                    f"There is no quantization rule for {node.op_type} in {node.name}."
                )

    def _add(self, kind: Kind, node: onnx.NodeProto, results: Sequence[str], **given: Any) -> None:
        scope = f"model.{len(self.ops)}"
        if self.has_names:
            path = re.search(r"model\.\d+", f"{node.name} {self.tensors.get(node.input[0])}")
            scope = path[0] if path else scope
        self._append(unique_name(f"{scope}.{kind}", self.ops), kind, node, results, given)

    def _add_conv(
        self,
        node: onnx.NodeProto,
        attributes: dict[str, Any],
        weight: np.ndarray,
        bias: np.ndarray | None = None,
    ) -> None:
        groups = attributes.get("group", 1)
        conv = nn.Conv2d(
            weight.shape[1] * groups, len(weight), weight.shape[2:], groups=groups,
            dilation=tuple(attributes.get("dilations", (1, 1))), **_window(attributes),
        )  # fmt: skip
        conv.weight = nn.Parameter(torch.tensor(weight))
        conv.bias = nn.Parameter(torch.zeros(len(weight)) if bias is None else torch.tensor(bias))
        named = ULTRALYTICS_WEIGHT.fullmatch(node.input[1]) if self.has_names else None
        name = unique_name(named[1] if named else f"model.{len(self.ops)}", self.ops)
        self.convs[name] = FoldedConv(conv, None)

        readers = self._readers(node.output[0])
        activation = {("Sigmoid", "Mul"): "silu", ("Sigmoid",): "sigmoid", ("Relu",): "relu"}.get(
            tuple(each.op_type for each in readers)
        )
        last = readers[-1] if activation else node
        self.tensors |= {each.output[0]: "" for each in readers if activation}  # visited
        self._append(name, "conv", node, last.output, {"activation": activation})

    def _append(
        self,
        name: str,
        kind: Kind,
        node: onnx.NodeProto,
        results: Sequence[str],
        attributes: dict[str, Any],
    ) -> None:
        for index, result in enumerate(results):
            own = f"{name}.{index}" if kind == "split" else name
            self.tensors[result] = self.outputs.get(result, own)
        inputs = tuple(self.tensors[each] for each in node.input if each in self.tensors)
        self.ops.append(
            Op(name, kind, inputs, tuple(map(self.tensors.__getitem__, results)), attributes)
        )

    def _readers(self, tensor: str) -> list[onnx.NodeProto]:
        return [node for node in self.nodes if tensor in node.input]


def _window(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        "stride": tuple(attributes.get("strides", (1, 1))),
        "padding": tuple(attributes.get("pads", (0, 0))[:2]),
    }


def _enlargement(scales: np.ndarray) -> dict[str, Any]:
    """A Resize that is given its size instead is taken to double, which `rebuild` then tests."""
    return {"scale_factor": tuple(scales[2:].tolist()) if scales.dtype == np.float32 else 2}
