"""Opens an ONNX file that someone else exported, in a form that the toolkit takes."""

import ast
import copy
import graphlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from rkqat.data.samples import Size
from rkqat.errors import RkqatError
from rkqat.export.editing import dimensions, input_of, set_input_shape

HIGHEST_OPSET, ITS_IR_VERSION = 19, 9


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise RkqatError(f"It is damaged, or its file of weights is missing: {error}") from error
    constants = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in constants]
    shapes = [dimensions(each) for each in inputs]
    if len(inputs) != 1 or len(shapes[0]) != 4 or shapes[0][1] != 3:
        raise RkqatError(f"It must take one RGB image in NCHW layout; its inputs are {shapes}.")
    if inputs[0].type.tensor_type.elem_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        raise RkqatError("It must take floats from 0 to 1, as ultralytics' exports do.")
    del model.graph.input[:]
    model.graph.input.append(inputs[0])
    if (task := _metadata(model).get("task", "detect")) != "detect":
        raise RkqatError(f"It is a {task} model; only detection is supported.")
    _sort_nodes(model)
    return model


def _sort_nodes(model: onnx.ModelProto) -> None:
    """Converters to float16 append their casts, out of order."""
    nodes = list(model.graph.node)
    writers = {
        tensor: index for index, node in enumerate(nodes) for tensor in node.output if tensor
    }
    needs = {i: [writers[t] for t in node.input if t in writers] for i, node in enumerate(nodes)}
    if any(earlier >= index for index, each in needs.items() for earlier in each):
        try:
            ordered = [
                copy.copy(nodes[i]) for i in graphlib.TopologicalSorter(needs).static_order()
            ]
        except graphlib.CycleError as error:
            raise RkqatError("It is damaged: its graph has a loop.") from error
        del model.graph.node[:]
        model.graph.node.extend(ordered)


def class_names(model: onnx.ModelProto) -> list[str] | None:
    names = _literal(model, "names")
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names, key=int)]
    return [*map(str, names)] if isinstance(names, list) else None


def fix_input(model: onnx.ModelProto, requested: Size | None) -> Size:
    """Fills in what the file leaves open. Returns the size that the user wants."""
    batch, _, height, width = dimensions(input_of(model))
    own = (height, width) if height and width else None
    if not (size := requested or own or _literal(model, "imgsz")):
        raise RkqatError("Its input has no fixed size. Give one with model.imgsz.")
    set_input_shape(model, [batch or 1, 3, *(own or size)])
    return size[0], size[1]


def widen_to_float32(model: onnx.ModelProto) -> list[str]:
    """Returns a note if it had to."""
    halves = [tensor for tensor in _constants(model) if tensor.data_type == TensorProto.FLOAT16]
    for tensor in halves:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in model.graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
                attribute.i = TensorProto.FLOAT
    return ["Its float16 weights were widened to float32."] if halves else []


def lower_opset(model: onnx.ModelProto) -> list[str]:
    """Returns a note if it had to. ONNX's own converter lacks most downward steps."""
    model.ir_version = min(model.ir_version, ITS_IR_VERSION)
    opset = next(each for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if (original := opset.version) <= HIGHEST_OPSET:
        return []
    for node in model.graph.node:
        if not node.domain and _signature(node, original) != _signature(node, HIGHEST_OPSET):
            raise RkqatError(
                f"Its {node.op_type} of opset {original} has no equal at opset {HIGHEST_OPSET}, "
                f"the toolkit's highest. Export it again with opset={HIGHEST_OPSET}."
            )
    opset.version = HIGHEST_OPSET
    return [f"Its opset was lowered from {original} to {HIGHEST_OPSET}, the toolkit's highest."]


def _signature(node: onnx.NodeProto, opset: int) -> list[Any] | None:
    """Versions of an operation that agree in this differ only in the types that they take."""
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
    except onnx.defs.SchemaError:
        return None
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    known = [each.name in defaults for each in node.attribute]
    return [len(schema.inputs), known, {k: v.s for k, v in defaults.items() if k == "mode"}]


def _constants(model: onnx.ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    for node in model.graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _literal(model: onnx.ModelProto, key: str) -> Any:
    try:
        return ast.literal_eval(_metadata(model).get(key, "None"))
    except ValueError, SyntaxError:
        return None
