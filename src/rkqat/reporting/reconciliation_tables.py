"""The reconciliation of a converted model with the float one, in words and as a table."""

from pathlib import Path
from typing import Any

from rkqat.reporting.cells import Cell, Number, Table


def reconciliation_sentence(summary: dict[str, Any]) -> str:
    return (
        f"Against float at confidence {summary['confidence']:g}: the same verdict (any detection "
        f"or none) on {summary['same_verdict']} of {summary['images']} images and the same count "
        f"on {summary['same_count']}; {summary['boxes']} boxes against {summary['float_boxes']}. "
        f"An image's largest confidence difference has a median of "
        f"{summary['median_confidence_difference']:.3f} and reaches "
        f"{summary['largest_confidence_difference']:.3f}."
    )


def worst_images_table(summary: dict[str, Any], most: int | None = None) -> Table:
    rows: list[list[Cell]] = [
        [
            Path(row["image"]).name,
            "same" if row["same_verdict"] else "differs",
            Number(row["float_boxes"], 0),
            Number(row["boxes"], 0),
            Number(row["confidence_difference"], 3),
        ]
        for row in summary["worst"][:most]
    ]
    header = ["Image", "Verdict", "Float boxes", "Converted boxes", "Largest confidence difference"]
    return Table("The images furthest from float", header, rows)
