"""Figures that carry their bootstrap resamples, so that differences get paired intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LEVEL = 95


@dataclass(frozen=True)
class Estimate:
    value: float
    resamples: np.ndarray
    """The figure on each resample of the images. Runs on the same images share the resamples."""

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.resamples - other.resamples)

    @property
    def interval(self) -> tuple[float, float]:
        """Centred on the value: repeated images bias a resample's mAP, but not its spread."""
        shares = [50 - LEVEL / 2, 50, 50 + LEVEL / 2]
        low, median, high = np.nanpercentile(self.resamples, shares).tolist()
        return self.value + (low - median), self.value + (high - median)


def mean(estimates: Sequence[Estimate]) -> Estimate:
    resamples = np.mean([each.resamples for each in estimates], axis=0)
    return Estimate(float(np.mean([each.value for each in estimates])), resamples)


def pooled(seeds: Sequence[Estimate], stream: int) -> Estimate:
    """The mean over seeds, whose resamples draw the seeds again as well as the images.

    Different `stream`s draw independently: seed 0 of two recipes is not one experiment.
    """
    resamples = np.stack([each.resamples for each in seeds])
    draws = np.random.default_rng(stream).integers(len(seeds), size=resamples.shape)
    return Estimate(mean(seeds).value, np.take_along_axis(resamples, draws, 0).mean(0))
