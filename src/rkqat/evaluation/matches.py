"""Which detections pycocotools matched, kept by image so that images can be resampled."""

from dataclasses import dataclass

import numpy as np

from rkqat.hardware import side_by_side

RECALLS = np.linspace(0, 1, 101)
RESAMPLES = 1000


def resample_weights(images: int) -> np.ndarray:
    """How often each bootstrap resample draws each image: (image, resample).

    Every run draws the same resamples of the same images, which is what pairs them.
    """
    # The legacy generator is the one whose stream numpy promises never to change.
    draws = np.random.RandomState(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.ascontiguousarray(draws.T, np.float32)


@dataclass(frozen=True)
class Matches:
    """One category's detections, best first."""

    scores: np.ndarray
    images: np.ndarray
    """Each detection's image, as an index."""
    hits: np.ndarray
    """By IoU threshold and detection."""
    ignored: np.ndarray
    """By IoU threshold and detection: those on a crowd, or outside the size range."""
    objects: np.ndarray
    """How many there are to find in each image."""

    def average_precision(self, weights: np.ndarray) -> np.ndarray:
        """COCO's AP by IoU threshold and resample, with each image counted `weights` times.

        NaN for a resample without an object.
        """
        objects = (self.objects @ weights).astype(float)
        # Detections after the last hit, and those that are always ignored, change nothing.
        relevant = np.flatnonzero(~self.ignored.all(0))
        relevant = relevant[relevant <= np.flatnonzero(self.hits.any(0)).max(initial=-1)]
        counts = weights[self.images[relevant]]
        seen = counts.cumsum(0)
        result = np.zeros((len(self.hits), len(objects)))
        for row, hits, ignored in zip(
            result, self.hits[:, relevant], self.ignored[:, relevant], strict=True
        ):
            skipped = np.vstack([np.zeros_like(weights[:1]), counts[ignored].cumsum(0)])
            found = counts[hits].cumsum(0)
            precision = found / np.maximum(seen[hits] - skipped[ignored.cumsum()[hits]], 1)
            precision = np.maximum.accumulate(precision[::-1])[::-1]
            # Each hit supplies the precision for the recall levels that it is the first to reach.
            reached = _levels_reached(found / np.maximum(objects, 1))
            row[:] = (precision * np.diff(reached, axis=0, prepend=0)).sum(0) / len(RECALLS)
        return np.where(objects > 0, result, np.nan)

    def counts_at(self, confidence: float) -> dict[str, int]:
        """At an IoU of 0.5."""
        kept = (self.scores >= confidence) & ~self.ignored[0]
        return {
            "objects": int(self.objects.sum()),
            "detected": int(kept.sum()),
            "correct": int(self.hits[0, kept].sum()),
        }


def _levels_reached(recall: np.ndarray) -> np.ndarray:
    """Only the nearest level is in doubt, so no search is needed."""
    nearest = (recall * (len(RECALLS) - 1) + 0.5).astype(np.intp)
    return nearest + (RECALLS[nearest] <= recall)


def resampled_map(categories: list[Matches], weights: np.ndarray) -> np.ndarray:
    """The mean over the categories that a resample has, by IoU threshold and resample."""
    chunks = np.array_split(weights, max(weights.shape[1] // 250, 1), axis=1)  # bounds memory

    def resampled(category: Matches) -> np.ndarray:
        return np.hstack([category.average_precision(chunk) for chunk in chunks])

    by_category = np.array(list(side_by_side(resampled, categories)))
    return np.ma.masked_invalid(by_category).mean(0).filled(np.nan)
