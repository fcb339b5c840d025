"""Reads a run's images once before it starts, so that a bad one costs no training."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from rkqat.data.images import check_size, decode_image, image_size, read_image
from rkqat.data.samples import Sample
from rkqat.hardware import side_by_side
from rkqat.progress import progress

FEWEST_FOR_CALIBRATION = 20
NEARLY_BLACK, BRIGHT_SHARE = 24, 0.01
"""An image is nearly black if less than this share of its values lie above this level."""
_decoded: set[str] = set()
"""Digests, so that a sweep decodes each image once."""


def checked_digests(samples: Iterable[Sample], read_later: Collection[Path]) -> dict[Path, str]:
    """The header of a cut-off file is whole, so those that the run will read are also decoded."""

    def digest(sample: Sample) -> str:
        check_size(sample, image_size(sample.path))
        content = sample.path.read_bytes()
        found = hashlib.sha256(content).hexdigest()
        if sample.path in read_later and found not in _decoded:
            decode_image(sample.path, content, cv2.IMREAD_GRAYSCALE)
            _decoded.add(found)
        return found

    unique = {sample.path: sample for sample in samples}
    digests = side_by_side(digest, progress(unique.values(), "check images"))
    return dict(zip(unique, digests, strict=True))


def calibration_faults(samples: Sequence[Sample]) -> list[str]:
    faults = []
    if len(samples) < FEWEST_FOR_CALIBRATION:
        faults.append(f"calibrated on only {len(samples)} images; use about 100")
    if all(np.mean(read_image(each) > NEARLY_BLACK) < BRIGHT_SHARE for each in samples):
        faults.append("every calibration image is nearly black, so the ranges suit no other")
    return faults
