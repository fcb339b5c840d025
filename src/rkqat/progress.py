import sys
from collections.abc import Iterable

from tqdm import tqdm


def progress_bar(
    label: str | None, total: int | None = None, unit: str = "image", items: Iterable | None = None
) -> tqdm:
    # A redirected bar keeps every redraw, so it is drawn rarely, and for short work never.
    seconds = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        items, desc=label, total=total, unit=unit, mininterval=seconds, delay=seconds,
        maxinterval=3600, leave=False, disable=label is None, dynamic_ncols=True,
    )  # fmt: skip


def progress[T](items: Iterable[T], label: str | None, total: int | None = None) -> Iterable[T]:
    return progress_bar(label, total, items=items)
