"""Reads ultralytics' data.yaml and its label files. Never writes, and never runs `download:`."""

import math
import os
from pathlib import Path
from typing import Any

import yaml

from rkqat.data.images import below, find_images, image_ids, image_size, is_present, read_text
from rkqat.data.samples import Box, Dataset, Sample, Size
from rkqat.errors import RkqatError
from rkqat.progress import progress

OVERHANG = 0.5
"""How far outside 0-1 a coordinate may lie. Beyond this it is taken to be in pixels."""


def read_yolo(path: Path) -> Dataset:
    try:
        # BaseLoader keeps every scalar as text, so classes named "no" or "007" keep their names.
        document = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise RkqatError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, dict):
        raise RkqatError(f"{path} is not a data.yaml: it needs the keys `train` and `names`.")
    document = {key: value for key, value in document.items() if value not in ("", "~", "null")}
    if "train" not in document:
        raise RkqatError(f"{path} has no `train` key.")
    if "kpt_shape" in document:
        raise RkqatError(f"{path} describes a pose data set; only boxes and polygons are read.")
    if not isinstance(root := document.get("path", ""), str):
        raise RkqatError(f"{path}: `path` must be one folder.")
    categories = _names(path, document.get("names"))
    train, val = (
        _read_split(path, root, entries, categories)
        for entries in (document["train"], document.get("val", document.get("valid", [])))
    )
    return Dataset(train, val, categories)


def _names(path: Path, names: Any) -> dict[int, str]:
    if isinstance(names, list):
        return dict(enumerate(map(str, names)))
    if isinstance(names, dict) and all(key.isdecimal() for key in names):
        return {int(key): str(name) for key, name in names.items()}
    raise RkqatError(f"{path} needs `names`: a list of class names, or a map from 0, 1, ...")


def _read_split(
    path: Path, root: str, entries: str | list[str], categories: dict[int, str]
) -> list[Sample]:
    if not entries:
        return []
    entries = [entries] if isinstance(entries, str) else entries
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise RkqatError(f"{path}: a split must be a path or a list of paths, not {entries}.")
    images = sorted({p for entry in entries for p in find_images(_locate(path, root, entry))})
    if not any(is_present(_label_file(image)) for image in images):
        raise RkqatError(
            f"{path}: no image in {', '.join(entries)} has a label file such as "
            f"{_label_file(images[0])}. For images without labels, use data=folder."
        )
    samples = []
    for id, image in zip(image_ids(images), progress(images, "read labels"), strict=True):
        size = image_size(image)
        samples.append(Sample(id, image, _read_boxes(_label_file(image), size, categories), size))
    return sorted(samples, key=lambda sample: sample.id)


def _locate(path: Path, root: str, entry: str) -> Path:
    base, entry = below(path.parent, os.path.expanduser(root)), entry.replace("\\", "/")  # noqa: PTH111
    # Roboflow writes ../train/images for a folder that lies beside the file. And a data.yaml kept
    # inside its data set often has a `path` that only ultralytics' datasets folder explains.
    candidates = [base / entry, base / entry.removeprefix("../"), path.parent / entry]
    found = next(filter(is_present, candidates), None)
    if found is None:
        raise RkqatError(f"{path} names {entry}, but {candidates[0]} does not exist.")
    return Path(os.path.normpath(found))


def _label_file(image: Path) -> Path:
    before, found, after = image.as_posix().rpartition("/images/")
    labels = (Path(f"{before}/labels/{after}") if found else image).with_suffix(".txt")
    return next(filter(is_present, (labels, labels.with_suffix(".TXT"))), labels)


def _read_boxes(labels: Path, size: Size, categories: dict[int, str]) -> tuple[Box, ...]:
    if not is_present(labels):
        return ()
    boxes = []
    for number, line in enumerate(read_text(labels).splitlines(), 1):
        if line.strip():
            try:
                boxes.append(_parse_box(line, size, categories))
            except ValueError as error:
                raise RkqatError(f"{labels}, line {number}: {error}") from error
    # Ultralytics drops repeated rows too; a second copy could never be matched.
    return tuple(dict.fromkeys(boxes))


def _parse_box(line: str, size: Size, categories: dict[int, str]) -> Box:
    category, *values = map(float, line.split())
    if category not in categories:
        raise ValueError(f"class {category:g} is not among the {len(categories)} names.")
    if not all(math.isfinite(v) and -OVERHANG <= v <= 1 + OVERHANG for v in values):
        raise ValueError("coordinates must be fractions of the image (0 to 1), not pixels.")
    if len(values) == 4:
        x, y, width, height = values
        if min(width, height) < 0:
            raise ValueError("the box has a negative size.")
        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
    else:
        raise ValueError("expected a class, then `x y width height` or a polygon's points.")
    left, right = (min(max(x, 0), 1) * size[1] for x in (min(xs), max(xs)))
    top, bottom = (min(max(y, 0), 1) * size[0] for y in (min(ys), max(ys)))
    width, height = right - left, bottom - top
    return Box(int(category), (left, top, width, height), width * height)
