"""Sizes far beyond real use, which are refused before they take the machine's memory."""

from pathlib import Path

from rkqat.errors import RkqatError

IMAGE_PIXELS = 150_000_000
INPUT_SIDE = 4096
CLASSES = 10_000
TEXT_BYTES, JSON_BYTES, MODEL_BYTES = 256 << 20, 4 << 30, 2 << 30


def check_limit(what: str, amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise RkqatError(f"{what} has {amount:,} {unit}; the limit is {most:,}.")


def check_file_size(path: Path, most: int) -> None:
    check_limit(str(path), path.stat().st_size, most, "bytes")
