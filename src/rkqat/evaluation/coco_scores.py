"""COCO's box metrics, from hotcoco, which is many times faster than pycocotools and equals it."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import hotcoco
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rkqat.data.samples import Id, Sample
from rkqat.evaluation.matches import Matches, resampled_map

Record = dict[str, Any]
"""A detection or an annotation, as COCO's JSON files hold them."""
CONFIDENT = 0.25
"""Float detections from this confidence up are the ground truth for disagreement."""
ANY_SIZE, SMALL = 0, 1
CATEGORIES_AT_ONCE = 16


def labels_of(samples: Sequence[Sample]) -> list[Record]:
    return [
        {"image_id": sample.id, "category_id": box.category, "bbox": list(box.xywh)}
        | {"area": box.area, "iscrowd": int(box.crowd)}
        for sample in samples
        for box in sample.boxes
    ]


def confident(detections: Sequence[Record]) -> list[Record]:
    return [detection for detection in detections if detection["score"] >= CONFIDENT]


class CocoScores:
    def __init__(
        self,
        detections: Sequence[Record],
        truth: Sequence[Record],
        images: Sequence[Id],
        categories: Collection[int],
    ) -> None:
        self.images, self.records = images, (truth, detections)
        # Equal scores are ranked in the order of their images' ids.
        self.images_in_order = sorted(images, key=lambda id: (isinstance(id, str), id))
        self.categories = sorted(categories)
        hot_truth, hot_detections = map(hotcoco.COCO, self._datasets())
        self.evaluation = hotcoco.COCOeval(hot_truth, hot_detections, "bbox")
        self.precision = _precision(self.evaluation)

    def _datasets(self) -> list[dict[str, Any]]:
        return [as_dataset(each, self.images_in_order, self.categories) for each in self.records]

    def summary(self) -> dict[str, float | None]:
        """As fractions; None where the truth has no box to find."""
        return _summary(self.precision)

    def summary_by_pycocotools(self) -> dict[str, float | None]:
        truth, detections = COCO(), COCO()
        truth.dataset, detections.dataset = self._datasets()
        with contextlib.redirect_stdout(io.StringIO()):
            truth.createIndex()
            detections.createIndex()
            return _summary(_precision(COCOeval(truth, detections, "bbox")))

    def by_category(self, confidence: float) -> dict[int, dict[str, Any]]:
        return {
            id: {"ap": _mean(self.precision[:, :, self.categories.index(id), ANY_SIZE])}
            | matches.counts_at(confidence)
            for id, matches in self._matches[ANY_SIZE].items()
        }

    def resampled(self, weights: np.ndarray, size: int = ANY_SIZE) -> np.ndarray:
        """The mAP of each resample; NaN for one with nothing to find."""
        categories = list(self._matches[size].values())
        if not categories:
            return np.full(weights.shape[1], np.nan)
        return resampled_map(categories, weights).mean(0)

    @cached_property
    def _matches(self) -> list[dict[int, Matches]]:
        """By size range and category. A few categories at a time, as all would take gigabytes."""
        evaluation, index = self.evaluation, {id: n for n, id in enumerate(self.images)}
        positions = np.array([index[id] for id in self.images_in_order])
        matches: list[dict[int, Matches]] = [{}, {}]
        numbers, sizes = list(range(len(self.categories))), evaluation.params.areaRng
        for start in numbers[::CATEGORIES_AT_ONCE]:
            evaluation.params.catIds = numbers[start : start + CATEGORIES_AT_ONCE]
            evaluation.evaluate()
            grouped = defaultdict(list)
            for image in filter(None, evaluation.evalImgs):
                grouped[image["category_id"], sizes.index(image["aRng"])].append(image)
            for (number, size), images in sorted(grouped.items()):
                matches[size][self.categories[number]] = _matches_of(images, positions)
        return matches


def _matches_of(images: list[Record], positions: np.ndarray) -> Matches:
    scores, matched, ignored = (
        np.concatenate([image[key] for image in images], axis=-1)
        for key in ("dtScores", "dtMatches", "dtIgnore")
    )
    own = positions[[image["image_id"] for image in images]]
    owners = np.repeat(own, [len(image["dtScores"]) for image in images])
    objects = np.zeros(len(positions), np.float32)
    objects[own] = [image["gtIgnore"].count(False) for image in images]
    order = np.argsort(-scores, kind="stable")
    ignored = ignored[:, order].astype(bool)
    hits = (matched[:, order] > 0) & ~ignored
    return Matches(scores[order], owners[order], hits, ignored, objects)


def _precision(evaluation: Any) -> np.ndarray:
    """By IoU threshold, recall, category and size range; -1 where there is nothing to find."""
    # COCO's defaults, less the size ranges and detection limits that are not reported.
    evaluation.params.areaRng = evaluation.params.areaRng[:2]
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0]


def _summary(precision: np.ndarray) -> dict[str, float | None]:
    return {
        "map": _mean(precision[..., ANY_SIZE]),
        "map50": _mean(precision[0, ..., ANY_SIZE]),
        "map_small": _mean(precision[..., SMALL]),
    }


def _mean(precision: np.ndarray) -> float | None:
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else None


def as_dataset(
    records: Sequence[Record], images: Sequence[Id], categories: Sequence[int]
) -> dict[str, Any]:
    """With positions for ids, since hotcoco takes no text or negative numbers."""
    image_at, category_at = ({id: n for n, id in enumerate(ids)} for ids in (images, categories))
    return {
        "images": [{"id": position} for position in image_at.values()],
        "categories": [{"id": position, "name": str(id)} for id, position in category_at.items()],
        "annotations": [
            {
                "area": record["bbox"][2] * record["bbox"][3],
                "iscrowd": 0,
                **record,
                "id": id,
                "image_id": image_at[record["image_id"]],
                "category_id": category_at[record["category_id"]],
            }
            for id, record in enumerate(records, 1)  # a match with id 0 reads as no match
            if record["category_id"] in category_at
        ],
    }
