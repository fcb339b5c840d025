"""A table that any of the report's formats can draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rkqat.reporting.estimates import Estimate

Verdict = Literal["better", "worse", "noise"]


@dataclass(frozen=True)
class Number:
    value: float | None
    digits: int = 2

    def __str__(self) -> str:
        return "-" if self.value is None else f"{self.value:.{self.digits}f}"


@dataclass(frozen=True)
class Difference:
    """In points."""

    value: float
    low: float
    high: float
    verdict: Verdict

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.low:+.2f}, {self.high:+.2f}] {self.verdict}"


Cell = str | Number | Difference


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]

    def is_text(self, column: int) -> bool:
        return all(isinstance(row[column], str) for row in self.rows)


def scaled(value: float | None, factor: float) -> Number:
    return Number(None if value is None else value * factor)


def points(fraction: float | None) -> Number:
    return scaled(fraction, 100)


def difference(estimate: Estimate | None, higher_is_better: bool) -> Number | Difference:
    if estimate is None:
        return Number(None)
    return create_difference([estimate.value, *estimate.interval], higher_is_better)


def create_difference(fractions: Sequence[float], higher_is_better: bool) -> Difference:
    """From a value and the two ends of its interval. An end that prints as 0.00 counts as zero."""
    value, low, high = (100 * each for each in fractions)
    low, high = (end if round(end, 2) else 0.0 for end in (low, high))
    if low <= 0 <= high:
        return Difference(value, low, high, "noise")
    return Difference(value, low, high, "better" if (low > 0) == higher_is_better else "worse")
