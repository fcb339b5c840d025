"""A report's plots, as SVG."""

import io
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rkqat.reporting.cells import Difference, difference
from rkqat.reporting.comparison import Comparison, Row

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels hold users' text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "rkqat",
}
CURVES = {
    "holdout/disagreement": "Holdout disagreement",
    "holdout/teacher_disagreement": "Holdout teacher disagreement",
    "holdout/map": "Holdout mAP",
}
EVENTS: dict[str, tuple[str, Any]] = {
    "freeze_bn_step": ("BN freezes", "--"),
    "freeze_scale_step": ("scales freeze", ":"),
    "close_mosaic_step": ("mosaic closes", "-."),
}
VERDICT_COLOURS = {"better": "#1a7f37", "worse": "#c62828", "noise": "#8a8a8a"}
AXES = {"map": "mAP", "disagreement": "Disagreement"}


def draw_plots(comparison: Comparison) -> dict[str, str]:
    """SVG text by title, for the plots that have something to show."""
    painters: dict[str, Callable[[Comparison], Figure | None]] = {
        "Effect of each axis": effects_figure,
        "Accuracy against cycles": cycles_figure,
        "Training curves": curves_figure,
    }
    return as_svg({title: partial(painter, comparison) for title, painter in painters.items()})


def as_svg(painters: Mapping[str, Callable[[], Figure | None]]) -> dict[str, str]:
    plots = {}
    with matplotlib.rc_context(STYLE):
        for title, painter in painters.items():
            if figure := painter():
                svg = io.StringIO()
                figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None})
                plots[title] = svg.getvalue()
    return plots


def effects_figure(comparison: Comparison) -> Figure | None:
    if not (effects := comparison.effects):
        return None
    figure = Figure((8, 0.7 + 0.3 * len(effects)))
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (metric, title) in zip(panels, AXES.items(), strict=True):
        axes.axvline(0, color="black", linewidth=0.7)
        axes.set_xlabel(f"Change in {title}, points; grey is noise")
        for place, effect in enumerate(effects):
            cell = difference(effect.estimate(metric), higher_is_better=metric == "map")
            if isinstance(cell, Difference):
                axes.hlines(place, cell.low, cell.high, VERDICT_COLOURS[cell.verdict])
                axes.plot(cell.value, place, "o", color=VERDICT_COLOURS[cell.verdict])
    panels[0].set_yticks(range(len(effects)), [f"{each.key}={each.value}" for each in effects])
    panels[0].set_ylim(len(effects) - 0.5, -0.5)
    return figure


def cycles_figure(comparison: Comparison) -> Figure | None:
    rows = comparison.rows + comparison.baselines
    if not any(row.compiled("cycles") for row in rows):
        return None
    figure, legend = Figure((8, 3)), []
    panels = figure.subplots(1, 2, gridspec_kw={"wspace": 0.3})
    for (row, colour), marker in zip(_coloured(rows), cycle("os^Dv<>"), strict=False):
        if cycles := row.compiled("cycles"):
            look: dict[str, Any] = {
                "color": colour,
                "marker": marker,
                "linestyle": "",
                "fillstyle": "none",
            }
            legend.append(Line2D([], [], label=row.name, **look))
            for axes, metric in zip(panels, AXES, strict=True):
                if (value := row.average(metric)) is not None:
                    axes.plot(cycles / 1e6, 100 * value, **look)
        elif row.stage == "float" and (value := row.average("map")) is not None:
            legend.append(panels[0].axhline(100 * value, color="black", lw=0.7, label=row.name))
    for axes, title in zip(panels, AXES.values(), strict=True):
        axes.set(xlabel="Estimated cycles, millions", ylabel=f"{title}, points")
        axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    _legend_beside(panels[1], legend)
    return figure


def curves_figure(comparison: Comparison) -> Figure | None:
    logged = {key for row in comparison.rows for run in row.runs for p in run.curves for key in p}
    if not logged:
        return None
    curves = {key: title for key, title in CURVES.items() if key in logged}
    curves["train/loss"] = "Training loss"
    figure, legend, marked = Figure((8, 2.3 * len(curves))), [], set()
    panels = figure.subplots(len(curves), 1, sharex=True, squeeze=False)[:, 0]
    for row, colour in _coloured(comparison.rows):
        if not (training := row.first.document.get("training")):
            continue
        legend.append(Line2D([], [], color=colour, label=row.name))
        for axes, key in zip(panels, curves, strict=True):
            factor, style = (1, "-") if key == "train/loss" else (100, ".-")
            for run in row.runs:
                points = [point for point in run.curves if key in point]
                steps, values = [p["step"] for p in points], [factor * p[key] for p in points]
                axes.plot(steps, values, style, color=colour, linewidth=0.9)
            for event, (_, dashes) in EVENTS.items():
                if 0 < (training[event] or 0) < training["steps"]:
                    axes.axvline(training[event], color=colour, linestyle=dashes, linewidth=1)
                    marked.add(event)
    for axes, title in zip(panels, curves.values(), strict=True):
        axes.set_ylabel(title)
    panels[-1].set_xlabel("Step (all measured in PyTorch)")
    legend += [
        Line2D([], [], color="grey", linestyle=dashes, label=title)
        for event, (title, dashes) in EVENTS.items()
        if event in marked
    ]
    _legend_beside(panels[0], legend)
    return figure


def _coloured(rows: list[Row]) -> Iterator[tuple[Row, str]]:
    return ((row, f"C{index}") for index, row in enumerate(rows))


def _legend_beside(axes: Axes, handles: list[Line2D]) -> None:
    labels = [str(handle.get_label()) for handle in handles]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
