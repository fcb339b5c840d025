"""Checks all of a sweep's jobs before the first one trains."""

from collections.abc import Callable, Sequence
from functools import cache

from rkqat.config import Config, ModelConfig, flatten
from rkqat.errors import RkqatError
from rkqat.storage import digest


def check_sweep(jobs: Sequence[list[str]], configure: Callable[[list[str]], Config]) -> None:
    """`jobs` holds each job's overrides. One error names every job whose config is refused;
    if none is, one names every job that does not suit its model."""
    configs: list[Config] = []
    first_job_with: dict[str, int] = {}

    def check_alone(number: int) -> None:
        configs.append(config := configure(jobs[number]))
        plain = flatten(config.plain()) | {"report.label": None}
        if (twin := first_job_with.setdefault(digest(plain), number)) != number:
            raise RkqatError(
                f"It is the same as job {twin}. A key on the command line overrides that key "
                "in every variant."
            )

    _check_each(jobs, check_alone)

    # Only now, since importing torch takes seconds.
    from rkqat.detector.source import Source, load_source
    from rkqat.plan import check_against_model

    @cache
    def source_of(model: ModelConfig) -> Source | None:
        try:
            return load_source(model.model_copy(update={"imgsz": None}))
        except RkqatError:
            return None  # no fault of the config: that job fails when it runs, and the rest go on

    def check_with_model(number: int) -> None:
        if source := source_of((config := configs[number]).model):
            if source.detector:
                source.detector.input_size(config.model.imgsz)
            check_against_model(config, source)

    _check_each(jobs, check_with_model)


def _check_each(jobs: Sequence[list[str]], check: Callable[[int], None]) -> None:
    shared, problems = set.intersection(*map(set, jobs)), []
    for number, overrides in enumerate(jobs):
        try:
            check(number)
        except RkqatError as error:
            own = " ".join(override for override in overrides if override not in shared)
            problems.append(f"Job {number}{f' ({own})' if own else ''}: {error}")
    if problems:
        raise RkqatError("\n".join(["The sweep was not started.", *problems]))
