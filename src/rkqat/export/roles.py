"""Reads from the graph what each output of an already split model holds."""

import re
from collections.abc import Mapping

import numpy as np
import onnx

from rkqat.board.decode import Output, Role
from rkqat.errors import RkqatError
from rkqat.export.editing import SAME_VALUES, dimensions, input_of, origin, probe, writers_of

WHOLE_LEVELS = [
    ["box_logits", "scores"], ["box_logits", "score_sum", "scores"], ["box_logits", "score_logits"],
    ["logits"], ["boxes", "scores"], ["box_fractions", "scores"],
]  # fmt: skip
BRANCHES: dict[str, Role] = {"cv2": "box_logits", "cv3": "score_logits"}
"""Ultralytics' names for the two branches of its head."""


def roles_of_split_model(model: onnx.ModelProto) -> tuple[Output, ...]:
    names, writers = [each.name for each in model.graph.output], writers_of(model)
    values = dict(zip(names, probe(model, names), strict=True))
    height = dimensions(input_of(model))[2]
    strides = {name: height // v.shape[1] if v.ndim == 3 else 0 for name, v in values.items()}
    nodes = {name: origin(writers, name, SAME_VALUES | {"Clip"}) for name in names}
    has_scores = {strides[name] for name in names if nodes[name].op_type == "Sigmoid"}

    def described(name: str) -> Output:
        node, stride, role, box_channels = nodes[name], strides[name], None, 0
        if node.op_type == "Sigmoid":
            role = "scores"
        elif node.op_type == "ReduceSum":
            role = "score_sum"
        elif node.op_type == "Conv" and stride:
            role = "box_logits" if stride in has_scores else _branch(node)
        elif node.op_type == "Concat" and stride and _joins_the_branches(writers, node):
            role, box_channels = "logits", len(probe(model, node.input[:1])[0])
        elif values[name].ndim == 2 and stride in has_scores:
            role = box_role(model, values[name])
        channels = box_channels or len(values[name])
        if role is None or (role in ("box_logits", "logits") and (channels % 4 or channels < 8)):
            raise _unknown(f"The graph does not show what its output {name} holds.")
        return Output(name, role, stride, box_channels)  # type: ignore[arg-type]

    outputs = tuple(map(described, names))
    for stride in set(strides.values()):
        if (roles := sorted(o.role for o in outputs if o.stride == stride)) not in WHOLE_LEVELS:
            raise _unknown(f"Its outputs of one size are {', '.join(roles)}: not boxes and scores.")
    return outputs


def box_role(model: onnx.ModelProto, boxes: np.ndarray) -> Role:
    """The anchors span the input, so the largest centre shows the unit."""
    width = dimensions(input_of(model))[3]
    if len(boxes) == 4 and not (boxes[2:] >= boxes[:2]).all():
        if width / 2 < boxes[0].max() < 2 * width:
            return "boxes"
        if 1 / 2 < boxes[0].max() < 2:
            return "box_fractions"
    raise _unknown("Its boxes are not four rows of centres and sizes.")


def _branch(convolution: onnx.NodeProto) -> Role | None:
    found = re.findall(r"cv[23]", f"{convolution.name} {convolution.input[1]}")
    return BRANCHES[found[0]] if found else None


def _joins_the_branches(writers: Mapping[str, onnx.NodeProto], concat: onnx.NodeProto) -> bool:
    parts = [origin(writers, tensor) for tensor in concat.input]
    return [_branch(each) if each.op_type == "Conv" else None for each in parts] == [
        *BRANCHES.values()
    ]


def _unknown(what: str) -> RkqatError:
    return RkqatError(
        f"{what} Give a YOLOv8 detector's .pt, or its plain export from ultralytics; "
        "docs/convert.md lists the other layouts that are read."
    )
