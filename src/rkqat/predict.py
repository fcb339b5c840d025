"""`rkqat predict`: a run's float and INT8 boxes on any images, side by side."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rkqat.board.decode import Boxes
from rkqat.board.deployment import write_rgb
from rkqat.board.drawing import with_boxes, write_label
from rkqat.data.images import SUFFIXES, find_images, image_size, read_image
from rkqat.data.samples import Sample
from rkqat.errors import RkqatError
from rkqat.evaluation.backends import (
    Backend,
    float_backend,
    in_onnx_runtime,
    in_pytorch,
    in_simulator,
)
from rkqat.evaluation.evaluator import Evaluator
from rkqat.evaluation.reconciliation import boxes_by_image, reconcile_images, summarise_images
from rkqat.export.onnx_file import as_onnx
from rkqat.hardware import side_by_side
from rkqat.options import PredictOptions
from rkqat.progress import progress
from rkqat.storage import write_json
from rkqat.stored import StoredRun
from rkqat.toolkit.client import simulators_for, toolkit_session

log = logging.getLogger(__name__)
PREDICTIONS = "predictions.json"
WHITE = (255, 255, 255)


def predict(run: StoredRun, sources: Sequence[Path], options: PredictOptions) -> tuple[dict, Path]:
    """Returns what it wrote as JSON, and that file."""
    samples, output = _samples(sources), options.output or _unused(run.folder / "predictions")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise RkqatError(f"{output} is not an empty folder. Choose another with output=FOLDER.")
    names, confidence = run.plan.source.names, options.confidence or run.config.report.confidence
    evaluator = Evaluator(samples, {index: index for index in range(len(names))})
    choice = options.backend or ("simulator" if run.converted else "pytorch")
    with _quantized_backend(run, choice, len(samples)) as quantized:
        backends = {"float": _float_backend(run, choice), "int8": quantized}
        detections = {name: evaluator.detect(each, name) for name, each in backends.items()}
    boxes = {name: boxes_by_image(records) for name, records in detections.items()}
    rows = reconcile_images(samples, detections["float"], detections["int8"], confidence)
    kind = "FP16" if run.config.control == "fp16" else "INT8"
    titles = {"float": f"float, {backends['float'].where}", "int8": f"{kind}, {quantized.where}"}

    def drawn(sample: Sample) -> dict[str, Any]:
        image, panels, listed = read_image(sample), [], {}
        for name, title in titles.items():
            found = boxes[name][sample.id]
            found = found.take(found.scores >= confidence)
            panels.append(with_boxes(image, found, names))
            write_label(panels[-1], title, 0, len(image), WHITE)
            listed[name] = _listed(found, names)
        (path := output / f"{sample.id}.jpg").parent.mkdir(parents=True, exist_ok=True)
        write_rgb(path, np.hstack(panels))
        return {"drawing": f"{sample.id}.jpg", **listed}

    entries = side_by_side(drawn, progress(samples, "draw"))
    document = {
        "measured_in": {name: backend.where for name, backend in backends.items()},
        "reconciliation": summarise_images(rows, confidence),
        "images": [row | entry for row, entry in zip(rows, entries, strict=True)],
    }
    write_json(output / PREDICTIONS, document, indent=1)
    return document, output / PREDICTIONS


def _samples(sources: Sequence[Path]) -> list[Sample]:
    """Their ids are their paths below the folder that they share."""
    paths: list[Path] = []
    for source in sources:
        is_image = source.suffix.lower() in SUFFIXES and source.is_file()
        paths += [source] if is_image else find_images(source)
    paths = sorted({Path(os.path.abspath(path)) for path in paths})  # noqa: PTH100 (keeps links)
    shared = os.path.commonpath([path.parent for path in paths])
    return [Sample(p.relative_to(shared).as_posix(), p, size=image_size(p)) for p in paths]


def _unused(parent: Path) -> Path:
    taken = [int(each.name) for each in parent.glob("*") if each.name.isdecimal()]
    return parent / str(max(taken, default=0) + 1)


def _float_backend(run: StoredRun, choice: str) -> Backend:
    plan = run.plan
    if choice == "onnx" and plan.source.exported is None:
        return in_onnx_runtime(as_onnx(plan.detector.network, plan.network_head), plan.network_head)
    if choice == "pytorch":
        return in_pytorch(plan.detector.network, plan.network_head)
    return float_backend(plan.source)


@contextmanager
def _quantized_backend(run: StoredRun, choice: str, images: int) -> Iterator[Backend]:
    plan = run.plan
    if choice == "simulator":
        # A saved .rknn does not load into the simulator, so the same model is built again.
        calibration = run.job.toolkit_images() if plan.toolkit_algorithm else ()
        toolkit_log = run.folder / "logs/predict.log"
        with toolkit_session(run.config.rknn, toolkit_log, simulators_for(images)) as session:
            session.build(
                run.onnx, session.scratch / "model.rknn", plan.build_settings, calibration
            )
            yield in_simulator(session, plan.exported_head)
    elif choice == "onnx" and plan.source.carries_scales:
        yield in_onnx_runtime(onnx.load(run.onnx), plan.exported_head)
    elif plan.toolkit_algorithm or (twin := run.twin) is None:
        raise RkqatError("This run's model exists only in the toolkit. Use backend=simulator.")
    elif choice == "pytorch":
        yield in_pytorch(twin, plan.network_head)
    else:
        # Without the pairs that only the compiler needs: the NPU does not round there.
        fused = twin.placement.declared & {op.preactivation for op in twin.graph.convs}
        twin.placement = replace(twin.placement, declared=twin.placement.declared - fused)
        yield in_onnx_runtime(as_onnx(twin, plan.exported_head), plan.exported_head)


def _listed(boxes: Boxes, names: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {"class": names[index], "score": score, "box": corners}
        for corners, score, index in zip(
            boxes.corners.round(2).tolist(), boxes.scores.tolist(), boxes.classes, strict=True
        )
    ]
