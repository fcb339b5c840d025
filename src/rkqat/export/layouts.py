"""Gives a model with box logits and scores by stride the outputs that a runtime expects."""

from collections.abc import Sequence

import numpy as np
import onnx

from rkqat.board.decode import Output
from rkqat.config import Layout
from rkqat.export.editing import add_node, dimensions, rename, set_outputs, writers_of

TAIL = "tail"
"""Starts the name of every node that is added here."""
DECODED = "output0"
NORMALIZED_OUTPUT = Output(DECODED, "decoded_fractions", box_channels=4)
"""The single output of ultralytics' INT8 export, with boxes divided by the input size."""


def six_outputs(strides: Sequence[int]) -> tuple[Output, ...]:
    return tuple(each for each in layout_outputs("nine", strides) if each.role != "score_sum")


def layout_outputs(layout: Layout, strides: Sequence[int]) -> tuple[Output, ...]:
    if layout == "one":
        return (Output(DECODED, "decoded", box_channels=4),)
    if layout == "six":
        return six_outputs(strides)
    return tuple(
        output
        for stride in strides
        for output in (
            Output(f"boxes_{stride}", "box_logits", stride),
            Output(f"scores_{stride}", "scores", stride),
            Output(f"score_sum_{stride}", "score_sum", stride),
        )
    )


def arrange(model: onnx.ModelProto, outputs: Sequence[Output]) -> None:
    """`model` has the outputs that `six_outputs` names. It gets these instead."""
    shapes = {each.name: dimensions(each) for each in model.graph.output}
    tensors = []
    for output in outputs:
        if output.role in ("decoded", "decoded_fractions"):
            tensors.append(_decoded(model, shapes, normalize=output.role == "decoded_fractions"))
        elif output.role == "score_sum":
            tensors.append(_score_sum(model, output.stride, shapes))
        else:
            tensors.append(f"{'scores' if output.role == 'scores' else 'boxes'}_{output.stride}")
    set_outputs(model, {tensor: shapes[tensor] for tensor in tensors})
    rename(model, {tensor: each.name for tensor, each in zip(tensors, outputs, strict=True)})


def _score_sum(model: onnx.ModelProto, stride: int, shapes: dict[str, list[int]]) -> str:
    """Rockchip's demos skip each anchor whose sum is under their threshold."""
    name, scores = f"{TAIL}:sum_{stride}", f"scores_{stride}"
    writer, classes = writers_of(model)[scores], np.array([1])
    if writer.op_type == "DequantizeLinear":
        # Reading the output's own DequantizeLinear would make the sum FP16. The scores' grid
        # ends at 1, so rounding to it also clamps.
        own = add_node(model, "DequantizeLinear", f"{name}:input", *writer.input)
        total = add_node(model, "ReduceSum", f"{name}:total", own, classes)
        levels = add_node(model, "QuantizeLinear", f"{name}:levels", total, *writer.input[1:])
        add_node(model, "DequantizeLinear", name, levels, *writer.input[1:])
    else:
        total = add_node(model, "ReduceSum", f"{name}:total", scores, classes)
        add_node(model, "Clip", name, total, np.array(0, np.float32), np.array(1, np.float32))
    shapes[name] = [1, 1, *shapes[scores][2:]]
    return name


def _decoded(model: onnx.ModelProto, shapes: dict[str, list[int]], normalize: bool) -> str:
    """Without quantizers, so that it compiles as FP16, and in operations that the NPU has."""
    levels, anchors = [], 0
    for stride in [int(name.removeprefix("boxes_")) for name in shapes if "boxes" in name]:
        name, (_, channels, height, width) = f"{TAIL}:{stride}", shapes[f"boxes_{stride}"]
        bins, rows = channels // 4, 4 + shapes[f"scores_{stride}"][1]
        # From left, top, right and bottom to the centre's offset, the width and the height.
        mixing = np.array([[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]])
        weight = (np.kron(mixing, np.arange(bins)) * stride)[..., None, None].astype(np.float32)
        centres = np.zeros((1, 4, height, width), np.float32)
        centres[0, :2] = (np.indices((height, width))[::-1] + 0.5) * stride
        if normalize:
            input_size = np.array([width, height] * 2, np.float32)[:, None, None] * stride
            weight, centres = weight / input_size[..., None], centres / input_size

        sides = np.array([1, 4, bins, height * width])
        x = add_node(model, "Reshape", f"{name}:sides", f"boxes_{stride}", sides)
        x = add_node(model, "Softmax", f"{name}:shares", x, axis=2)
        x = add_node(model, "Reshape", f"{name}:map", x, np.array([1, channels, height, width]))
        x = add_node(model, "Conv", f"{name}:offsets", x, weight, kernel_shape=[1, 1])
        x = add_node(model, "Add", f"{name}:boxes", x, centres)
        x = add_node(model, "Concat", f"{name}:joined", x, f"scores_{stride}", axis=1)
        levels.append(add_node(model, "Reshape", name, x, np.array([1, rows, height * width])))
        anchors += height * width
    shapes[TAIL] = [1, rows, anchors]
    return add_node(model, "Concat", TAIL, *levels, axis=2)
