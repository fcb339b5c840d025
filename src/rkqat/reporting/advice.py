"""Tells the user when the toolkit's own quantization beat the run's."""

from pathlib import Path

from rkqat.reporting.cells import Difference, difference
from rkqat.reporting.runs import Run
from rkqat.reporting.training_effect import choose_metrics

TITLES = {
    "map": "mAP",
    "disagreement": "disagreement with float",
    "teacher_disagreement": "disagreement with the teacher",
}


def ptq_advice(run: Run, folder: Path) -> list[str]:
    """mAP decides. Where it is absent or inside its interval, disagreement does."""
    if run.failure:
        return []
    for metric in choose_metrics(run.has_teacher):
        ours, theirs = (run.estimate(stage, metric) for stage in ("rknn", "rknn_ptq"))
        gap = difference(ours - theirs if ours and theirs else None, metric == "map")
        if not isinstance(gap, Difference) or gap.verdict == "noise":
            continue
        if gap.verdict == "better":
            break
        own, better = (folder / run.stages[stage]["file"] for stage in ("rknn", "rknn_ptq"))
        return [
            f"{own} is worse than the toolkit's own quantization: its {TITLES[metric]} differs by "
            f"{gap.value:+.2f} [{gap.low:+.2f}, {gap.high:+.2f}]. The better file is {better}."
        ]
    return []
