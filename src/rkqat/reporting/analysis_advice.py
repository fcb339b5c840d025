"""What an analysis found, and what to do about it."""

import shlex

from rkqat.config import shown
from rkqat.reporting.analysis_tables import Analysis, channel_steps

NEGLIGIBLE = 0.001
CAUSES = {
    "onnx": "The export computes something else than the checkpoint. That is a fault in rkqat.",
    "rknn_fp16": "The conversion loses this without any INT8, so QAT cannot help. Look for values "
    "beyond FP16's 65504, and try another rknn.version or rknn.optimization_level.",
    "fake_quant": "That is INT8 rounding. More calibration.images from the site, training, or "
    "FP16 layers reduce it.",
    "float_trained": "Training moved the model away from the checkpoint, before any rounding.",
    "rknn": "The converted model does not follow its twin. See the run's notes and findings.",
}
TOOLKITS_SCALES = "That is the toolkit's own calibration; rkqat's, the default, usually loses less."


def analysis_advice(analysis: Analysis) -> list[str]:
    return [_worst_step(analysis), *_blind_outputs(analysis), *_proposal(analysis)]


def _worst_step(analysis: Analysis) -> str:
    rungs = [rung for rung in analysis["ladder"] if rung["disagreement_added"]]
    if not rungs:
        return "There is nothing to compare: no later step, or no confident detection in float."
    worst = max(rungs, key=lambda rung: rung["disagreement_added"][0])
    if (added := worst["disagreement_added"][0]) < NEGLIGIBLE:
        return "No step adds even 0.1 points of disagreement."
    by_toolkit = worst["step"] == "rknn" and analysis["toolkit_calibrates"]
    return (
        f"Most is lost at {worst['title']} ({worst['measured_in']}), which adds {100 * added:.2f} "
        f"points of disagreement. {TOOLKITS_SCALES if by_toolkit else CAUSES[worst['step']]}"
    )


def _blind_outputs(analysis: Analysis) -> list[str]:
    return [
        f"{output['name']} is too coarse: confidences of up to {max(output['high']):.2f} span "
        f"{max(steps):.1f} steps of its scale, {output['scale']:.3g}."
        for output in analysis["outputs"]
        if output["role"] == "scores"
        and (steps := channel_steps(output))
        and max(output["high"]) > 0.25
        and max(steps) < 16
    ]


def _proposal(analysis: Analysis) -> list[str]:
    if reason := analysis["no_proposal"]:
        return [reason]
    now, budget = analysis["hybrids"][0], f"{100 * analysis['budget']:g}"
    proposal = next(each for each in analysis["hybrids"] if each.get("proposed"))
    if proposal is now:
        return [f"The run is within the budget of {budget} points, and needs no more FP16 layers."]
    cost = ""
    if "cycles" in proposal:
        more = 100 * (proposal["cycles"] / now["cycles"] - 1)
        cost = f", for {proposal['cycles'] / 1e6:.2f} million cycles ({more:+.1f}%)"
    return [
        f"For a budget of {budget} points, keep {proposal['convolutions']} more convolutions in "
        f"FP16. That should take disagreement from {100 * now['predicted']:.2f} to about "
        f"{100 * proposal['predicted']:.2f}{cost}. Tried in PyTorch, it went from "
        f"{100 * now['measured']:.2f} to {100 * proposal['measured']:.2f}. Add this to the run's "
        "command:",
        shlex.quote(f"qat.fp16_layers={shown([*map(_quoted, proposal['fp16_layers'])])}"),
        *proposal.get("findings", []),
    ]


def _quoted(pattern: str) -> str:
    """Hydra takes a shell pattern's brackets as text only inside quotes."""
    return f'"{pattern}"' if "[" in pattern else pattern
