"""Finds where an exported detector joins boxes and scores, and cuts its head before that."""

from typing import NamedTuple

import numpy as np
import onnx

from rkqat.board.decode import Head, Output
from rkqat.errors import RkqatError
from rkqat.export.editing import (
    SAME_VALUES,
    add_node,
    dimensions,
    ending_at,
    input_of,
    origin,
    probe,
    rename,
    writers_of,
)
from rkqat.export.layouts import six_outputs
from rkqat.export.roles import box_role, roles_of_split_model

REARRANGES = SAME_VALUES | {"Reshape", "Transpose"}


class Cut(NamedTuple):
    model: onnx.ModelProto
    outputs: tuple[Output, ...]
    notes: list[str]
    was_split: bool = False


def cut_head(model: onnx.ModelProto) -> Cut:
    """`model` has a fixed input shape."""
    if (join := _last_join(model)) is None:
        outputs = roles_of_split_model(model)
        note = f"Its head is already split, into {len(outputs)} outputs, so it was not cut."
        return Cut(ending_at(model, [each.name for each in outputs]), outputs, [note], True)
    boxes, joined = probe(model, [join.input[0], join.output[0]])
    cut = _at_each_stride(model, join, joined) or _at_the_join(model, join, boxes)
    if (largest := float(boxes.max())) > 2:
        harm = (
            f"boxes in pixels and scores from 0 to 1. One INT8 scale for both has steps of about "
            f"{largest / 255:.1f}, which rounds most or all scores to zero"
        )
    else:
        harm = "boxes and scores. One INT8 scale for both moves each box by several pixels"
    return cut._replace(notes=[f"Its tensor {join.output[0]} holds {harm}.", *cut.notes])


def _last_join(model: onnx.ModelProto) -> onnx.NodeProto | None:
    """The last Concat of four rows of boxes with what a sigmoid gave."""
    writers = writers_of(model)
    for node in reversed(model.graph.node):
        kinds = [origin(writers, tensor, REARRANGES).op_type for tensor in node.input]
        if node.op_type == "Concat" and len(kinds) == 2 and kinds[1] == "Sigmoid":
            boxes, joined = probe(model, [node.input[0], node.output[0]])
            if boxes.ndim == 2 and len(boxes) == 4 < len(joined):
                return node
    return None


def _at_each_stride(model: onnx.ModelProto, join: onnx.NodeProto, joined: np.ndarray) -> Cut | None:
    """Only if decoding the cut model's outputs gives the file's own tensor."""
    _, _, height, width = dimensions(input_of(model))
    tensors, by_stride = _last_convolutions(model, join), dict[int, list[str]]()
    for tensor, value in zip(tensors, probe(model, tensors), strict=True):
        by_stride.setdefault(height // value.shape[1], []).append(tensor)
    if any(len(pair) != 2 for pair in by_stride.values()):
        return None

    cut, outputs = ending_at(model, tensors), six_outputs(sorted(by_stride))
    for boxes, scores in zip(outputs[::2], outputs[1::2], strict=True):
        rename(cut, {by_stride[boxes.stride][0]: boxes.name})
        add_node(cut, "Sigmoid", scores.name, by_stride[boxes.stride][1])
    names = [output.name for output in outputs]
    values = probe(cut, names)
    if any(len(logits) % 4 for logits in values[::2]):
        return None
    if not _is_the_same(Head(outputs, (height, width)).merge(values)[0], joined, (width, height)):
        return None
    strides = ", ".join(map(str, sorted(by_stride)))
    note = f"The head was cut at the box logits and scores of strides {strides}."
    return Cut(ending_at(cut, names), outputs, [note])


def _last_convolutions(model: onnx.ModelProto, join: onnx.NodeProto) -> list[str]:
    """Their outputs, in the order in which they flow into the join: boxes before scores."""
    writers, found, seen = writers_of(model), [], set()

    def visit(tensor: str) -> None:
        if tensor in seen or (node := writers.get(tensor)) is None or node.op_type == "Shape":
            return
        seen.add(tensor)
        # The convolution after a softmax only averages the bins.
        if (
            node.op_type == "Conv"
            and origin(writers, node.input[0], REARRANGES).op_type != "Softmax"
        ):
            found.append(tensor)
            return
        for source in node.input:
            visit(source)

    visit(join.output[0])
    return found


def _is_the_same(merged: np.ndarray, joined: np.ndarray, width_and_height: tuple[int, int]) -> bool:
    """Exports give boxes as centres and sizes or as corners, in pixels or as fractions."""
    if merged.shape != joined.shape or not np.allclose(merged[4:], joined[4:], 1e-2, 1e-6):
        return False
    centres, halves = merged[:2], merged[2:4] / 2
    return any(
        np.allclose(boxes, joined[:4] * unit, 1e-3, 0.1)
        for boxes in (merged[:4], np.vstack([centres - halves, centres + halves]))
        for unit in (1, np.tile(width_and_height, 2)[:, None])
    )


def _at_the_join(model: onnx.ModelProto, join: onnx.NodeProto, boxes: np.ndarray) -> Cut:
    writers = writers_of(model)
    if not any(origin(writers, each.name, REARRANGES) == join for each in model.graph.output):
        raise RkqatError(
            "Its head is not YOLOv8's, and it goes on after joining boxes and scores. Export it "
            "without NMS or other post-processing."
        )
    outputs = Output("boxes", box_role(model, boxes)), Output("scores", "scores")
    cut = ending_at(model, join.input)
    rename(cut, {tensor: each.name for tensor, each in zip(join.input, outputs, strict=True)})
    note = (
        "No tensors by stride reproduce it, so the head was cut at that last Concat. The boxes "
        "are still decoded in INT8, which costs accuracy."
    )
    return Cut(cut, outputs, [note])
