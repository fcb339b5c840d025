"""Writes a run's deploy folder: the model, its manifest, reference outputs and the runners."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rkqat import board
from rkqat.board.decode import IOU
from rkqat.board.deployment import FORMAT, MANIFEST, write_rgb
from rkqat.board.letterbox import GREY
from rkqat.evaluation.backends import Backend
from rkqat.evaluation.coco_scores import Record, confident
from rkqat.job import Job
from rkqat.storage import file_digest, replacing, write_json
from rkqat.toolkit.scales import output_scales

BOARD_SOURCE = Path(board.__file__).parent
REFERENCES = 3


def write_deploy_folder(
    folder: Path,
    job: Job,
    model: Path,
    simulator: Backend,
    float_detections: Sequence[Record],
    toolkit_version: str,
) -> None:
    """Other files there, such as a board's measurements, stay."""
    # Until the new manifest is written, a runner refuses the folder.
    (folder / MANIFEST).unlink(missing_ok=True)
    _copy_runners(folder)
    shutil.copyfile(model, folder / model.name)

    # The busiest images give a comparison the most to go on.
    boxes = Counter(each["image_id"] for each in confident(float_detections))
    busiest = sorted(job.splits.scored, key=lambda sample: -boxes[sample.id])[:REFERENCES]
    images, references = list(job.letterboxed(busiest)), []
    for number, values in enumerate(simulator.predict(images)):
        files = {"input": f"references/{number}.png", "outputs": f"references/{number}.npz"}
        with replacing(folder / files["outputs"]) as scratch:
            np.savez_compressed(scratch, *values)
        write_rgb(folder / files["input"], images[number])
        references.append(files)

    outputs = simulator.head.outputs
    scales = output_scales(model, [output.name for output in outputs])
    height, width = job.size
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "model": model.name,
        "sha256": file_digest(model),
        "target": job.config.rknn.target,
        "toolkit_version": toolkit_version,
        "classes": job.source.names,
        "input": {"height": height, "width": width, "layout": "NHWC", "dtype": "uint8"}
        | {"channels": "RGB"},
        "letterbox": {"grey": GREY, "position": "centre", "interpolation": "linear"},
        "outputs": [
            output._asdict() | {"shape": [1, *value.shape]} | scale
            for output, value, scale in zip(outputs, values, scales, strict=True)
        ],
        "confidence": job.config.report.confidence,
        "iou": IOU,
        "references": references,
    }
    write_json(folder / MANIFEST, manifest, indent=2)


def _copy_runners(folder: Path) -> None:
    """By content alone: an installed package may be read-only."""
    files = BOARD_SOURCE / "files"
    targets = {path: Path("runner", path.name) for path in BOARD_SOURCE.glob("*.py")}
    targets |= {
        path: path.relative_to(files) for path in [*files.glob("*.*"), *files.glob("cpp/*")]
    }
    for path, target in targets.items():
        with replacing(folder / target) as scratch:
            shutil.copyfile(path, scratch)
