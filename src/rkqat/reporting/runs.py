"""Run folders, as reports read them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rkqat.config import PATHS, flatten, recipe
from rkqat.errors import RkqatError
from rkqat.reporting.estimates import Estimate
from rkqat.reporting.results import ANALYSIS, RESULTS, Stage, analysed_digest, read_results
from rkqat.storage import read_json


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    folder: Path
    document: dict[str, Any]
    """Its results.json; empty if that cannot be read."""
    details: dict[str, dict[str, Any]]
    """By stage."""
    curves: list[dict[str, float]]
    failure: str | None

    @property
    def config(self) -> dict[str, Any]:
        return self.document["config"]

    @property
    def settings(self) -> dict[str, Any]:
        """The dotted keys that may tell this run from another."""
        paths = {key: value for key, value in flatten(self.config).items() if key in PATHS}
        return recipe(self.config) | paths

    @property
    def stages(self) -> dict[str, Stage]:
        return self.document["stages"]

    @property
    def has_teacher(self) -> bool:
        """Whether it learns from a teacher other than its float model."""
        return "teacher" in self.stages

    @property
    def last_stage(self) -> str:
        return list(self.stages)[-1]

    def analysis(self) -> dict[str, Any] | None:
        """If there is one, and the run has not changed since."""
        if not self.document or not (path := self.folder / ANALYSIS).exists():
            return None
        analysis = read_json(path)
        return analysis if analysis.get("of") == analysed_digest(self.document) else None

    def estimate(self, stage: str, metric: str) -> Estimate | None:
        value = self.stages.get(stage, {}).get(metric)
        if value is None:
            return None
        return Estimate(value, np.array(self.details[stage]["resamples"][metric], float))


def find_runs(folders: Sequence[Path]) -> list[Run]:
    found = list(dict.fromkeys(run.resolve() for each in folders for run in _run_folders(each)))
    base = os.path.commonpath([run.parent for run in found])
    return [_load(run, run.relative_to(base).as_posix()) for run in found]


def _run_folders(folder: Path) -> list[Path]:
    def below(parent: Path) -> Iterator[Path]:
        if (parent / RESULTS).is_file():
            yield parent
        elif parent.is_dir():
            # Job 10 comes after job 9.
            for child in sorted(parent.iterdir(), key=lambda path: path.name.zfill(9)):
                if not child.name.startswith("."):
                    yield from below(child)

    if not (runs := list(below(folder))):
        raise RkqatError(f"{folder} holds no run: there is no {RESULTS} in or below it.")
    return runs


def _load(folder: Path, name: str) -> Run:
    document: dict[str, Any] = {}
    try:
        document = read_results(folder)
        if document["status"] != "ok":
            unfinished = "not finished" if document["status"] == "running" else document["status"]
            return Run(name, folder, document, {}, [], document.get("error", unfinished))
        details = {key: read_json(folder / s["details"]) for key, s in document["stages"].items()}
        training = document.get("training")
        curves = read_json(folder / training["curves"]) if training else []
        return Run(name, folder, document, details, curves, None)
    except RkqatError as error:
        return Run(name, folder, document, {}, [], str(error))
