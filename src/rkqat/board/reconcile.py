"""Compares two models' detections on one image. It needs no labels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .decode import Boxes

SAME_OBJECT_IOU = 0.5


class Agreement(NamedTuple):
    expected_boxes: int
    boxes: int
    confidence_difference: float
    """The largest, over the boxes that either model is confident of."""

    @property
    def same_verdict(self) -> bool:
        return bool(self.expected_boxes) == bool(self.boxes)


def reconcile(expected: Boxes, actual: Boxes, confidence: float) -> Agreement:
    """Give both down to a low confidence: a box that slips just under the threshold then differs
    by little, and only one without a counterpart differs by its whole score."""
    both = Boxes(*map(np.concatenate, zip(expected, actual)))
    is_actual = np.arange(len(both.scores)) >= len(expected.scores)
    confident, free = both.scores >= confidence, np.ones(len(is_actual), bool)
    largest = 0.0
    for index in np.argsort(-both.scores, kind="stable")[: confident.sum()]:
        if not free[index]:
            continue
        rivals = free & (is_actual != is_actual[index]) & (both.classes == both.classes[index])
        rivals &= _overlaps(both.corners, both.corners[index]) >= SAME_OBJECT_IOU
        scores = np.where(rivals, both.scores, 0)
        largest = max(largest, float(both.scores[index] - scores.max()))
        free[[index, scores.argmax() if rivals.any() else index]] = False
    counts = (int((confident & side).sum()) for side in (~is_actual, is_actual))
    return Agreement(next(counts), next(counts), round(largest, 5))


def _overlaps(corners: np.ndarray, box: np.ndarray) -> np.ndarray:
    inner = np.minimum(corners[:, 2:], box[2:]) - np.maximum(corners[:, :2], box[:2])
    shared = inner.clip(0).prod(1)
    union = (corners[:, 2:] - corners[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
    # Boxes clipped to the image's edge can have no area.
    return np.where((corners == box).all(1), 1, shared / np.maximum(union, 1e-9))
