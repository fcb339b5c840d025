"""What training added: the holdout scores of a run beside those of its own calibration."""

from collections.abc import Iterable
from typing import Any

from rkqat.reporting.cells import Cell, Difference, Number, Table, create_difference, points

METRIC_TITLES = {
    "map": "mAP",
    "disagreement": "Disagreement",
    "teacher_disagreement": "Teacher disagreement",
}
VERDICT_PHRASES = {
    "worse": "Training made the model worse than {baseline}",
    "better": "Training made the model better than {baseline}",
    "noise": "Training did not measurably improve on {baseline}",
}


def choose_metrics(has_teacher: bool) -> list[str]:
    """The metrics that judge a model, in order of preference. A model that learns from another
    teacher is meant to disagree with the float model."""
    return ["map", "teacher_disagreement" if has_teacher else "disagreement"]


def judge_changes(changes: dict[str, list[float]], metrics: list[str]) -> dict[str, str | None]:
    """The first of `metrics` whose interval excludes zero decides. `changes` holds each metric's
    value and interval."""
    measured = [metric for metric in metrics if metric in changes]
    for metric in measured:
        if (verdict := create_difference(changes[metric], metric == "map").verdict) != "noise":
            return {"verdict": verdict, "metric": metric}
    return {"verdict": "noise", "metric": measured[-1] if measured else None}


def get_holdout_record(document: dict[str, Any]) -> dict[str, Any] | None:
    return document.get("training", {}).get("holdout")


def describe_training_effect(document: dict[str, Any]) -> str | None:
    """None for a run that did not train."""
    if "holdout" not in document.get("training", {}):
        return None
    if (record := get_holdout_record(document)) is None:
        return "What training added is not measured, as no image is held out (data.holdout)."
    if (metric := record["metric"]) is None:
        return "What training added is not measured, as the holdout has no ground truth."
    is_float = document["config"]["control"] == "float_training"
    baseline = "the float model" if is_float else "its own calibration"
    change = create_difference(record["change"][metric], metric == "map")
    sentence = (
        f"{VERDICT_PHRASES[record['verdict']].format(baseline=baseline)}: on {record['images']} "
        f"holdout images, {'mAP' if metric == 'map' else METRIC_TITLES[metric].lower()} went from "
        f"{points(record['before'][metric])} to {points(record['after'][metric])} "
        f"({change.value:+.2f} [{change.low:+.2f}, {change.high:+.2f}])."
    )
    if record["verdict"] == "worse" and not is_float:
        sentence += " control=calibration builds the model without training."
    return sentence


def create_training_table(documents: Iterable[tuple[str, dict[str, Any]]]) -> Table:
    """One row for each trained run. `documents` holds pairs of a name and a results.json."""
    records = [(name, record) for name, each in documents if (record := get_holdout_record(each))]
    metrics = [name for name in METRIC_TITLES if any(name in r["change"] for _, r in records)]
    rows: list[list[Cell]] = [
        [name, Number(record["images"], 0), *(c for m in metrics for c in _create_cells(record, m))]
        for name, record in records
    ]
    header = [
        f"{METRIC_TITLES[m]}, {part}" for m in metrics for part in ("before", "after", "change")
    ]
    return Table("What training added, on the holdout in PyTorch", ["Run", "Images", *header], rows)


def _create_cells(record: dict[str, Any], metric: str) -> list[Cell]:
    change: Number | Difference = Number(None)
    if metric in record["change"] and metric in record["judged_by"]:
        change = create_difference(record["change"][metric], metric == "map")
    return [points(record["before"].get(metric)), points(record["after"].get(metric)), change]
