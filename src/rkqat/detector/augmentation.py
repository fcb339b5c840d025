"""Ultralytics' mosaic, affine and HSV augmentations, on images and labels that rkqat supplies."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from rkqat.board.letterbox import Letterbox, letterboxed
from rkqat.config import AugmentConfig
from rkqat.data.samples import Size
from rkqat.detector.library import Instances, Mosaic, RandomHSV, RandomPerspective

Labelled = tuple[np.ndarray, np.ndarray, np.ndarray]
"""An image, its boxes as corners in pixels, and one row of attributes for each box."""


@dataclass(frozen=True)
class Augmenter:
    """Also has the members of an ultralytics data set that `Mosaic` uses."""

    load_sample: Callable[[int], Labelled]
    sample_count: int
    size: Size
    config: AugmentConfig
    mosaic_probability: float

    cache = "ram"  # makes Mosaic draw from all the images, not from the recently loaded ones

    def __len__(self) -> int:
        return self.sample_count

    def get_image_and_label(self, index: int) -> dict[str, Any]:
        image, boxes, attributes = self.load_sample(index)
        original = image.shape[0], image.shape[1]
        height, width = Letterbox(original, self.size).resized
        fractions = boxes / np.tile(original[::-1], 2)
        resized = cv2.resize(image, (width, height))
        return _create_labels(resized, fractions, attributes) | {"ori_shape": original}

    def augment_sample(self, index: int, rng: np.random.Generator) -> Labelled:
        """Stored runs resume with the same images only while the draws keep their order."""
        config = self.config
        flips_horizontally = rng.random() < config.fliplr
        with _seed_global_generators(int(rng.integers(2**32))):
            if rng.random() < self.mosaic_probability:
                tiled = Mosaic(self, imgsz=max(self.size))(self.get_image_and_label(index))
                image, boxes, attributes = self._apply_affine(tiled)
            else:
                image, boxes, attributes = self._load_single_image(index)
            # RandomHSV assumes BGR. On RGB, only the sign of its symmetric hue shift changes.
            image = RandomHSV(config.hsv_h, config.hsv_s, config.hsv_v)({"img": image})["img"]
        if flips_horizontally:
            image = image[:, ::-1]
            boxes[:, [0, 2]] = self.size[1] - boxes[:, [2, 0]]
        if rng.random() < config.flipud:
            image = image[::-1]
            boxes[:, [1, 3]] = self.size[0] - boxes[:, [3, 1]]
        return image, boxes, attributes

    def _load_single_image(self, index: int) -> Labelled:
        image, boxes, attributes = self.load_sample(index)
        image, letterbox = letterboxed(image, self.size)
        boxes = letterbox.boxes_in(boxes)
        if self.config.affine_mosaic_only or self.config.scale == self.config.translate == 0:
            return image, boxes, attributes
        fractions = boxes / np.tile(self.size[::-1], 2)
        return self._apply_affine(_create_labels(image, fractions, attributes))

    def _apply_affine(self, labels: dict[str, Any]) -> Labelled:
        """Scale, translate and crop to the input size."""
        labels = RandomPerspective(
            translate=self.config.translate, scale=self.config.scale, size=self.size[::-1]
        )(labels)
        return labels["img"], labels["instances"].bboxes, labels["cls"]


def _create_labels(
    image: np.ndarray, box_fractions: np.ndarray, attributes: np.ndarray
) -> dict[str, Any]:
    """The transforms only concatenate and filter the rows of `cls`, so it can have any columns."""
    boxes, no_segments = box_fractions.astype(np.float32), np.zeros((0, 1, 2), np.float32)
    return {
        "img": image,
        "im_file": "",
        "resized_shape": image.shape[:2],
        "cls": attributes,
        "instances": Instances(boxes, no_segments, bbox_format="xyxy", normalized=True),
    }


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Ultralytics' transforms draw from Python's and numpy's global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
