"""Sets figures claimed elsewhere beside the measured ones."""

from rkqat.config import Claim
from rkqat.errors import RkqatError
from rkqat.reporting.cells import Cell, Number, Table, difference, points, scaled
from rkqat.reporting.comparison import Comparison, Row
from rkqat.reporting.runs import Run

NOT_RUN = "not run"


def claims_table(comparison: Comparison) -> Table:
    listed = (claim for row in comparison.rows for claim in row.first.config["report"]["claims"])
    rows: list[list[Cell]] = [
        [claim.setting, claim.unit, Number(claim.claimed), _measured(claim, comparison.rows)]
        for claim in dict.fromkeys(Claim(**values) for values in listed)
    ]
    return Table("Claimed and measured", ["Setting", "Unit", "Claimed", "Measured here"], rows)


def _measured(claim: Claim, rows: list[Row]) -> Cell:
    found = [
        [
            r
            for r in rows
            if r.first.config["report"]["label"] == label and claim.stage in r.first.stages
        ]
        for label in (claim.label, claim.minus)
        if label
    ]
    if not found or not all(found) or claim.unit == "ms":
        return NOT_RUN
    if any(len(candidates) > 1 for candidates in found):
        return "several runs have this label"
    if claim.unit == "cosine":
        return _get_cosine_similarity(claim, found[0][0].first)
    if claim.unit == "MB":
        return scaled(found[0][0].first.stages[claim.stage]["size_bytes"], 1e-6)
    estimates = [estimate for (row,) in found if (estimate := row.estimate("map", claim.stage))]
    if len(estimates) < len(found):
        return NOT_RUN
    if claim.minus:
        return difference(estimates[0] - estimates[1], higher_is_better=True)
    return points(estimates[0].value)


def _get_cosine_similarity(claim: Claim, run: Run) -> Cell:
    if claim.layer is None:
        return NOT_RUN
    try:
        analysis = run.analysis()
    except RkqatError:
        analysis = None  # the run's own page gives the error
    if analysis is None:
        return f"not run: needs rkqat analyze on {run.name}"
    model = "ptq" if claim.stage == "rknn_ptq" else "qat"
    for entry in analysis["layers"]:
        if entry["layer"] == claim.layer and model in entry:
            return Number(entry[model]["cosine"], 3)
    return f"the analysis has no such figure for {claim.layer}"
