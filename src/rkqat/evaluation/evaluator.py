"""Scores any model on a set of images, through the same letterbox, decode, NMS and scorer."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rkqat.board.decode import Boxes, suppress
from rkqat.board.letterbox import Letterbox, letterboxed
from rkqat.data.images import read_image
from rkqat.data.samples import Sample
from rkqat.evaluation.backends import Backend
from rkqat.evaluation.coco_scores import CocoScores, Record, confident, labels_of
from rkqat.evaluation.scores import Scores
from rkqat.progress import progress

CONFIDENCE = 0.001  # as for ultralytics' published figures


@dataclass(frozen=True)
class Evaluator:
    samples: Sequence[Sample]
    classes: Mapping[int, int]
    """The model's class index by category id. The model's other classes are ignored."""

    def detect(self, backend: Backend, label: str | None) -> list[Record]:
        """Detections in COCO's results format, with the data set's own ids."""
        letterboxes: deque[Letterbox] = deque()

        def images() -> Iterator[np.ndarray]:
            for sample in self.samples:
                image, letterbox = letterboxed(read_image(sample), backend.head.size)
                letterboxes.append(letterbox)
                yield image

        detections, samples = [], progress(self.samples, label and f"{label} ({backend.where})")
        for sample, outputs in zip(samples, backend.predict(images()), strict=True):
            boxes = backend.head.decode(outputs, CONFIDENCE)
            detections += self._records(sample, boxes, letterboxes.popleft())
        return detections

    def _records(self, sample: Sample, boxes: Boxes, letterbox: Letterbox) -> list[Record]:
        categories = {index: category for category, index in self.classes.items()}
        boxes = suppress(boxes.take(np.isin(boxes.classes, list(categories))))
        corners = letterbox.boxes_out(boxes.corners)
        xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(3)
        return [
            {"image_id": sample.id, "category_id": categories[index], "bbox": bbox}
            | {"score": round(score, 5)}
            for bbox, score, index in zip(
                xywh.tolist(), boxes.scores.tolist(), boxes.classes.tolist(), strict=True
            )
        ]

    def score(self, detections: list[Record], reference: list[Record] | None) -> Scores:
        """`reference` holds the float model's detections."""
        float_model = None if reference is None else self.score_agreement(detections, reference)
        return Scores(self.score_against(detections, labels_of(self.samples)), float_model)

    def score_agreement(self, detections: list[Record], reference: list[Record]) -> CocoScores:
        """Score with the confident detections of `reference` as the ground truth."""
        return self.score_against(detections, confident(reference))

    def score_against(self, detections: list[Record], truth: list[Record]) -> CocoScores:
        return CocoScores(detections, truth, [each.id for each in self.samples], self.classes)
