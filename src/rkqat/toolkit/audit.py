"""Finds the conversions that go wrong without an error from the toolkit."""

import re
from collections.abc import Collection, Sequence

from rkqat.evaluation.coco_scores import CONFIDENT, Record
from rkqat.export.layouts import DECODED, TAIL
from rkqat.quant.placement import KEEP_THE_GRID
from rkqat.toolkit.layers import Layer

BLIND_DISAGREEMENT = 0.95
BLIND_CONFIDENCE = CONFIDENT / 2


def audit_layers(layers: Sequence[Layer], fp16_ops: Collection[str]) -> list[str]:
    """A sentence for each way in which the compiled layers differ from what was asked for."""

    def asked_for_fp16(layer: Layer) -> bool:
        # The exporter and the compiler add `:role`, `_suffix` and `#1` to an operation's name.
        return any(re.match(rf"{re.escape(op)}($|[:_#])", layer.name) for op in fp16_ops)

    layers = [layer for layer in layers if layer.on_cpu or not _in_tail(layer)]
    # Picking among INT8 values gives the same result in either type, and the compiler may choose.
    rounding = [each for each in layers if each.computes and each.type.lower() not in KEEP_THE_GRID]
    faults = {
        "compiled as FP16, not INT8": [
            layer for layer in layers if layer.is_float and not asked_for_fp16(layer)
        ],
        "compiled as INT8, not FP16": [
            layer for layer in rounding if not layer.is_float and asked_for_fp16(layer)
        ],
        "placed on the CPU": [layer for layer in layers if layer.on_cpu],
    }
    return [
        f"Layers {fault} ({len(found)}): {', '.join(layer.name for layer in found)}."
        for fault, found in faults.items()
        if found
    ]


def _in_tail(layer: Layer) -> bool:
    """The compiler picks the types there, and names its last layer after the output."""
    return layer.name.startswith((TAIL, DECODED))


def audit_detections(detections: Sequence[Record], disagreement: float | None) -> list[str]:
    """`disagreement` is None where the float model has no confident detection to lose."""
    best = max((detection["score"] for detection in detections), default=0.0)
    if disagreement is None or (disagreement < BLIND_DISAGREEMENT and best >= BLIND_CONFIDENCE):
        return []
    return [
        f"The converted model is blind: its best confidence is {best:.3f} and its disagreement "
        f"with the float model, which does detect objects, is {100 * disagreement:.1f} points."
    ]
