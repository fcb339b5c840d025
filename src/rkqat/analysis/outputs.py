"""Each output's range by channel before rounding, beside the grid that it is rounded to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from rkqat.board.decode import Head
from rkqat.evaluation.backends import Backend, in_onnx_runtime, in_pytorch
from rkqat.quant.network import Network
from rkqat.stored import StoredRun
from rkqat.toolkit.scales import output_scales


def output_ranges(run: StoredRun, images: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    backend, scales = _unrounded(run)
    extremes = [
        [(v.reshape(len(v), -1).min(1), v.reshape(len(v), -1).max(1)) for v in values]
        for values in backend.predict(images)
    ]
    ranges = []
    for index, (output, scale) in enumerate(zip(backend.head.outputs, scales, strict=True)):
        lows, highs = np.nan_to_num([image[index] for image in extremes]).swapaxes(0, 1)
        ranges.append(
            {"name": output.name, "role": output.role, **scale}
            | {"low": lows.min(0).tolist(), "high": highs.max(0).tolist()}
        )
    return ranges


def _unrounded(run: StoredRun) -> tuple[Backend, list[dict[str, Any]]]:
    plan = run.plan
    if run.twin is not None and not (plan.toolkit_algorithm and run.converted):
        head = plan.network_head
        return in_pytorch(run.twin.for_inference(quantized=False), head), _grids(run.twin, head)
    head = plan.exported_head
    names = [output.name for output in head.outputs]
    scales = [{"scale": None, "zero_point": None}] * len(names)
    if run.converted:
        scales = output_scales(run.folder / run.document["artifacts"]["rknn"], names)
    return in_onnx_runtime(onnx.load(run.onnx), head), scales


def _grids(twin: Network, head: Head) -> list[dict[str, Any]]:
    def described(name: str) -> dict[str, Any]:
        if name not in twin.placement.rounded_when_written:
            return {"scale": None, "zero_point": None}
        grid = twin.quantizer(name).grid()
        return {"scale": float(grid.scale), "zero_point": int(grid.zero_point)}

    return [described(output.name) for output in head.outputs]
