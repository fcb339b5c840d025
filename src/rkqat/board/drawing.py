"""Draws boxes on an RGB image."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from .decode import Boxes

GOLDEN_RATIO = 0.618  # keeps the hues of neighbouring classes apart


def with_boxes(image: np.ndarray, boxes: Boxes, names: Sequence[str]) -> np.ndarray:
    image = image.copy()
    for corners, score, index in reversed(list(zip(*boxes))):
        left, top, right, bottom = (round(float(each)) for each in corners)
        colour = tuple(255 * part for part in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.6, 1))
        cv2.rectangle(image, (left, top), (right, bottom), colour, 2 * _zoom(image))
        # OpenCV's fonts hold only ASCII.
        name = names[index] if names[index].isascii() else f"class {index}"
        write_label(image, f"{name} {score:.2f}", left, top, colour)
    return image


def write_label(
    image: np.ndarray, text: str, left: int, bottom: int, colour: tuple[float, ...]
) -> None:
    """Black text on a coloured strip, moved inside the image where it would stick out."""
    zoom = _zoom(image)
    font = cv2.FONT_HERSHEY_SIMPLEX, 0.45 * zoom
    (width, height), descent = cv2.getTextSize(text, *font, zoom)
    left, bottom = max(min(left, image.shape[1] - width), 0), max(bottom, height + descent)
    cv2.rectangle(image, (left, bottom - height - descent), (left + width, bottom), colour, -1)
    cv2.putText(image, text, (left, bottom - descent), *font, (0, 0, 0), zoom, cv2.LINE_AA)


def _zoom(image: np.ndarray) -> int:
    return max(round(max(image.shape[:2]) / 800), 1)
