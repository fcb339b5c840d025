"""The fewest FP16 layers that should meet a budget, and what they cost."""

import logging
import math
from typing import Any

from rkqat.analysis.fp16 import Convs, Hybrids
from rkqat.analysis.sensitivity import Shifts
from rkqat.evaluation.backends import in_pytorch
from rkqat.export.onnx_file import write_onnx
from rkqat.memory import without_collecting
from rkqat.quant.network import Network
from rkqat.storage import read_json
from rkqat.stored import StoredRun
from rkqat.toolkit.audit import audit_layers
from rkqat.toolkit.client import toolkit_session
from rkqat.toolkit.layers import summarise

log = logging.getLogger(__name__)
COSTS = ("cycles", "memory_traffic_kb")


def propose(run: StoredRun, hybrids: Hybrids, shifts: Shifts, budget: float) -> dict[str, Any]:
    """Disagreement is taken to go with the root of the summed squares of the shifts. Measuring
    each set instead would choose by luck: on a few hundred images it varies by half."""
    stages, whole = run.document["stages"], hybrids.shift_left(Convs(), shifts)
    last = stages["rknn" if run.converted else "fake_quant"]
    sets = [Convs(), *hybrids.path(shifts)]

    def predicted(convs: Convs) -> float:
        share = hybrids.shift_left(convs, shifts) / whole if whole else 1
        return last["disagreement"] * math.sqrt(share)

    if chosen := next((convs for convs in sets if predicted(convs) <= budget), None):
        chosen = hybrids.trimmed(chosen, shifts, whole * (budget / last["disagreement"]) ** 2)
        sets = sorted(dict.fromkeys([*sets, chosen]), key=len)
    rows: list[dict[str, Any]] = [
        {
            "convolutions": len(convs),
            "fp16_layers": [*run.config.qat.fp16_layers, *hybrids.patterns(convs)],
            "predicted": predicted(convs),
        }
        for convs in sets
    ]
    rows[0]["measured"] = stages["fake_quant"]["disagreement"]
    if run.converted:
        rows[0] |= {key: last["compiled"][key] for key in COSTS}
    if chosen is None:
        reason = (
            f"No set of FP16 layers should reach {100 * budget:g} points; the largest gives about "
            f"{100 * rows[-1]['predicted']:.2f}. control=fp16 makes the whole model FP16."
        )
        return {"hybrids": rows, "no_proposal": reason}
    (row := rows[sets.index(chosen)])["proposed"] = True
    if chosen:
        log.info("Trying %d more convolutions in FP16.", len(chosen))
        network = hybrids.network(chosen)
        row["measured"] = _disagreement(run, network)
        row |= _built(run, network) if run.converted else {}
    return {"hybrids": rows}


@without_collecting()
def _disagreement(run: StoredRun, network: Network) -> float:
    evaluator = run.job.evaluator
    reference = read_json(run.folder / run.document["stages"]["float"]["detections"])
    detections = evaluator.detect(in_pytorch(network, run.job.network_head), "proposal")
    return evaluator.score(detections, reference).summary()["disagreement"]


def _built(run: StoredRun, network: Network) -> dict[str, Any]:
    job = run.job
    with toolkit_session(run.config.rknn, run.folder / "logs/proposal.log") as session:
        write_onnx(network, job.exported_head, onnx := session.scratch / "proposal.onnx")
        layers = session.build(onnx, session.scratch / "proposal.rknn", job.build_settings)
    findings = audit_layers(layers, job.detector.regions.keys() - network.placement.int8_ops)
    return {key: summarise(layers)[key] for key in COSTS} | {"findings": findings}
