"""Small changes to an ONNX model, and questions about its graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rkqat.export.runtime import Runtime

SAME_VALUES = {"Identity", "Cast", "QuantizeLinear", "DequantizeLinear"}


def input_of(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    return model.graph.input[0]


def dimensions(value: onnx.ValueInfoProto) -> list[int]:
    """0 for one that is not fixed."""
    return [max(each.dim_value, 0) for each in value.type.tensor_type.shape.dim]


def set_input_shape(model: onnx.ModelProto, shape: Sequence[int]) -> None:
    name = input_of(model).name
    input_of(model).CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    del model.graph.value_info[:]


def set_outputs(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int] | None]) -> None:
    del model.graph.output[:]
    for name, shape in shapes.items():
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))


def ending_at(model: onnx.ModelProto, tensors: Sequence[str]) -> onnx.ModelProto:
    """A copy with these outputs, and only what they need."""
    needed, nodes = set(tensors), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    constants = [each for each in model.graph.initializer if each.name in needed]
    graph = helper.make_graph(nodes[::-1], model.graph.name, [input_of(model)], [], constants)
    cut = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    set_outputs(cut, dict.fromkeys(tensors))
    return cut


def add_node(
    model: onnx.ModelProto, kind: str, name: str, *inputs: str | np.ndarray, **attributes: Any
) -> str:
    """Its one output is called `name` too. Arrays become constants."""
    names = []
    for index, given in enumerate(inputs):
        names.append(given if isinstance(given, str) else f"{name}:constant{index}")
        if not isinstance(given, str):
            model.graph.initializer.append(numpy_helper.from_array(given, names[-1]))
    model.graph.node.append(helper.make_node(kind, names, [name], name, **attributes))
    return name


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    for node in model.graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(tensor, tensor) for tensor in tensors]
    for output in model.graph.output:
        output.name = names.get(output.name, output.name)


def writers_of(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    return {tensor: node for node in model.graph.node for tensor in node.output}


def origin(
    writers: Mapping[str, onnx.NodeProto], tensor: str, through: set[str] = SAME_VALUES
) -> onnx.NodeProto:
    """The node that computes a tensor; an empty one for an input or a constant."""
    while (node := writers.get(tensor, onnx.NodeProto())).op_type in through:
        tensor = node.input[0]
    return node


def probe_image(height: int, width: int) -> np.ndarray:
    """Blocks of random colours: enough to tell whether two graphs compute the same."""
    blocks = np.random.default_rng(0).integers(256, size=(height // 8 + 1, width // 8 + 1, 3))
    return blocks.repeat(8, 0).repeat(8, 1)[:height, :width].astype(np.uint8)


def probe(model: onnx.ModelProto, tensors: Sequence[str]) -> list[np.ndarray]:
    """Their values on the probe image, without the batch axis."""
    batch, _, height, width = dimensions(input_of(model))
    unique = list(dict.fromkeys(tensors))
    values = Runtime(ending_at(model, unique))(np.stack([probe_image(height, width)] * batch))
    return [values[unique.index(tensor)][0] for tensor in tensors]
