"""What every reader returns."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

Id = int | str
Size = tuple[int, int]
"""Height and width, in pixels."""


class Box(NamedTuple):
    category: int
    xywh: tuple[float, float, float, float]
    """Left, top, width and height, in the image's pixels."""
    area: float
    crowd: bool = False


@dataclass(frozen=True, slots=True)
class Sample:
    id: Id
    path: Path
    boxes: tuple[Box, ...] = ()
    size: Size | None = None
    """The size that the boxes were drawn on, where the labels state one."""


@dataclass(frozen=True)
class Dataset:
    train: list[Sample]
    val: list[Sample]
    categories: dict[int, str] | None
    """Names by the data set's own ids; None for images without labels."""


def seeded_subset[T](items: Sequence[T], count: int | None, seed: int) -> list[T]:
    """`count` of the items, in their order. A larger count keeps those of a smaller one."""
    order = list(range(len(items)))
    random.Random(seed).shuffle(order)
    return [items[index] for index in sorted(order[:count])]
