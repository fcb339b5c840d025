"""A plan with its data loaded and checked."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np

from rkqat import limits
from rkqat.board.letterbox import letterboxed
from rkqat.config import Config
from rkqat.data.checking import checked_digests
from rkqat.data.classes import match_classes
from rkqat.data.images import read_image
from rkqat.data.samples import Id, Sample
from rkqat.data.splits import Splits, read_dataset, split_dataset
from rkqat.errors import RkqatError
from rkqat.evaluation.coco_scores import Record
from rkqat.evaluation.evaluator import Evaluator
from rkqat.hardware import has_bfloat16_cores
from rkqat.migrations import compute_settings_digest
from rkqat.plan import Plan, load_plan
from rkqat.progress import progress
from rkqat.quant.compiling import can_compile
from rkqat.storage import digest
from rkqat.teacher import Teacher, create_pseudo_labels, load_teacher
from rkqat.training.schedule import Schedule

MMSE_IMAGES = 20  # it takes the toolkit many seconds for each
PIXELS_THAT_REPAY_COMPILING = {"cpu": 200 * 640**2, "cuda": 5000 * 640**2}


@dataclass(frozen=True)
class Job(Plan):
    splits: Splits
    classes: dict[int, int]
    """The model's class index by category id."""
    teacher: Teacher | None
    """None if the teacher is the float model at model.imgsz."""

    @property
    def class_names(self) -> dict[int, str]:
        return {id: self.source.names[index] for id, index in self.classes.items()}

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.splits.scored, self.classes)

    @property
    def holdout(self) -> Evaluator:
        return Evaluator(self.splits.holdout, self.classes)

    @property
    def workers(self) -> int:
        if self.config.run.workers is not None:
            return self.config.run.workers
        return (
            0
            if self.device.type == "cpu"
            else min(8, max((os.process_cpu_count() or 1) // self.config.run.devices, 1))
        )

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config.train, self.config.qat, len(self.splits.train))

    def detect_with_teacher(self, samples: Sequence[Sample]) -> Iterator[Record]:
        assert self.teacher is not None
        return self.teacher.detect_objects(samples, self._image_digests)

    @cached_property
    def pseudo_labels(self) -> dict[Id, np.ndarray]:
        """The teacher's detections on the training images. Empty without a teacher."""
        if self.teacher is None:
            return {}
        return create_pseudo_labels(self.detect_with_teacher(self.splits.train), self.classes)

    @cached_property
    def fuses(self) -> bool:
        """Whether training compiles its activations and quantizers."""
        wanted = self.config.run.compile
        if wanted == "auto":
            images = self.schedule.image_count
            wanted = images * math.prod(self.size) >= PIXELS_THAT_REPAY_COMPILING[self.device.type]
        return wanted and can_compile(self.device)

    @property
    def precision(self) -> str:
        """Of the convolutions in training."""
        if (precision := self.config.train.precision) != "auto":
            return precision
        # A GPU is as fast in float16, which has three more bits to tell levels apart.
        if self.device.type == "cuda":
            return "float16"
        # Unfused, the conversions cost what the convolutions save.
        return "bfloat16" if has_bfloat16_cores(self.device) and self.fuses else "float32"

    def calibration_images(self) -> Iterator[np.ndarray]:
        yield from self.letterboxed(progress(self.splits.calibration, "calibrate"))

    def toolkit_images(self) -> Iterator[np.ndarray]:
        """For the run's own .rknn, where the toolkit calibrates it."""
        if self.config.control == "single_output":
            return map(read_image, self.splits.calibration)  # the toolkit stretches them
        most = MMSE_IMAGES if self.config.control == "mmse" else None
        return islice(self.calibration_images(), most)

    def letterboxed(self, samples: Iterable[Sample]) -> Iterator[np.ndarray]:
        return (letterboxed(read_image(sample), self.size)[0] for sample in samples)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """A digest of the content of each thing that the results depend on."""

        def content(samples: Sequence[Sample]) -> str:
            listing = [(each.id, self._image_digests[each.path], each.boxes) for each in samples]
            return digest(listing, sorted(self.classes))

        return {
            "weights": digest(self.source.digest, self.size, self.classes),
            "training images": content(self.splits.train + self.splits.holdout),
            "calibration images": content(self.splits.calibration),
            "scored images": content(self.splits.scored),
        } | ({"teacher": self.teacher.digest} if self.teacher else {})

    @property
    def training_inputs(self) -> dict[str, str]:
        """What a checkpoint may go on with."""
        inputs = {name: value for name, value in self.inputs.items() if name != "scored images"}
        return inputs | {"settings": compute_settings_digest(self.config)}

    def scored_among(self, samples: Sequence[Sample]) -> int:
        """How many scored images are also among `samples`, whatever their names."""
        seen = {self._image_digests[sample.path] for sample in samples}
        return sum(self._image_digests[sample.path] in seen for sample in self.splits.scored)

    @cached_property
    def _image_digests(self) -> dict[Path, str]:
        """Also checks every image, so that a bad one fails the run before it trains."""
        splits = self.splits
        read = splits.scored + splits.calibration
        read += splits.train + splits.holdout if self.config.trains else []
        return checked_digests(chain(*vars(splits).values()), {sample.path for sample in read})


def load_job(config: Config) -> Job:
    plan = load_plan(config)
    dataset = read_dataset(config.data, config.calibration)
    limits.check_limit("The data", len(dataset.categories or ()), limits.CLASSES, "classes")
    if dataset.categories and not plan.source.has_names:
        raise RkqatError(
            f"{config.model.weights} does not name its classes, so they cannot be matched to the "
            "labels. List them in a file, one to a line, and give that as model.names."
        )
    classes = match_classes(dataset, plan.source.names)
    splits = split_dataset(dataset, config.data, config.calibration)
    selects_on_holdout = config.train.keep == "best" or config.train.early_stop_checks
    if selects_on_holdout and (not splits.holdout or not dataset.val):
        key = "train.keep=best" if config.train.keep == "best" else "train.early_stop_checks"
        raise RkqatError(f"{key} needs a holdout to choose on and a validation split to score on.")
    return Job(config, plan.source, plan.device, splits, classes, load_teacher(plan, classes))
