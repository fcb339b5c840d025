"""Going on with earlier work: `train.resume=RUN`, and launching a sweep's folder again."""

import copy
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rkqat.config import (
    AFTER_TRAINING,
    BOOKKEEPING,
    PATHS,
    Config,
    flatten,
    parse_config,
    recipe,
    shown,
)
from rkqat.errors import RkqatError
from rkqat.overrides import resume_command
from rkqat.reporting.results import CHECKPOINT, LOG, OVERWRITTEN, RESULTS, files_of, read_results
from rkqat.storage import remove_scratch_files

log = logging.getLogger(__name__)
REPLACED = ".replaced"
LOCK = ".lock"
OF_THIS_LAUNCH = (".hydra", LOG, LOCK)


def resumed_config(run: Path, given: Mapping[str, Any]) -> Config:
    """The run's own config, with the dotted keys that the user gave this time."""
    stored = read_results(run)["config"]
    values = copy.deepcopy(stored)
    values["run"]["stop_after"] = None
    for key, value in given.items():
        *sections, name = key.split(".")
        (values.setdefault(sections[0], {}) if sections else values)[name] = value
    config = parse_config(values)
    before = flatten(stored)
    for key, value in flatten(config.plain()).items():
        if value != before.get(key) and not key.startswith(AFTER_TRAINING + BOOKKEEPING + PATHS):
            raise RkqatError(
                f"{run} was trained with {key}={shown(before.get(key))}, so it cannot go on with "
                f"{shown(value)}. Leave the key out, or start a new run."
            )
    return config


@contextmanager
def only_user_of(folder: Path) -> Iterator[None]:
    """Two processes in one run would overwrite each other's checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise RkqatError(f"Another process is still working in {folder}.") from error
    with held:
        remove_scratch_files(folder)
        yield


def claim_folder(folder: Path, resume: Path | None) -> None:
    """Makes sure that nothing is overwritten. A run resumed elsewhere is copied there."""
    if resume is not None and resume.resolve() == folder.resolve():
        return
    if any((folder / name).exists() for name in (RESULTS, CHECKPOINT)):
        raise RkqatError(
            f"{folder} already holds a run. Go on with it with `{resume_command(folder)}`, "
            "or choose another folder."
        )
    if taken := [name for name in OVERWRITTEN if (folder / name).exists()]:
        raise RkqatError(
            f"{folder / taken[0]} would be overwritten. Give the run a folder of its own."
        )
    if resume is not None:
        if folder.resolve().is_relative_to(resume.resolve()):
            raise RkqatError(f"The run {resume} cannot be copied into its own folder {folder}.")
        ignored = shutil.ignore_patterns("wandb", "report", *OF_THIS_LAUNCH)
        shutil.copytree(resume, folder, ignore=ignored, dirs_exist_ok=True)


def has_same_config(folder: Path, config: Config) -> bool:
    """False too for a run that cannot be read, or that failed before it had loaded its inputs."""
    try:
        earlier = read_results(folder)
    except RkqatError:
        return False
    return (
        "inputs" in earlier
        and recipe(earlier["config"]) == recipe(config.plain())
        and earlier["config"]["seed"] == config.seed
    )


def has_same_inputs(folder: Path, inputs: dict[str, str], versions: dict[str, str]) -> bool:
    earlier = read_results(folder)
    return earlier["inputs"] == inputs and all(
        earlier["versions"].get(name, value) == value for name, value in versions.items()
    )


def is_finished(folder: Path, config: Config) -> bool:
    """Whether the same job has all that this launch asks of it."""
    earlier = read_results(folder)
    return (
        earlier["status"] == "ok"
        and earlier["config"]["report"] == config.plain()["report"]
        and ("rknn" in earlier["stages"] or not config.converts)
        and all((folder / file).exists() for file in files_of(earlier))
    )


def set_aside(folder: Path, sweep: Path) -> None:
    """Makes room for a changed job, and keeps the run that was there."""
    (sweep / REPLACED).mkdir(exist_ok=True)
    kept = tempfile.mkdtemp(prefix=f"{folder.name}-", dir=sweep / REPLACED)
    for path in list(folder.iterdir()):
        if path.name not in OF_THIS_LAUNCH:
            shutil.move(path, kept)
    log.info("The config or the inputs changed. The earlier run is now in %s", kept)
