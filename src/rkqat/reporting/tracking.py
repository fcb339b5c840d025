"""One W&B run for each job. W&B never prompts, and never costs a result."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from pytorch_lightning.loggers import WandbLogger

from rkqat.config import WandbConfig, flatten
from rkqat.errors import RkqatError
from rkqat.job import Job
from rkqat.reporting.analysis_advice import analysis_advice
from rkqat.reporting.analysis_tables import Analysis, analysis_tables
from rkqat.reporting.cells import Table
from rkqat.reporting.layer_plot import layers_figure
from rkqat.reporting.results import Results, Stage
from rkqat.reporting.stage_table import stage_table
from rkqat.reporting.training_effect import get_holdout_record
from rkqat.reporting.wandb_media import sample_images

log = logging.getLogger(__name__)
UPLOAD_WAIT_S = 300
DIFFERENCES = {
    "rknn/map_lost_against_float": ("float/map", "rknn/map"),
    "rknn/map_gained_over_ptq": ("rknn/map", "rknn_ptq/map"),
}


@contextmanager
def tracking(results: Results, job: Job, sweep: Path | None) -> Iterator[WandbLogger]:
    config, folder = job.config.wandb, results.folder
    run = _start(
        config,
        folder,
        name=f"{sweep.name}/{folder.name}" if sweep else folder.name,
        group=config.group or (sweep.name if sweep else None),
        config=results.document["config"],
    )
    results.document["wandb"] = {"id": run.id, "group": run.group, "mode": run.settings.mode}
    exit_code = 1
    try:
        yield _Logger(experiment=run)
        exit_code = 0
    finally:
        with _costing_nothing():
            if results.stages:
                _log_results(run, results, job)
        # Lightning leaves the run open, and the next job of a sweep would log into it.
        with _costing_nothing():
            run.finish(exit_code)


@contextmanager
def _costing_nothing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("W&B failed, which changes no result: %s", error)


class _Logger(WandbLogger):
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with _costing_nothing():
            super().log_metrics(metrics, step)


def log_analysis(
    analysis: Analysis, document: dict[str, Any], config: WandbConfig, folder: Path
) -> None:
    """As a W&B run of its own, since an offline one cannot be opened again."""
    analysed = document.get("wandb", {})
    with (
        _costing_nothing(),
        _start(
            config,
            folder,
            name=f"{folder.resolve().parent.name}/analysis",
            group=config.group or analysed.get("group"),
            job_type="analysis",
            config={"analysed_run": analysed.get("id"), "budget": analysis["budget"]},
        ) as run,
    ):
        tables = analysis_tables(analysis)
        logged: dict[str, Any] = {f"analysis/{each.title}": _as_wandb(each) for each in tables}
        if figure := layers_figure(analysis):
            figure.savefig(picture := folder / "layers.png", bbox_inches="tight")
            logged["analysis/Layer by layer"] = wandb.Image(str(picture))
        run.log(logged)
        run.summary["advice"] = " ".join(analysis_advice(analysis))


def summary(stages: dict[str, Stage]) -> dict[str, float]:
    """Flat numeric keys such as `rknn/map`, which W&B can sort by."""
    values = {}
    for name, stage in stages.items():
        for key, value in flatten(stage).items():
            number = len(value) if isinstance(value, list) else value
            if isinstance(number, int | float) and key != "reconciliation.worst":
                values[f"{name}/{key.removeprefix('compiled.')}"] = number
    for key, (first, second) in DIFFERENCES.items():
        if first in values and second in values:
            values[key] = values[first] - values[second]
    return values


def _log_results(run: wandb.Run, results: Results, job: Job) -> None:
    logged: dict[str, Any] = {"stages": _as_wandb(stage_table(results.document))}
    if job.config.wandb.images:
        logged["samples"] = sample_images(job, results)
    run.log(logged)
    run.summary.update(summary(results.stages))
    if record := get_holdout_record(results.document):
        run.summary["training/verdict"] = record["verdict"]
        for part in ("before", "after"):
            run.summary.update({f"training/{k}_{part}": v for k, v in record[part].items()})
    if job.config.wandb.artifact and "rknn" in results.artifacts:
        run.log_artifact(results.folder / results.artifacts["rknn"], f"rknn-{run.id}", "model")


def _as_wandb(table: Table) -> wandb.Table:
    rows = [[cell if isinstance(cell, str) else cell.value for cell in row] for row in table.rows]
    return wandb.Table(list(table.header), rows)


def _start(config: WandbConfig, folder: Path, /, **options: Any) -> wandb.Run:
    # Otherwise W&B sends its error reports even when offline.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # By default W&B waits for an unreachable server for ever at a run's end.
    patience: dict[str, Any] = (
        {} if "WANDB_FINISH_TIMEOUT" in os.environ else {"finish_timeout": UPLOAD_WAIT_S}
    )
    options |= {
        "project": config.project,
        "entity": config.entity,
        "dir": folder,
        "settings": wandb.Settings(console="off", silent=True, disable_git=True, **patience),
    }
    mode: Any = os.environ.get("WANDB_MODE", "auto") if config.mode == "auto" else config.mode
    if mode not in ("auto", "online"):
        return wandb.init(mode=mode, **options)
    if wandb.login(prompt=False, verify=False):
        try:
            run = wandb.init(mode="online", **options)
            log.info("W&B: %s", run.url)
            return run
        except (wandb.Error, OSError) as error:
            log.warning("W&B is not reachable, so this run is logged offline: %s", error)
    elif mode == "online":
        raise RkqatError("W&B is to be online, but you are not logged in. Run `wandb login`.")
    return wandb.init(mode="offline", **options)
