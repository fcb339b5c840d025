"""The tables of a report."""

from collections.abc import Sequence

from rkqat.reporting.cells import Cell, Number, Table, difference, points, scaled
from rkqat.reporting.comparison import Comparison, Row, describe, varied_settings
from rkqat.reporting.runs import Run
from rkqat.reporting.stage_table import BASELINE_USES, METRICS, TEACHER_METRIC, caveats, stage_title

RESULT_COLUMNS = [
    "Run", "Measured in", "Seeds", *METRICS.values(), "mAP lost against float",
    "mAP gained over PTQ", "Disagreement against PTQ", "MB", "Mcycles", "FP16 layers", "Notes",
]  # fmt: skip
TEACHER_COLUMNS = ["Teacher disagreement", "Teacher disagreement against float"]


def results_table(title: str, rows: Sequence[Row], failures: list[list[Cell]]) -> Table:
    """The teacher's columns come before the notes, and only if a run has a teacher."""
    header, cells = RESULT_COLUMNS, [*map(_result_cells, rows), *failures]
    if teachers := {row.teacher_digest for row in rows} - {None}:
        added = [_create_teacher_cells(row, len(teachers)) for row in rows]
        added += [[Number(None), Number(None)]] * len(failures)
        header = [*header[:-1], *TEACHER_COLUMNS, header[-1]]
        cells = [[*row[:-1], *more, row[-1]] for row, more in zip(cells, added, strict=True)]
    return Table(title, header, cells)


def _create_teacher_cells(row: Row, teacher_count: int) -> list[Cell]:
    if row.stage in BASELINE_USES and teacher_count > 1:
        return [Number(None), Number(None)]  # a baseline has one value for each teacher
    change = row.above("float", "teacher_disagreement")
    return [points(row.average("teacher_disagreement")), difference(change, higher_is_better=False)]


def _result_cells(row: Row) -> list[Cell]:
    ours, in_float = row.estimate("map"), row.estimate("map", "float")
    lost = in_float - ours if ours and in_float and row.stage != "float" else None
    is_float, float_layers = row.stage == "float", row.compiled("float_layers")
    notes = [note for run in row.runs for note in caveats(run.document, row.stage)]
    return [
        row.name,
        row.first.stages[row.stage]["measured_in"],
        Number(len(row.runs), 0),
        *(points(row.average(metric)) for metric in METRICS),
        difference(lost, higher_is_better=False),
        difference(None if is_float else row.above("rknn_ptq", "map"), higher_is_better=True),
        difference(row.above("rknn_ptq", "disagreement"), higher_is_better=False),
        scaled(row.average("size_bytes"), 1e-6),
        scaled(row.compiled("cycles"), 1e-6),
        Number(None if float_layers is None else len(float_layers), 0),
        "; ".join(dict.fromkeys(notes)),
    ]


def failure_cells(runs: Sequence[Run]) -> list[list[Cell]]:
    settings = varied_settings([run for run in runs if run.document])
    rows: list[list[Cell]] = []
    for run in runs:
        if run.failure:
            name = f"{run.name}: {describe(settings.get(run, {}))}".removesuffix(": ")
            blanks = [Number(None)] * (len(RESULT_COLUMNS) - 3)
            rows.append([name, "failed", *blanks, " ".join(run.failure.split())])
    return rows


def effects_table(comparison: Comparison) -> Table:
    metrics = {metric: METRICS[metric] for metric in ("map", "map_small", "disagreement")}
    if any(row.first.has_teacher for row in comparison.rows):
        metrics |= TEACHER_METRIC
    rows: list[list[Cell]] = [
        [
            f"{effect.key}={effect.value}",
            effect.base,
            Number(len(effect.pairs), 0),
            *(difference(effect.estimate(metric), metric.startswith("map")) for metric in metrics),
        ]
        for effect in comparison.effects
    ]
    return Table("Effect of each axis", ["Setting", "Against", "Pairs", *metrics.values()], rows)


def class_table(run: Run) -> Table:
    """AP of each class at each stage; precision and recall of the last stage."""
    by_stage = {
        stage: {entry["id"]: entry for entry in details["classes"] if entry["objects"]}
        for stage, details in run.details.items()
    }
    rows: list[list[Cell]] = [
        [
            entry["name"],
            Number(entry["objects"], 0),
            *(points(classes[id]["ap"]) for classes in by_stage.values()),
            *_precision_and_recall([entry]),
        ]
        for id, entry in by_stage[run.last_stage].items()
    ]
    titles = [stage_title(stage, run.document) for stage in by_stage]
    header = ["Class", "Objects", *(f"AP, {title}" for title in titles)]
    return Table("By class", [*header, f"Precision, {titles[-1]}", f"Recall, {titles[-1]}"], rows)


def deployment_table(run: Run) -> Table:
    rows: list[list[Cell]] = [
        [stage_title(stage, run.document), *_precision_and_recall(details["classes"])]
        for stage, details in run.details.items()
        if run.stages[stage]["map"] is not None
    ]
    title = f"At confidence {run.config['report']['confidence']} and IoU 0.5"
    return Table(title, ["Stage", "Precision", "Recall"], rows)


def _precision_and_recall(classes: list[dict[str, int]]) -> list[Cell]:
    correct, *totals = (sum(c[key] for c in classes) for key in ("correct", "detected", "objects"))
    return [points(correct / total if total else None) for total in totals]
