"""The scored images with their boxes, for users who ask for them to be logged."""

import wandb

from rkqat.data.images import read_image
from rkqat.data.samples import seeded_subset
from rkqat.evaluation.coco_scores import Record
from rkqat.job import Job
from rkqat.reporting.results import Results
from rkqat.storage import read_json


def sample_images(job: Job, results: Results) -> list[wandb.Image]:
    """Each with one layer of boxes for the float model and one for the run's last stage."""
    stages = results.document["stages"]
    detections = {
        name: read_json(results.folder / stages[name]["detections"])
        for name in ("float", list(stages)[-1])
    }
    names, confidence = job.class_names, job.config.report.confidence
    images = []
    for sample in seeded_subset(job.splits.scored, job.config.wandb.images, seed=0):
        layers = {
            stage: {
                "class_labels": names,
                "box_data": [
                    _box(each, names)
                    for each in found
                    if each["image_id"] == sample.id and each["score"] >= confidence
                ],
            }
            for stage, found in detections.items()
        }
        images.append(wandb.Image(read_image(sample), boxes=layers, caption=sample.path.name))
    return images


def _box(detection: Record, names: dict[int, str]) -> dict[str, object]:
    left, top, width, height = detection["bbox"]
    return {
        "position": {"minX": left, "minY": top, "maxX": left + width, "maxY": top + height},
        "domain": "pixel",
        "class_id": detection["category_id"],
        "box_caption": f"{names[detection['category_id']]} {detection['score']:.2f}",
        "scores": {"confidence": detection["score"]},
    }
