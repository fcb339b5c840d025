"""Sorts runs into the rows of a table, and finds what each varied key did."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from rkqat.config import shown
from rkqat.reporting.estimates import Estimate, mean, pooled
from rkqat.reporting.runs import Run
from rkqat.reporting.stage_table import BASELINE_USES, TITLES
from rkqat.rules import shipped_defaults

INPUT_KEYS = {
    "weights": ("model.",),
    "training images": ("data.",),
    "calibration images": ("data.", "calibration.source", "calibration.images", "calibration.path"),
    "teacher": ("teacher.", "model.", "data."),
}
"""The keys that explain a change in each input."""
BASELINE_KEYS = ("model.", "calibration.", "rknn.", "data.")


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    stage: str
    runs: list[Run]
    """One for each seed."""
    settings: dict[str, str]
    """The varied keys and their values."""

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def teacher_digest(self) -> str | None:
        return self.first.document["inputs"].get("teacher")

    def estimate(self, metric: str, stage: str | None = None) -> Estimate | None:
        seeds = [run.estimate(stage or self.stage, metric) for run in self.runs]
        known = [each for each in seeds if each]
        return pooled(known, zlib.crc32(self.name.encode())) if len(known) == len(seeds) else None

    def above(self, baseline: str, metric: str) -> Estimate | None:
        """This row's figure minus that of its own baseline."""
        ours, theirs = self.estimate(metric), self.estimate(metric, baseline)
        is_comparable = self.stage != baseline and self.is_judged_by(metric)
        return ours - theirs if ours and theirs and is_comparable else None

    def is_judged_by(self, metric: str) -> bool:
        """A model that learns from another teacher is meant to disagree with the float model."""
        return metric != "disagreement" or not self.first.has_teacher

    def average(self, key: str) -> float | None:
        values = [run.stages[self.stage].get(key) for run in self.runs]
        known = [value for value in values if value is not None]
        return sum(known) / len(known) if known else None

    def compiled(self, key: str) -> Any:
        return self.first.stages[self.stage].get("compiled", {}).get(key)


@dataclass(frozen=True)
class Effect:
    """What one value of a key does against its base value, all else being equal."""

    key: str
    value: str
    base: str
    pairs: list[tuple[Row, Row]]

    def estimate(self, metric: str) -> Estimate | None:
        pairs = [
            (a.estimate(metric), b.estimate(metric))
            for a, b in self.pairs
            if a.is_judged_by(metric) and b.is_judged_by(metric)
            # Disagreements with two different teachers do not compare.
            if metric != "teacher_disagreement" or a.teacher_digest == b.teacher_digest
        ]
        differences = [a - b for a, b in pairs if a and b]
        return mean(differences) if differences else None


@dataclass(frozen=True)
class Comparison:
    """Runs that were scored on the same images and labels."""

    baselines: list[Row]
    rows: list[Row]

    @property
    def effects(self) -> list[Effect]:
        pairs = defaultdict(list)
        for key in self.rows[0].settings:
            candidates = [
                (row, other)
                for row, other in permutations(self.rows, 2)
                if other.settings == row.settings | {key: other.settings[key]}
                and other.settings != row.settings
                and other.stage == row.stage
            ]
            # The base must be a value that some pair has.
            values = [row.settings[key] for row, _ in candidates]
            base = min(values, key=lambda value: value != _default(key), default="")
            for row, other in candidates:
                if other.settings[key] == base:
                    pairs[key, row.settings[key], base].append((row, other))
        return [Effect(*change, found) for change, found in pairs.items()]


def compare(runs: Sequence[Run]) -> list[Comparison]:
    finished = [run for run in runs if not run.failure]
    by_images = _grouped({run: run.document["inputs"]["scored images"] for run in finished})
    return [Comparison(_baselines(group), _rows(group)) for group in by_images]


def varied_settings(runs: Sequence[Run]) -> dict[Run, dict[str, str]]:
    """For each run, the values of the keys that are not the same in all of them."""
    values = {run: {key: shown(value) for key, value in run.settings.items()} for run in runs}
    keys = dict.fromkeys(key for each in values.values() for key in each)
    varied = [key for key in keys if len({each.get(key) for each in values.values()}) > 1]
    return {run: {key: values[run].get(key, "null") for key in varied} for run in runs}


def describe(settings: dict[str, str]) -> str:
    return " ".join(f"{k}={value}" for k, value in settings.items() if value != _default(k))


def _rows(runs: list[Run]) -> list[Row]:
    settings = varied_settings(runs)
    # Runs with equal keys are still not repeats of each other if a file or the code changed.
    for name, keys in INPUT_KEYS.items():
        explained = _grouped({run: _values_of(settings[run], keys) for run in runs})
        if any(len({run.document["inputs"].get(name) for run in group}) > 1 for group in explained):
            for run in runs:
                settings[run][name] = run.document["inputs"].get(name, "null")[:6]
    if len({run.document["versions"]["source"] for run in runs}) > 1:
        for run in runs:
            settings[run]["rkqat source"] = run.document["versions"]["source"][:6]

    rows = []
    for group in _grouped({run: (*settings[run].items(), run.last_stage) for run in runs}):
        first = group[0]
        name = first.config["report"]["label"] or describe(settings[first])
        name = name or ("defaults" if settings[first] else _method(first))
        # The same seed twice is one piece of evidence.
        seeds = {run.config["seed"]: run for run in group}
        rows.append(Row(name, first.last_stage, list(seeds.values()), settings[first]))
    return rows


def _method(run: Run) -> str:
    return run.config["control"] or ("QAT" if run.config["train"]["epochs"] else "calibration")


def _baselines(runs: list[Run]) -> list[Row]:
    rows, settings = [], varied_settings(runs)
    for stage in BASELINE_USES:
        groups = _grouped({run: run.stages[stage]["key"] for run in runs if stage in run.stages})
        prefixes = ("teacher.",) if stage == "teacher" else BASELINE_KEYS
        for group in groups:
            # Named by the keys that all its runs share, where there are several baselines.
            shared = {
                key: value
                for key, value in settings[group[0]].items()
                if len(groups) > 1
                and key.startswith(prefixes)
                and all(settings[run][key] == value for run in group)
            }
            rows.append(Row(f"{TITLES[stage]} {describe(shared)}".strip(), stage, group[:1], {}))
    return rows


def _values_of(settings: dict[str, str], keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(value for key, value in settings.items() if key.startswith(keys))


def _default(key: str) -> str | None:
    return shown(shipped_defaults()[key]) if key in shipped_defaults() else None


def _grouped(keys: Mapping[Run, Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run, key in keys.items():
        groups[key].append(run)
    return list(groups.values())
