"""Fitting an image into the network's fixed input, and boxes back out of it."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

GREY = 114


@dataclass(frozen=True)
class Letterbox:
    """Scales an image to fit, keeping its shape, and centres it on grey. Sizes are (h, w)."""

    original: tuple[int, int]
    target: tuple[int, int]

    @property
    def resized(self) -> tuple[int, int]:
        height, width = self.original
        gain = min(self.target[0] / height, self.target[1] / width)
        return max(round(height * gain), 1), max(round(width * gain), 1)

    @property
    def corner(self) -> tuple[int, int]:
        height, width = self.resized
        return (self.target[0] - height) // 2, (self.target[1] - width) // 2

    def apply(self, image: np.ndarray) -> np.ndarray:
        (height, width), (top, left) = self.resized, self.corner
        canvas = np.full((*self.target, 3), GREY, np.uint8)
        canvas[top : top + height, left : left + width] = cv2.resize(image, (width, height))
        return canvas

    def boxes_in(self, xyxy: np.ndarray) -> np.ndarray:
        return xyxy * _as_xyxy(self.resized) / _as_xyxy(self.original) + _as_xyxy(self.corner)

    def boxes_out(self, xyxy: np.ndarray) -> np.ndarray:
        limit = _as_xyxy(self.original)
        return np.clip((xyxy - _as_xyxy(self.corner)) * limit / _as_xyxy(self.resized), 0, limit)


def _as_xyxy(yx: tuple[int, int]) -> np.ndarray:
    return np.tile(yx[::-1], 2)


def letterboxed(image: np.ndarray, target: tuple[int, int]) -> tuple[np.ndarray, Letterbox]:
    letterbox = Letterbox((image.shape[0], image.shape[1]), target)
    return letterbox.apply(image), letterbox
