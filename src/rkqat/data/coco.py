"""Reads data sets labelled in COCO's JSON format."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from rkqat.data.images import below, is_present, read_text
from rkqat.data.samples import Box, Dataset, Id, Sample
from rkqat.errors import RkqatError
from rkqat.limits import JSON_BYTES
from rkqat.memory import without_collecting


def read_coco(root: Path, train_split: str, val_split: str | None) -> Dataset:
    train, categories = _read_split(root, train_split)
    if val_split is None:
        return Dataset(train, [], categories)
    val, val_categories = _read_split(root, val_split)
    for id, name in val_categories.items():
        if categories.setdefault(id, name) != name:
            raise RkqatError(
                f"{root}: category {id} is {categories[id]!r} in {train_split} "
                f"but {name!r} in {val_split}."
            )
    return Dataset(train, val, categories)


@without_collecting()
def _read_split(root: Path, split: str) -> tuple[list[Sample], dict[int, str]]:
    labels = _first_existing(
        f"labels for the split {split!r} (data.train_split and data.val_split name the splits)",
        root / "annotations" / f"instances_{split}.json",
        root / split / "_annotations.coco.json",
    )
    folder = _first_existing(f"images for {labels}", root / "images" / split, root / split)
    try:
        document = json.loads(read_text(labels, JSON_BYTES), object_hook=_without_outline)
        categories = {int(entry["id"]): str(entry["name"]) for entry in document["categories"]}
        return _samples(document, folder, categories), categories
    except KeyError as error:
        raise RkqatError(f"{labels} is not COCO JSON: the key {error} is missing.") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise RkqatError(f"{labels}: {error}") from error


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a COCO file, and would take gigabytes."""
    entry.pop("segmentation", None)
    return entry


def _first_existing(what: str, *candidates: Path) -> Path:
    for path in candidates:
        if is_present(path):
            return path
    raise RkqatError(f"Found no {what}. Looked for {' and '.join(map(str, candidates))}.")


def _samples(document: dict[str, Any], folder: Path, categories: dict[int, str]) -> list[Sample]:
    boxes: dict[Id, list[Box]] = defaultdict(list)
    for annotation in document["annotations"]:
        boxes[annotation["image_id"]].append(_box(annotation, categories))
    samples: dict[Id, Sample] = {}
    for image in document["images"]:
        id, path = image["id"], below(folder, image["file_name"])
        if id in samples:
            raise ValueError(f"two images have the id {id!r}.")
        if not path.is_file():
            raise ValueError(f"the image {path} does not exist.")
        size = (int(image["height"]), int(image["width"])) if image.get("height") else None
        samples[id] = Sample(id, path, tuple(boxes.pop(id, ())), size)
    if boxes:
        raise ValueError(f"an annotation is for image {next(iter(boxes))!r}, which is not listed.")
    if not samples:
        raise ValueError("it lists no images.")
    if len({type(id) for id in samples}) > 1:
        raise ValueError("some image ids are numbers and others are text.")
    return [samples[id] for id in sorted(samples)]


def _box(annotation: dict[str, Any], categories: dict[int, str]) -> Box:
    name = f"annotation {annotation.get('id', '')} of image {annotation['image_id']!r}"
    bbox, category = annotation["bbox"], int(annotation["category_id"])
    if category not in categories:
        raise ValueError(f"{name} has category {category}, which is not listed.")
    try:
        x, y, width, height = map(float, bbox)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} has the bbox {bbox}, not [x, y, width, height].") from error
    if not math.isfinite(x + y + width + height) or min(width, height) < 0:
        raise ValueError(f"{name} has the impossible bbox {bbox}.")
    area = float(annotation.get("area") or width * height)
    return Box(category, (x, y, width, height), area, bool(int(annotation.get("iscrowd") or 0)))
