"""What one set of detections scores: against the labels, and against the float model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rkqat.evaluation.coco_scores import SMALL, CocoScores
from rkqat.evaluation.matches import resample_weights
from rkqat.reporting.estimates import Estimate


@dataclass(frozen=True)
class Scores:
    labels: CocoScores
    float_model: CocoScores | None

    def summary(self) -> dict[str, Any]:
        summary = self.labels.summary() | {"images": len(self.labels.images)}
        if self.float_model:
            agreement = self.float_model.summary()["map"]
            summary["disagreement"] = None if agreement is None else 1 - agreement
        return summary

    def details(self, names: Mapping[int, str], confidence: float) -> dict[str, Any]:
        """Figures by class, and the bootstrap resamples from which reports make intervals."""
        weights = resample_weights(len(self.labels.images))
        resamples = {
            "map": self.labels.resampled(weights),
            "map_small": self.labels.resampled(weights, SMALL),
        }
        if self.float_model:
            resamples["disagreement"] = 1 - self.float_model.resampled(weights)
        return {
            "confidence": confidence,
            "classes": [
                {"id": id, "name": names[id], **figures}
                for id, figures in self.labels.by_category(confidence).items()
            ],
            "resamples": {metric: round_resamples(values) for metric, values in resamples.items()},
        }


def round_resamples(resamples: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else round(value, 7) for value in resamples.tolist()]


def estimate_map(scores: CocoScores) -> Estimate | None:
    """None if the ground truth is empty."""
    if (value := scores.summary()["map"]) is None:
        return None
    return Estimate(value, scores.resampled(resample_weights(len(scores.images))))


def estimate_disagreement(agreement: CocoScores) -> Estimate | None:
    estimate = estimate_map(agreement)
    return Estimate(1 - estimate.value, 1 - estimate.resamples) if estimate else None
