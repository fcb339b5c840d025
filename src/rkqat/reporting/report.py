"""`rkqat report`: run folders in; Markdown, CSV, LaTeX, SVG and one HTML page out."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from rkqat.config import shown
from rkqat.errors import RkqatError
from rkqat.reporting import formats, tables
from rkqat.reporting.advice import ptq_advice
from rkqat.reporting.analysis_advice import analysis_advice
from rkqat.reporting.analysis_tables import analysis_tables
from rkqat.reporting.board_tables import board_table
from rkqat.reporting.cells import Table
from rkqat.reporting.claims import claims_table
from rkqat.reporting.comparison import Comparison, compare, describe, varied_settings
from rkqat.reporting.layer_plot import draw_layers
from rkqat.reporting.plots import draw_plots
from rkqat.reporting.reconciliation_tables import reconciliation_sentence, worst_images_table
from rkqat.reporting.runs import Run, find_runs
from rkqat.reporting.stage_table import footnotes, stage_table
from rkqat.reporting.training_effect import (
    create_training_table,
    describe_training_effect,
    get_holdout_record,
)
from rkqat.storage import replacing

INTERVALS = (
    "Brackets hold 95% intervals from a paired bootstrap over the images. A difference is called "
    "better or worse only if its interval excludes zero. Repeated seeds are averaged and "
    "resampled; with one seed, an interval leaves out the luck of training."
)
NOT_COMPARED = "Runs scored on different images or labels are in separate tables, and not compared."


@dataclass(frozen=True)
class Part:
    tables: list[Table]
    """The results come first."""
    plots: dict[str, str]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    title: str
    parts: list[Part]
    boards: list[Table]
    notes: list[str]
    pages: dict[str, Part]
    """Each finished or analysed run's own."""

    @property
    def tables(self) -> list[Table]:
        return [table for part in self.parts for table in part.tables] + self.boards


def write_report(folders: Sequence[Path], output: Path) -> tuple[Report, Path]:
    """Returns the report and the path of its page."""
    report = build_report(find_runs(folders), ", ".join(each.resolve().name for each in folders))
    files = {
        "report.md": formats.markdown(report.tables, report.notes),
        "report.tex": formats.latex(report.tables, report.notes),
        "report.csv": formats.spreadsheet([part.tables[0] for part in report.parts]),
        "report.html": _page(report),
    }
    for number, part in enumerate(report.parts, 1):
        for title, svg in part.plots.items():
            files[f"{title.lower().replace(' ', '-')}-{number}.svg"] = svg
    for name, text in files.items():
        with replacing(output / name) as scratch:
            scratch.write_text(text, encoding="utf-8", newline="")
    return report, output / "report.html"


def build_report(runs: Sequence[Run], title: str) -> Report:
    comparisons, failures = compare(runs), tables.failure_cells(runs)
    alone = len(comparisons) == 1
    parts = []
    for comparison in comparisons:
        rows = comparison.baselines + comparison.rows
        results = tables.results_table(_heading(comparison, alone), rows, failures if alone else [])
        trained = [
            (row.name + f" seed={run.config['seed']}" * (len(row.runs) > 1), run.document)
            for row in comparison.rows
            for run in row.runs
        ]
        further = [
            tables.effects_table(comparison),
            create_training_table(trained),
            claims_table(comparison),
        ]
        parts.append(Part([results, *(t for t in further if t.rows)], draw_plots(comparison)))
    if failures and not alone:
        parts.append(Part([tables.results_table("Failed runs", [], failures)], {}))

    finished = [run for run in runs if not run.failure]
    notes = [advice for run in finished for advice in ptq_advice(run, Path(run.name))]
    notes += [
        f"{run.name}: {describe_training_effect(run.document)}"
        for run in finished
        if (record := get_holdout_record(run.document)) and record["verdict"] == "worse"
    ]
    board, left_out = board_table(finished)
    notes += [
        *footnotes([run.document for run in finished], bool(board.rows)),
        INTERVALS,
        *left_out,
    ]
    notes += [NOT_COMPARED] * (len(comparisons) > 1)
    settings, pages = varied_settings(finished), {}
    for run in runs:
        if (page := _own_part(run)).tables:
            name = run.config["report"]["label"] or describe(settings.get(run, {}))
            pages[f"{run.name}: " + f"{name} seed={run.config['seed']}".strip()] = page
    return Report(title, parts, [board] if board.rows else [], notes, pages)


def _own_part(run: Run) -> Part:
    own, plots, notes = [], {}, []
    if not run.failure:
        own += [stage_table(run.document), tables.deployment_table(run)]
        notes += run.document.get("model", {}).get("notes", [])
        notes += filter(None, [describe_training_effect(run.document)])
        if summary := run.stages[run.last_stage].get("reconciliation"):
            own.append(worst_images_table(summary))
            notes.append(reconciliation_sentence(summary))
        own.append(tables.class_table(run))
    try:
        if analysis := run.analysis():
            own += analysis_tables(analysis)
            plots, notes = draw_layers(analysis), notes + analysis_advice(analysis)
    except RkqatError as error:
        notes.append(str(error))
    return Part([table for table in own if table.rows], plots, notes)


def _heading(comparison: Comparison, alone: bool) -> str:
    runs = [row.first for row in comparison.rows]
    models = ", ".join(dict.fromkeys(run.config["model"]["name"] for run in runs))
    targets = ", ".join(dict.fromkeys(run.config["rknn"]["target"] for run in runs))
    sizes = dict.fromkeys(shown(size) for run in runs if (size := run.config["model"]["imgsz"]))
    if all(run.config["model"]["imgsz"] for run in runs):
        models += f" at {', '.join(sizes)} pixels"
    first = runs[0]
    images = f"{first.stages['float']['images']} {first.config['data']['format']} images"
    which = "" if alone else f" (set {first.document['inputs']['scored images'][:6]})"
    return f"{models} on {images}{which}, for {targets}"


def _page(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(report=report).lstrip()
