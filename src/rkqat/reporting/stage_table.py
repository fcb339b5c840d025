"""One run's stages and caveats, for the terminal, W&B and the run's page."""

from typing import Any

from rkqat.reporting.cells import Cell, Table, points, scaled
from rkqat.reporting.results import Stage

TITLES = {
    "float": "float",
    "teacher": "teacher",
    "rknn_ptq": "toolkit PTQ",
    "fake_quant": "fake-quant",
    "float_trained": "float, trained",
    "rknn": "RKNN",
}
BASELINE_USES = {"float": [], "teacher": [], "rknn_ptq": ["calibration"]}
"""The baseline stages, and what each uses images for besides scoring."""
METRICS = {"map": "mAP", "map50": "AP50", "map_small": "AP-small", "disagreement": "Disagreement"}
TEACHER_METRIC = {"teacher_disagreement": "Teacher disagreement"}


def stage_table(document: dict[str, Any]) -> Table:
    metrics = METRICS | (TEACHER_METRIC if "teacher" in document["stages"] else {})
    rows: list[list[Cell]] = [
        [
            stage_title(name, document),
            stage["measured_in"],
            *(points(stage.get(metric)) for metric in metrics),
            scaled(stage.get("size_bytes"), 1e-6),
            scaled(stage.get("compiled", {}).get("cycles"), 1e-6),
        ]
        for name, stage in document["stages"].items()
    ]
    return Table(
        setting(document), ["Stage", "Measured in", *metrics.values(), "MB", "Mcycles"], rows
    )


def stage_title(name: str, document: dict[str, Any]) -> str:
    if name != "rknn":
        return TITLES[name]
    if document["config"]["control"] == "fp16":
        return "RKNN FP16"
    stage: Stage = document["stages"][name]
    return "RKNN INT8+FP16" if stage["compiled"]["float_layers"] else "RKNN INT8"


def setting(document: dict[str, Any]) -> str:
    config, images = document["config"], document["stages"]["float"]["images"]
    model, data, target = (
        config["model"]["name"],
        config["data"]["format"],
        config["rknn"]["target"],
    )
    return f"{model} model, {data} data, {images} images, target {target}"


def caveats(document: dict[str, Any], stage: str = "rknn") -> list[str]:
    """What a reader should know before trusting the stage's figures."""
    found = document["caveats"]
    notes = []
    if stage == "rknn" and found["converted_differently"]:
        notes.append(
            f"converted unlike it was trained: {'; '.join(found['converted_differently'])}"
        )
    # Runs that differ only after the kept step export the same weights, which looks like no effect.
    training = None if stage in BASELINE_USES else document.get("training")
    if training and training["kept_step"] < training["steps"]:
        notes.append(f"weights from step {training['kept_step']} of {training['steps']}")
    if training and training.get("early_stop_step"):
        notes.append(f"stopped early at step {training['early_stop_step']}")
    uses = BASELINE_USES.get(stage, ["calibration", "training"])
    if stage == "rknn" and document["config"]["control"] == "fp16":
        uses = []
    notes += found.get("calibration", []) if "calibration" in uses else []
    notes += [
        f"{count} scored images were also used in {use}"
        for use in uses
        if (count := found[f"scored_images_in_{use}"])
    ]
    return notes + document["stages"].get(stage, {}).get("findings", [])


def footnotes(documents: list[dict[str, Any]], on_a_board: bool = False) -> list[str]:
    board = "no accuracy was measured on a board" if on_a_board else "nothing ran on a board"
    notes = [f"Accuracy is in points. Cycles are the compiler's estimate; {board}."]
    configs = [document["config"] for document in documents]
    if any("demo" in (config["model"]["name"], config["data"]["format"]) for config in configs):
        notes.append("This is a demo: its figures say nothing about real models or images.")
    return notes
