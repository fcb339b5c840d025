"""The tables that a run and a sweep end with."""

import re
from collections.abc import Sequence
from typing import Any

from rich import box
from rich import table as rich_table
from rich.console import Console

from rkqat.reporting.advice import ptq_advice
from rkqat.reporting.analysis_advice import analysis_advice
from rkqat.reporting.analysis_tables import analysis_tables
from rkqat.reporting.cells import Table
from rkqat.reporting.reconciliation_tables import reconciliation_sentence, worst_images_table
from rkqat.reporting.results import RESULTS, Results
from rkqat.reporting.runs import find_runs
from rkqat.reporting.stage_table import caveats, footnotes, stage_table
from rkqat.reporting.training_effect import create_training_table, describe_training_effect

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
WORST_IMAGES, SENSITIVE_LAYERS = 3, 8
LEFT_TO_THE_FILES = {"AP50", "mAP lost against float", "Disagreement against PTQ", "MB", "Notes"}


def print_run(results: Results) -> None:
    if not results.stages:
        return
    _print_table(stage_table(results.document))
    if (training_table := create_training_table([("this run", results.document)])).rows:
        _print_table(training_table)
    last = list(results.document["stages"])[-1]
    notes = [f"Note: {caveat}" for caveat in caveats(results.document, last)]
    notes += filter(None, [describe_training_effect(results.document)])
    notes += ptq_advice(find_runs([results.folder])[0], results.folder)
    print(*footnotes([results.document]), *notes, sep="\n")
    if summary := results.stages[last].get("reconciliation"):
        print_reconciliation(summary)
    for name, path in {**results.artifacts, "results": RESULTS}.items():
        print(f"{name + ':':<12}{results.folder / path}")


def print_reconciliation(summary: dict[str, Any]) -> None:
    print(reconciliation_sentence(summary))
    if summary["worst"]:
        _print_table(worst_images_table(summary, WORST_IMAGES))


def print_analysis(analysis: dict[str, Any]) -> None:
    for table in analysis_tables(analysis, SENSITIVE_LAYERS):
        _print_table(table)
    print(*analysis_advice(analysis), "", sep="\n")


def print_report(tables: Sequence[Table], notes: Sequence[str]) -> None:
    """Without the columns that would make it too wide for a terminal."""
    for table in tables:
        kept = [index for index, title in enumerate(table.header) if title not in LEFT_TO_THE_FILES]
        header, rows = [table.header[i] for i in kept], [[r[i] for i in kept] for r in table.rows]
        _print_table(Table(table.title, header, rows))
        for row in table.rows:
            if table.header[-1] == "Notes" and row[-1]:
                print(f"{row[0]}: {row[-1]}")
    print(*notes, sep="\n")


def _print_table(table: Table) -> None:
    drawn = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for index, title in enumerate(table.header):
        drawn.add_column(title, justify="left" if table.is_text(index) else "right")
    for row in table.rows:
        drawn.add_row(*(CONTROL_CHARACTERS.sub(" ", str(cell)) for cell in row))
    print(f"\n{table.title}\n")
    # Wide enough never to cut a figure; and users' text is not markup.
    Console(width=1000, markup=False, emoji=False, highlight=False).print(drawn)
    print()
