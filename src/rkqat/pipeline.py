"""One run, from a config to a scored .rknn."""

import logging
from pathlib import Path

from rkqat.config import Config
from rkqat.data.checking import calibration_faults
from rkqat.errors import RkqatError
from rkqat.job import Job, load_job
from rkqat.memory import keep_freed_memory
from rkqat.reporting.results import CHECKPOINT, RESULTS, Results, installed_versions, recording
from rkqat.reporting.terminal import print_run
from rkqat.reporting.tracking import tracking
from rkqat.resuming import (
    claim_folder,
    has_same_config,
    has_same_inputs,
    is_finished,
    only_user_of,
    set_aside,
)
from rkqat.rules import conversion_differences
from rkqat.stages import Stages
from rkqat.toolkit.client import toolkit_version
from rkqat.training.checkpoint import RunCheckpoint
from rkqat.training.fit import train_network

log = logging.getLogger(__name__)


def run_experiment(config: Config, folder: Path, sweep: Path | None = None) -> None:
    with only_user_of(folder):
        _run(config, folder, sweep)


def _run(config: Config, folder: Path, sweep: Path | None) -> None:
    if sweep and not config.train.resume and (folder / RESULTS).exists():
        if not _unchanged(config, folder):
            set_aside(folder, sweep)
        elif is_finished(folder, config):
            log.info("Skipped: %s is finished, with the same config and inputs.", folder)
            return
    else:
        claim_folder(folder, config.train.resume)

    keep_freed_memory()
    with recording(folder, config, then=print_run) as results:
        # Whatever can fail early does.
        job = load_job(config)
        checkpoint = RunCheckpoint(folder / CHECKPOINT, job.training_inputs)
        checkpoint.read()
        results.begin(
            job.inputs, _versions(config, folder), caveats=_caveats(job), model=_model(job)
        )
        for note in job.source.notes:
            log.info("%s: %s", config.model.weights, note)
        for fault in results.document["caveats"]["calibration"]:
            log.warning("Warning: %s.", fault)
        with tracking(results, job, sweep) as logger:
            stages = Stages(job, results)
            stages.score_float()
            stages.score_teacher()
            # Without a network, the run's own model is the toolkit's PTQ.
            network = job.detector.network if job.source.detector else None
            if network and config.converts:
                stages.score_toolkit_ptq()

            if network and not config.converts_the_checkpoint:
                network, training = train_network(job, checkpoint, [logger])
                results.add_training(checkpoint.path, training)
                stages.score_trained(network, checkpoint.path)

            onnx = stages.export(network)
            if config.converts:
                stages.score_rknn(onnx)
                _fail_on_findings(results)
            # Before W&B uploads, which can take long.
            results.document["status"] = "ok"
            results.save()


def _versions(config: Config, folder: Path) -> dict[str, str]:
    """Starts the toolkit to ask it, which is also its check."""
    if not config.converts:
        return installed_versions()
    version = toolkit_version(config.rknn, folder / "logs" / "check.log")
    return installed_versions() | {"rknn-toolkit2": version}


def _unchanged(config: Config, folder: Path) -> bool:
    """Inputs that cannot be loaded raise, so that an unmounted disk displaces no finished run."""
    return has_same_config(folder, config) and has_same_inputs(
        folder, load_job(config).inputs, _versions(config, folder)
    )


def _model(job: Job) -> dict[str, object]:
    outputs = [output._asdict() for output in job.exported_head.outputs]
    return {
        "digest": job.source.digest,
        "size": job.size,
        "outputs": outputs,
        "notes": job.source.notes,
    }


def _caveats(job: Job) -> dict[str, object]:
    return {
        "converted_differently": conversion_differences(job.config) if job.has_twin else [],
        "calibration": calibration_faults(job.splits.calibration),
        "scored_images_in_calibration": job.scored_among(job.splits.calibration),
        "scored_images_in_training": job.scored_among(
            job.splits.train if job.config.trains else []
        ),
    }


def _fail_on_findings(results: Results) -> None:
    if findings := results.stages["rknn"]["findings"]:
        kept = f"The training results are kept in {results.folder}"
        raise RkqatError("\n".join(["The converted model failed the audit.", *findings, kept]))
