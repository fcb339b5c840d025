"""Analyses a run into its analysis.json, and logs that to W&B."""

import logging
from collections import Counter
from typing import Any

from rkqat.analysis.fp16 import Hybrids
from rkqat.analysis.ladder import climb
from rkqat.analysis.outputs import output_ranges
from rkqat.analysis.proposal import propose
from rkqat.analysis.sensitivity import Shifts, detection_shifts
from rkqat.analysis.similarity import ptq_twin, similarities
from rkqat.data.samples import Sample, seeded_subset
from rkqat.errors import RkqatError
from rkqat.job import Job
from rkqat.memory import keep_freed_memory
from rkqat.options import AnalyzeOptions
from rkqat.progress import progress
from rkqat.quant.network import Network
from rkqat.reporting.results import ANALYSIS, analysed_digest
from rkqat.reporting.tracking import log_analysis
from rkqat.storage import write_json
from rkqat.stored import StoredRun

log = logging.getLogger(__name__)
FORMAT = 1
IMAGES_FOR_RANGES, IMAGES_FOR_SIMILARITY = 64, 16


def analyze(run: StoredRun, options: AnalyzeOptions) -> dict[str, Any]:
    keep_freed_memory()
    job, twin = run.job, run.twin
    samples = unscored_samples(job, options.images)
    images = list(job.letterboxed(samples[:IMAGES_FOR_RANGES]))
    log.info("Scoring each step from float to INT8 on %d images.", len(job.splits.scored))
    analysis: dict[str, Any] = {
        "format": FORMAT,
        "of": analysed_digest(run.document),
        "classes": job.source.names,
        "toolkit_calibrates": job.toolkit_algorithm is not None,
        "budget": options.budget / 100,
        "images": len(samples),
        "ladder": climb(run),
        "outputs": output_ranges(run, images),
        "layers": [],
        "hybrids": [],
        "no_proposal": _why_no_proposal(run),
    }
    if job.source.detector:
        log.info("Analysing the layers on %d unscored images.", len(samples))
        twins = {"ptq": ptq_twin(job)} | ({"qat": twin} if twin else {})
        analysis["layers"] = similarities(
            job.detector.network, twins, images[:IMAGES_FOR_SIMILARITY]
        )
    if twin:
        shown = job.letterboxed(progress(samples, "sensitivity"))
        shifts = detection_shifts(job.detector.network, twin, shown)
        analysis["layers"] = _with_shares(analysis["layers"], twin, shifts)
        if not analysis["no_proposal"]:
            hybrids = Hybrids(job.detector, twin, run.config.qat.quantize_adds)
            analysis |= propose(run, hybrids, shifts, analysis["budget"])
    write_json(run.folder / ANALYSIS, analysis, indent=1)
    log_analysis(analysis, run.document, run.config.wandb, (run.folder / ANALYSIS).parent)
    return analysis


def unscored_samples(job: Job, count: int) -> list[Sample]:
    """Choices must not be fitted to the scored images. Calibration's own come last."""
    splits, chosen = job.splits, dict[object, Sample]()
    scored, calibrating = ({s.path for s in part} for part in (splits.scored, splits.calibration))
    unseen = [sample for sample in splits.train if sample.path not in calibrating]
    for pool in (splits.holdout, unseen, splits.calibration, splits.train):
        fresh = [each for each in pool if each.path not in scored and each.path not in chosen]
        chosen |= {each.path: each for each in seeded_subset(fresh, count - len(chosen), seed=0)}
    if not chosen:
        raise RkqatError("Every image of this run is scored, so none is left to analyse it on.")
    return list(chosen.values())


def _why_no_proposal(run: StoredRun) -> str | None:
    if run.job.source.detector is None:
        return f"Its layers are not analysed. {run.job.source.notes[-1]}"
    if run.twin is None or run.job.toolkit_algorithm:
        return "FP16 layers are proposed only for runs with export.route=qdq and rkqat's scales."
    if run.job.teacher:
        return "FP16 layers are not proposed, as the run follows its teacher, not the float model."
    if list(run.document["stages"].values())[-1]["disagreement"] is None:
        return "FP16 layers are not proposed, as the float model detects nothing to keep."
    return None


def _with_shares(
    layers: list[dict[str, Any]], twin: Network, shifts: Shifts
) -> list[dict[str, Any]]:
    """In network order, and with the adds and concats, which round too."""
    total, by_name = (
        shifts.weights.total() + shifts.tensors.total(),
        {e["layer"]: e for e in layers},
    )
    of_outputs = Counter(
        {op.name: sum(shifts.tensors[tensor] for tensor in op.outputs) for op in twin.graph.ops}
    )
    return [
        by_name.get(op.name, {"layer": op.name})
        | {"weights_share": shifts.weights[op.name] / (total or 1)}
        | {"output_share": of_outputs[op.name] / (total or 1)}
        for op in twin.graph.ops
        if op.name in by_name or of_outputs[op.name]
    ]
