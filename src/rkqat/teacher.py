"""A teacher other than the float model at its own size, and its cached detections."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from rkqat.config import ModelConfig
from rkqat.data.classes import match_classes
from rkqat.data.samples import Dataset, Id, Sample
from rkqat.detector.source import Source, load_source
from rkqat.errors import RkqatError
from rkqat.evaluation.backends import float_backend
from rkqat.evaluation.coco_scores import Record
from rkqat.evaluation.evaluator import Evaluator
from rkqat.plan import Plan
from rkqat.progress import progress_bar
from rkqat.reporting.results import installed_versions
from rkqat.storage import cached_folder, digest, read_json, write_json

log = logging.getLogger(__name__)
IMAGES_PER_CACHE_ENTRY = 100
PSEUDO_LABEL_CONFIDENCE = 0.1


@dataclass(frozen=True)
class Teacher:
    models: list[tuple[Source, dict[int, int]]]
    """Each model with its class index by category id. The float model is the second one if the
    teacher lacks a class."""
    device_type: str

    @property
    def digest(self) -> str:
        return digest([(model.digest, model.head.size, classes) for model, classes in self.models])

    def detect_objects(
        self, samples: Sequence[Sample], image_digests: Mapping[Path, str]
    ) -> Iterator[Record]:
        """Detections in COCO's results format. They are cached for each group of images."""
        with progress_bar("teacher", len(samples)) as bar:
            for group in batched(samples, IMAGES_PER_CACHE_ENTRY, strict=False):
                yield from self._load_detections(group, image_digests)
                bar.update(len(group))

    def _load_detections(
        self, samples: Sequence[Sample], image_digests: Mapping[Path, str]
    ) -> list[Record]:
        def write_detections(directory: Path) -> None:
            detections = [
                detection
                for model, classes in self.models
                for detection in Evaluator(samples, classes).detect(float_backend(model), None)
            ]
            write_json(directory / "detections.json", detections)

        images = [(sample.id, image_digests[sample.path]) for sample in samples]
        key = digest(self.digest, images, self.device_type, installed_versions())
        return read_json(cached_folder(f"teachers/{key}", write_detections) / "detections.json")


def load_teacher(plan: Plan, classes: Mapping[int, int]) -> Teacher | None:
    """None if the teacher is the float model at model.imgsz. `classes` is the float model's class
    index by category id."""
    config, student = plan.config.teacher, plan.source
    if config.name or config.weights:
        model_config = ModelConfig(name=config.name or "custom", weights=config.weights, imgsz=None)
    elif config.imgsz:
        model_config = plan.config.model
    else:
        return None
    try:
        model = load_source(model_config.model_copy(update={"imgsz": config.imgsz or plan.size}))
    except RkqatError as error:
        reason = str(error).replace("model.weights", "teacher.weights")
        raise RkqatError(f"Teacher: {reason.replace('model.imgsz', 'teacher.imgsz')}") from error
    if (model.digest, model.head.size) == (student.digest, plan.size):
        return None
    if model.detector:
        model.detector.network.to(plan.device)

    class_names = {category: student.names[index] for category, index in classes.items()}
    matched = _match_teacher_classes(model, class_names)
    models = [(model, matched)]
    if unmatched := {key: index for key, index in classes.items() if key not in matched}:
        names = ", ".join(repr(class_names[category]) for category in unmatched)
        log.warning("The teacher has no class %s. The float model teaches those classes.", names)
        models.append((student, unmatched))
    return Teacher(models, plan.device.type)


def _match_teacher_classes(teacher: Source, class_names: dict[int, str]) -> dict[int, int]:
    try:
        return match_classes(Dataset([], [], class_names), teacher.names)
    except RkqatError as error:
        raise RkqatError(
            "The teacher's classes cannot be matched to the model's by name: each needs a unique "
            f"name, and at least one must be shared. The teacher's begin {teacher.names[:5]}; the "
            f"model's begin {list(class_names.values())[:5]}."
        ) from error


def create_pseudo_labels(
    detections: Iterator[Record], classes: Mapping[int, int]
) -> dict[Id, np.ndarray]:
    """By image id, rows of x, y, width, height, the student's class index and the confidence."""
    rows = defaultdict(list)
    for detection in detections:
        if detection["score"] >= PSEUDO_LABEL_CONFIDENCE:
            class_index = classes[detection["category_id"]]
            rows[detection["image_id"]].append(
                [*detection["bbox"], class_index, detection["score"]]
            )
    return {image_id: np.array(image_rows, np.float32) for image_id, image_rows in rows.items()}
