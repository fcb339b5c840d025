"""Image by image, the converted model's detections against the float model's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rkqat.board.decode import Boxes
from rkqat.board.reconcile import reconcile
from rkqat.data.samples import Id, Sample
from rkqat.evaluation.coco_scores import Record

WORST = 10


def boxes_by_image(detections: Sequence[Record]) -> Mapping[Id, Boxes]:
    """With category ids for classes. An image without detections has no boxes."""

    def boxes(records: Sequence[Record] = ()) -> Boxes:
        corners = np.array([each["bbox"] for each in records], float).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        scores = np.array([each["score"] for each in records], float)
        return Boxes(corners, scores, np.array([each["category_id"] for each in records], int))

    grouped = defaultdict(list)
    for detection in detections:
        grouped[detection["image_id"]].append(detection)
    return defaultdict(boxes, {id: boxes(records) for id, records in grouped.items()})


def reconcile_images(
    samples: Sequence[Sample],
    reference: Sequence[Record],
    detections: Sequence[Record],
    confidence: float,
) -> list[dict[str, Any]]:
    expected, actual, rows = boxes_by_image(reference), boxes_by_image(detections), []
    for sample in samples:
        agreement = reconcile(expected[sample.id], actual[sample.id], confidence)
        rows.append(
            {
                "image_id": sample.id,
                "image": str(sample.path),
                "same_verdict": agreement.same_verdict,
                "float_boxes": agreement.expected_boxes,
                "boxes": agreement.boxes,
                "confidence_difference": agreement.confidence_difference,
            }
        )
    return rows


def summarise_images(rows: Sequence[dict[str, Any]], confidence: float) -> dict[str, Any]:
    differences = [r["confidence_difference"] for r in rows if r["float_boxes"] or r["boxes"]]
    differing = [row for row in rows if row["confidence_difference"]]
    # A wrong verdict that is only a box slipping across the threshold matters less than a lost box.
    differing.sort(key=lambda row: -row["confidence_difference"] * (2 - row["same_verdict"]))
    return {
        "confidence": confidence,
        "images": len(rows),
        "same_verdict": sum(row["same_verdict"] for row in rows),
        "same_count": sum(row["float_boxes"] == row["boxes"] for row in rows),
        "float_boxes": sum(row["float_boxes"] for row in rows),
        "boxes": sum(row["boxes"] for row in rows),
        "median_confidence_difference": float(np.median(differences or [0])),
        "largest_confidence_difference": max(differences, default=0.0),
        "worst": differing[:WORST],
    }
