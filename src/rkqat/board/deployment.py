"""A deploy folder's model at work: detecting, checking against the simulator, and timing."""

from __future__ import annotations

import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, List

import cv2
import numpy as np

from .decode import Boxes, Head, Output, suppress
from .letterbox import letterboxed
from .npu import BoardError
from .reconcile import reconcile

MANIFEST = "manifest.json"
FORMAT = 1
WARM_UP_FRAMES = 10
LOWEST_CONFIDENCE = 0.01
LEAST_SNR_DB = 12
"""Two correct implementations of one INT8 model round differently, so none is exact."""
Infer = Callable[[np.ndarray], List[np.ndarray]]


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] != FORMAT:
        raise BoardError(f"{folder / MANIFEST} is not in format {FORMAT}. Copy the whole folder.")
    model = folder / manifest["model"]
    if hashlib.sha256(model.read_bytes()).hexdigest() != manifest["sha256"]:
        raise BoardError(f"{model} is not the file that the manifest describes. Copy it again.")
    return manifest


def head_of(manifest: dict[str, Any]) -> Head:
    outputs = (Output(*(each[key] for key in Output._fields)) for each in manifest["outputs"])
    return Head(tuple(outputs), (manifest["input"]["height"], manifest["input"]["width"]))


def read_rgb(path: Path) -> np.ndarray:
    encoded = np.fromfile(path, np.uint8)
    image = cv2.imdecode(encoded, cv2.IMREAD_COLOR) if encoded.size else None
    if image is None:
        raise BoardError(f"{path} is not a readable image.")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def write_rgb(path: Path, image: np.ndarray) -> None:
    path.write_bytes(cv2.imencode(path.suffix, image[..., ::-1])[1].tobytes())


@dataclass(frozen=True)
class Deployment:
    folder: Path
    manifest: dict[str, Any]
    infer: Infer
    """From one letterboxed uint8 RGB image to its outputs, without their batch axis."""

    def detect(self, image: np.ndarray, confidence: float | None = None) -> Boxes:
        """Boxes in the pixels of `image`, which is RGB."""
        return self._timed_detect(image, confidence or self.manifest["confidence"])[0]

    def check(self) -> list[dict[str, Any]]:
        """For each reference input, how the outputs compare with the simulator's."""
        head, rows = head_of(self.manifest), []
        for reference in self.manifest["references"]:
            with np.load(self.folder / reference["outputs"]) as stored:
                expected = [stored[f"arr_{index}"] for index in range(len(head.outputs))]
            both = expected, self.infer(read_rgb(self.folder / reference["input"]))
            merged, other = (head.merge(each)[0] for each in both)
            weights = merged[4:].max(0)
            snr = min(
                snr_db(merged[4:], other[4:]),
                snr_db(merged[2:4] * weights, other[2:4] * weights),
            )
            boxes, others = (suppress(head.decode(each, LOWEST_CONFIDENCE)) for each in both)
            agreement = reconcile(boxes, others, self.manifest["confidence"])._asdict()
            passed = snr >= LEAST_SNR_DB
            rows.append({"input": reference["input"], "snr_db": snr, **agreement, "passed": passed})
        return rows

    def measure(self, frames: int) -> dict[str, Any]:
        """One frame after another, on the reference inputs."""
        import resource  # Windows, where rkqat can train, has none

        images = [read_rgb(self.folder / each["input"]) for each in self.manifest["references"]]
        seconds = [
            self._timed_detect(images[frame % len(images)], self.manifest["confidence"])[1]
            for frame in range(WARM_UP_FRAMES + frames)
        ]
        steps = 1000 * np.array(seconds[WARM_UP_FRAMES:])
        before, inference, after = np.median(steps, 0).tolist()
        totals = steps.sum(1)
        return {
            "frames": frames,
            "letterbox_ms": before,
            "inference_ms": inference,
            "decode_ms": after,
            "frame_ms": float(np.median(totals)),
            "frame_p95_ms": float(np.percentile(totals, 95)),
            "fps": float(1000 / totals.mean()),
            "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }

    def _timed_detect(self, image: np.ndarray, confidence: float) -> tuple[Boxes, np.ndarray]:
        head, times = head_of(self.manifest), [time.perf_counter()]
        pixels, letterbox = letterboxed(image, head.size)
        times.append(time.perf_counter())
        outputs = self.infer(pixels)
        times.append(time.perf_counter())
        boxes = suppress(head.decode(outputs, confidence), self.manifest["iou"])
        boxes = boxes._replace(corners=letterbox.boxes_out(boxes.corners))
        return boxes, np.diff([*times, time.perf_counter()])


def snr_db(expected: np.ndarray, actual: np.ndarray) -> float:
    """Between -120 and 120. Outputs that are not numbers count as the worst."""
    signal, noise = (np.square(each, dtype=float).sum() for each in (expected, actual - expected))
    ratio = np.nan_to_num((signal + 1e-12) / (noise + 1e-24))
    return float(10 * np.log10(np.clip(ratio, 1e-12, 1e12)))
