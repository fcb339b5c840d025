"""Which images a run trains, calibrates and scores on."""

import logging
from dataclasses import dataclass

from rkqat.config import CalibrationConfig, CalibrationData, CocoData, DataConfig, PathData
from rkqat.data.coco import read_coco
from rkqat.data.demo import demo_root
from rkqat.data.images import unlabelled_samples
from rkqat.data.samples import Dataset, Sample, seeded_subset
from rkqat.data.yolo import read_yolo
from rkqat.errors import RkqatError

log = logging.getLogger(__name__)

# Not the run's seed: runs that differ in seed must still be scored on the same images.
HOLDOUT_SEED, LIMIT_SEED, CALIBRATION_SEED = 0, 1, 2
MOST_HELD_FOR_CURVES = 64
MOST_HELD_FOR_SCORING = 500


@dataclass(frozen=True)
class Splits:
    train: list[Sample]
    holdout: list[Sample]
    scored: list[Sample]
    calibration: list[Sample]


def read_dataset(config: DataConfig, calibration: CalibrationConfig) -> Dataset:
    if isinstance(config, CalibrationData):
        assert calibration.path is not None
        return Dataset(unlabelled_samples(calibration.path), [], None)
    if isinstance(config, CocoData):
        return read_coco(config.root, config.train_split, config.val_split)
    if not isinstance(config, PathData):
        return read_coco(demo_root(), "train", "val")
    if config.format == "yolo":
        return read_yolo(config.path)
    return Dataset(unlabelled_samples(config.path), [], None)


def split_dataset(dataset: Dataset, data: DataConfig, calibration: CalibrationConfig) -> Splits:
    count = data.holdout
    if count is None and dataset.val:
        count = min(len(dataset.train) // 10, MOST_HELD_FOR_CURVES)
    elif count is None and isinstance(data, CalibrationData):
        spare = len(dataset.train) - calibration.images
        count = min(max(spare, len(dataset.train) // 5, 1), MOST_HELD_FOR_SCORING)
    elif count is None:
        count = min(max(len(dataset.train) // 10, 1), MOST_HELD_FOR_SCORING)
    if count >= len(dataset.train):
        raise RkqatError(
            f"Holding out {count} of {len(dataset.train)} training images leaves none to train "
            "or calibrate on. Lower data.holdout, or add images."
        )
    holdout = seeded_subset(dataset.train, count, HOLDOUT_SEED)
    held = {sample.id for sample in holdout}
    rest = [sample for sample in dataset.train if sample.id not in held]
    train = seeded_subset(rest, data.train_limit, LIMIT_SEED)
    scored = seeded_subset(dataset.val or holdout, data.val_limit, LIMIT_SEED)
    if not scored:
        raise RkqatError("The data has no validation split, so data.holdout must be at least 1.")

    if isinstance(data, CalibrationData):
        pool = rest
    elif calibration.source == "folder":
        assert calibration.path is not None
        pool = unlabelled_samples(calibration.path)
    else:
        pool = train if calibration.source == "train" else dataset.val or holdout
    if len(pool) < calibration.images:
        log.warning(
            "calibration.images is %d, but only %d are there to calibrate on.",
            calibration.images,
            len(pool),
        )
    return Splits(train, holdout, scored, seeded_subset(pool, calibration.images, CALIBRATION_SEED))
