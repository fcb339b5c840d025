"""analysis.json as tables."""

from typing import Any

from rkqat.reporting.cells import Cell, Difference, Number, Table, create_difference, points, scaled

Analysis = dict[str, Any]
TWINS = {"ptq": "PTQ", "qat": "QAT"}
FIRST_SETS = 6
LOWEST_LEVEL, STEPS = -128, 255


def analysis_tables(analysis: Analysis, most_layers: int | None = None) -> list[Table]:
    """With `most_layers`, only the most sensitive ones, and no channels."""
    tables = [
        ladder_table(analysis),
        outputs_table(analysis),
        layers_table(analysis, most_layers),
        hybrids_table(analysis, bool(most_layers)),
        *([] if most_layers else [channels_table(analysis)]),
    ]
    return [table for table in tables if table.rows]


def ladder_table(analysis: Analysis) -> Table:
    rows: list[list[Cell]] = [
        [
            rung["title"],
            rung["measured_in"],
            points(rung["map"]),
            points(rung["disagreement"]),
            _loss(rung["map_lost"]),
            _loss(rung["disagreement_added"]),
        ]
        for rung in analysis["ladder"]
    ]
    header = ["Step", "Measured in", "mAP", "Disagreement", "mAP lost", "Disagreement added"]
    return Table("Where accuracy went", header, rows)


def _loss(gap: list[float] | None) -> Number | Difference:
    if gap is None:
        return Number(None)
    return create_difference([round(each, 4) + 0.0 for each in gap], higher_is_better=False)


def outputs_table(analysis: Analysis) -> Table:
    rows: list[list[Cell]] = []
    for output in analysis["outputs"]:
        steps, ends = channel_steps(output), _ends(output)
        rows.append(
            [
                output["name"],
                Number(len(output["low"]), 0),
                Number(min(output["low"])),
                Number(max(output["high"])),
                Number(output["scale"], 5),
                *map(Number, ends or (None, None)),
                Number(sum(each < 1 for each in steps) if steps else None, 0),
            ]
        )
    header = ["Output", "Channels", "Lowest", "Highest", "Scale", "Grid from", "Grid to"]
    return Table("Outputs before rounding", [*header, "Channels within one step"], rows)


def channels_table(analysis: Analysis) -> Table:
    rows: list[list[Cell]] = []
    for output in analysis["outputs"]:
        steps, names = channel_steps(output), analysis["classes"]
        for index, (low, high) in enumerate(zip(output["low"], output["high"], strict=True)):
            rows.append(
                [
                    output["name"],
                    f"{index} {names[index]}" if output["role"] == "scores" else str(index),
                    Number(low, 3),
                    Number(high, 3),
                    Number(output["scale"], 5),
                    Number(steps[index] if steps else None, 1),
                ]
            )
    header = ["Output", "Channel", "Lowest", "Highest", "Scale", "Steps spanned"]
    return Table("Outputs by channel", header, rows)


def channel_steps(output: dict[str, Any]) -> list[float]:
    """How many of the grid's steps each channel spans. Empty for an output that is not rounded."""
    if not (ends := _ends(output)):
        return []
    spans = zip(output["low"], output["high"], strict=True)
    return [max(min(high, ends[1]) - max(low, ends[0]), 0) / output["scale"] for low, high in spans]


def _ends(output: dict[str, Any]) -> tuple[float, float] | None:
    if output["scale"] is None:
        return None
    low = (LOWEST_LEVEL - output["zero_point"]) * output["scale"]
    return low, low + STEPS * output["scale"]


def layers_table(analysis: Analysis, most: int | None = None) -> Table:
    layers, title = analysis["layers"], "Layers, in PyTorch"
    if most:
        layers = [layer for layer in layers if "weights_share" in layer]
        layers.sort(key=lambda layer: -layer["weights_share"] - layer["output_share"])
        title = "The most sensitive layers, in PyTorch"
    rows: list[list[Cell]] = [
        [
            layer["layer"],
            *(Number(layer.get(twin, {}).get("cosine"), 5) for twin in TWINS),
            *(Number(layer.get(twin, {}).get("snr_db"), 1) for twin in TWINS),
            *(points(layer.get(key)) for key in ("weights_share", "output_share")),
        ]
        for layer in layers[:most]
    ]
    header = [f"{figure}, {twin}" for figure in ("Cosine", "SNR in dB") for twin in TWINS.values()]
    return Table(title, ["Layer", *header, "% of error, weights", "% of error, output"], rows)


def hybrids_table(analysis: Analysis, brief: bool = False) -> Table:
    """If `brief`, only the first sets and the proposed one."""
    hybrids = [
        hybrid
        for place, hybrid in enumerate(analysis["hybrids"])
        if not brief or place < FIRST_SETS or "proposed" in hybrid
    ]
    rows: list[list[Cell]] = [
        [
            Number(hybrid["convolutions"], 0),
            points(hybrid["predicted"]),
            points(hybrid.get("measured")),
            scaled(hybrid.get("cycles"), 1e-6),
            scaled(hybrid.get("memory_traffic_kb"), 1 / 1024),
            "proposed" if "proposed" in hybrid else "",
        ]
        for hybrid in hybrids
    ]
    header = ["More convolutions in FP16", "Disagreement, predicted", "In PyTorch, measured"]
    header += ["Mcycles", "Traffic, MB", "Set"]
    return Table("What FP16 layers would win", header, rows)
