"""The model's accuracy at each step from PyTorch to INT8 in the simulator."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rkqat.evaluation.backends import in_onnx_runtime, in_simulator
from rkqat.export.onnx_file import as_onnx, save_onnx
from rkqat.reporting.estimates import Estimate
from rkqat.reporting.results import Results, Stage
from rkqat.reporting.stage_table import stage_title
from rkqat.stages import Stages
from rkqat.storage import read_json
from rkqat.stored import StoredRun
from rkqat.toolkit.client import BuildSettings

TITLES = {"onnx": "float, exported", "rknn_fp16": "RKNN FP16"}


def climb(run: StoredRun) -> list[dict[str, Any]]:
    """Each rung's figures, and what it lost against the one before, with a paired interval."""
    rungs, before = [], dict[str, Estimate | None]()
    for name, stage, folder in _stages(run):
        resamples = read_json(folder / stage["details"])["resamples"]
        now = {
            metric: None
            if stage[metric] is None
            else Estimate(stage[metric], np.array(values, float))
            for metric, values in resamples.items()
        }
        # Training on another teacher is meant to add disagreement with the float model.
        follows_teacher = run.job.teacher and name in ("fake_quant", "float_trained")
        added = _gap(now.get("disagreement"), before.get("disagreement"))
        rungs.append(
            {
                "step": name,
                "title": TITLES.get(name) or stage_title(name, run.document),
                **{key: stage.get(key) for key in ("measured_in", "map", "disagreement")},
                "map_lost": _gap(before.get("map"), now["map"]),
                "disagreement_added": None if follows_teacher else added,
            }
        )
        before = {"disagreement": Estimate(0, np.zeros(1))} | now
    return rungs


def _gap(first: Estimate | None, second: Estimate | None) -> list[float] | None:
    return [(first - second).value, *(first - second).interval] if first and second else None


def _stages(run: StoredRun) -> Iterator[tuple[str, Stage, Path]]:
    job, stored = run.job, run.document["stages"]
    results = Results(run.folder, run.config)  # never saved
    results.stages.update(stored)
    stages, head, model = Stages(job, results), job.source.head, job.source.exported
    if model is None:
        model = as_onnx(job.detector.network, head)

    def in_onnx(folder: Path) -> Stage:
        return stages.score("onnx", in_onnx_runtime(model, head), folder)

    def in_fp16(folder: Path) -> Stage:
        with stages.toolkit("rknn_fp16") as session:
            save_onnx(model, path := session.scratch / "float.onnx")
            session.build(path, session.scratch / "fp16.rknn", BuildSettings())
            return stages.score("rknn_fp16", in_simulator(session, head), folder)

    yield "float", stored["float"], run.folder
    if job.source.exported is None:
        entry = stages.cached("onnx", [], in_onnx)
        yield "onnx", read_json(entry / "stage.json"), entry
    if run.converted and run.config.control != "fp16" and not job.source.carries_scales:
        rknn = run.config.rknn
        toolkit = [run.document["versions"]["rknn-toolkit2"], rknn.target]
        entry = stages.cached("rknn_fp16", [*toolkit, str(rknn.optimization_level)], in_fp16)
        yield "rknn_fp16", read_json(entry / "stage.json"), entry
    for name in ("fake_quant", "float_trained", "rknn"):
        if name in stored:
            yield name, stored[name], run.folder
