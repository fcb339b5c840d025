"""From a model's raw outputs to boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np

MOST_CANDIDATES = 30_000
IOU, MOST_BOXES = 0.7, 300  # the settings behind ultralytics' published figures
Role = Literal[
    "box_logits", "scores", "score_logits", "score_sum", "logits",
    "boxes", "box_fractions", "decoded", "decoded_fractions",
]  # fmt: skip


class Output(NamedTuple):
    """What one output holds. Its shape cannot say: 4 or 64 classes look like boxes."""

    name: str
    role: Role
    stride: int = 0
    """0 for an output that holds the anchors of all strides."""
    box_channels: int = 0
    """For `logits` and the decoded roles: how many channels come before the classes."""


class Boxes(NamedTuple):
    corners: np.ndarray
    """Left, top, right and bottom, in pixels."""
    scores: np.ndarray
    classes: np.ndarray

    def take(self, indices: np.ndarray) -> Boxes:
        return Boxes(*(column[indices] for column in self))


class _Level(NamedTuple):
    """By channel and anchor. With a stride, `boxes` holds logits; without, centres and sizes."""

    boxes: np.ndarray
    scores: np.ndarray
    stride: int


@dataclass(frozen=True)
class Head:
    """Reads one image's outputs, given without their batch axis and in the order of `outputs`."""

    outputs: tuple[Output, ...]
    size: tuple[int, int]
    """The input's height and width."""

    def merge(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Ultralytics' (1, 4 + classes, anchors) tensor: centres and sizes in pixels; scores."""
        parts = []
        for level in self._levels(values):
            corners = self._corners(level, np.arange(level.scores.shape[1])).T
            first, second = corners[:2], corners[2:]
            parts.append(np.vstack([(first + second) / 2, second - first, level.scores]))
        return np.hstack(parts)[None].astype(np.float32)

    def decode(self, values: Sequence[np.ndarray], confidence: float) -> Boxes:
        """One box for each anchor and class that scores above `confidence`."""
        found = []
        for level in self._levels(values):
            anchors = np.flatnonzero(level.scores.max(0) > confidence)
            scores = level.scores[:, anchors].T
            rows, classes = np.nonzero(scores > confidence)
            found.append((self._corners(level, anchors)[rows], scores[rows, classes], classes))
        boxes = Boxes(*map(np.concatenate, zip(*found)))
        return boxes.take(np.isfinite(boxes.corners).all(1))

    def _levels(self, values: Sequence[np.ndarray]) -> Iterator[_Level]:
        if len(values) != len(self.outputs):
            raise ValueError(f"Expected {len(self.outputs)} outputs, got {len(values)}.")
        for stride in sorted({output.stride for output in self.outputs}):
            parts: dict[str, np.ndarray] = {}
            for output, value in zip(self.outputs, values):
                if output.stride == stride:
                    parts.update(self._parts(output, value.reshape(len(value), -1)))
            yield _Level(parts["boxes"], parts["scores"], stride)

    def _parts(self, output: Output, value: np.ndarray) -> dict[str, np.ndarray]:
        boxes, scores = value[: output.box_channels], value[output.box_channels :]
        if output.role in ("box_logits", "boxes"):
            return {"boxes": value}
        if output.role == "box_fractions":
            return {"boxes": self._scale_to_pixels(value)}
        if output.role == "decoded_fractions":
            return {"boxes": self._scale_to_pixels(boxes), "scores": scores}
        if output.role in ("score_logits", "logits"):
            scores = np.exp(-np.logaddexp(0, -scores))
        if output.role in ("logits", "decoded"):
            return {"boxes": boxes, "scores": scores}
        return {} if output.role == "score_sum" else {"scores": scores}

    def _scale_to_pixels(self, fractions: np.ndarray) -> np.ndarray:
        return fractions * np.tile(self.size[::-1], 2)[:, None]

    def _corners(self, level: _Level, anchors: np.ndarray) -> np.ndarray:
        values = level.boxes[:, anchors]
        if not level.stride:
            centres, halves = values[:2].astype(float), values[2:] / 2
            return np.vstack([centres - halves, centres + halves]).T
        sides = values.reshape(4, len(values) // 4, len(anchors))
        odds = np.exp(sides - sides.max(1, keepdims=True))
        distances = np.arange(odds.shape[1]) @ odds / odds.sum(1)
        centres = np.stack(np.divmod(anchors, self.size[1] // level.stride)[::-1]) + 0.5
        return np.vstack([centres - distances[:2], centres + distances[2:]]).T * level.stride


def suppress(boxes: Boxes, iou: float = IOU, most: int = MOST_BOXES) -> Boxes:
    """Non-maximum suppression within each class. The best `most` boxes, best first."""
    boxes = boxes.take(np.argsort(-boxes.scores, kind="stable")[:MOST_CANDIDATES])
    xywh = np.hstack([boxes.corners[:, :2], boxes.corners[:, 2:] - boxes.corners[:, :2]])
    kept = np.zeros(len(xywh), bool)
    for index in np.unique(boxes.classes):
        members = np.flatnonzero(boxes.classes == index)
        survivors = cv2.dnn.NMSBoxes(xywh[members].tolist(), boxes.scores[members].tolist(), 0, iou)
        kept[members[np.asarray(survivors, int)]] = True
    return boxes.take(np.flatnonzero(kept)[:most])
