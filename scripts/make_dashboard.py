"""Saves a W&B workspace that compares rkqat runs. Needs `pip install '.[dashboard]'` and a login.

python scripts/make_dashboard.py ENTITY --project rkqat --group SWEEP
"""

import argparse
import re

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

AXES = [
    "qat.regions", "qat.scale", "qat.freeze_bn_at", "train.close_mosaic", "train.lr",
    "calibration.source", "export.route",
]  # fmt: skip
MEASURES = ["rknn/disagreement", "rknn/map"]
CURVES = ["holdout/disagreement", "holdout/map", "train/loss"]


def _literal(text: str) -> str:
    """All in escapes, since the library trips on quotes and rewrites = and < even inside them."""
    return "'" + "".join(f"\\U{ord(character):08x}" for character in text) + "'"


def dashboard(entity: str, project: str, group: str | None) -> workspaces.Workspace:
    column = panels.ParallelCoordinatesPlotColumn
    sections = {
        "Converted model": [
            panels.BarPlot(
                title="Disagreement with float",
                metrics=["rknn_ptq/disagreement", "rknn/disagreement"],
            ),
            panels.BarPlot(title="mAP", metrics=["float/map", "rknn_ptq/map", "rknn/map"]),
            panels.BarPlot(title="mAP gained over PTQ", metrics=["rknn/map_gained_over_ptq"]),
            panels.ScatterPlot(
                title="Accuracy against estimated cycles",
                x=panels.SummaryMetric("rknn/cycles"),
                y=panels.SummaryMetric("rknn/map"),
            ),
        ],
        "Axes": [
            panels.ParallelCoordinatesPlot(
                columns=[column(panels.Config(key)) for key in AXES]
                + [column(panels.SummaryMetric(key)) for key in MEASURES]
            )
        ],
        "Training": [
            panels.LinePlot(title=key, x="trainer/global_step", y=[key]) for key in CURVES
        ],
        "Each run": [
            panels.WeavePanelSummaryTable(table_name="stages"),
            panels.MediaBrowser(media_keys=["samples"]),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=re.sub(r"[^\w.-]+", " ", f"rkqat {group or 'runs'}"),  # W&B refuses = and its like
        sections=[
            workspaces.Section(name=name, panels=each, is_open=True)
            for name, each in sections.items()
        ],
        runset_settings=workspaces.RunsetSettings(
            filters=f"Metric('Group') == {_literal(group)}" if group else "",
            order=[workspaces.Ordering(workspaces.Summary(MEASURES[0]), ascending=True)],
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity", help="your W&B user or team")
    parser.add_argument("--project", default="rkqat")
    parser.add_argument("--group", help="show one sweep only: its folder's name")
    print(dashboard(**vars(parser.parse_args())).save().url)


if __name__ == "__main__":
    main()
