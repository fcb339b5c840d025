from pathlib import Path

import numpy as np
import pytest

from rkqat.reporting.advice import ptq_advice
from rkqat.reporting.runs import Run


def run_with(**gaps):
    """Each of the RKNN model's figures lies its gap above PTQ's, give or take 0.01."""
    spread = np.linspace(-0.01, 0.01, 101)
    ours = {metric: None if gap is None else 0.3 + gap for metric, gap in gaps.items()}
    stages = {
        "rknn_ptq": {"file": "ptq.rknn", **dict.fromkeys(gaps, 0.3)},
        "rknn": {"file": "model.rknn", **ours},
    }
    details = {
        "rknn_ptq": {"resamples": dict.fromkeys(gaps, 0.3 + 0 * spread)},
        "rknn": {"resamples": {metric: (value or 0) + spread for metric, value in ours.items()}},
    }
    return Run("0", Path("run"), {"stages": stages}, details, [], None)


@pytest.mark.parametrize(
    ("map_gap", "disagreement_gap", "reason"),
    [
        (-0.02, -0.02, "mAP differs by -2.00"),
        (0.005, 0.02, "disagreement with float differs by +2.00"),
        (None, 0.02, "disagreement with float differs by +2.00"),
    ],
)
def test_a_model_worse_than_ptq_points_to_the_better_file(map_gap, disagreement_gap, reason):
    (advice,) = ptq_advice(run_with(map=map_gap, disagreement=disagreement_gap), Path("run"))
    assert advice.startswith("run/model.rknn is worse")
    assert reason in advice
    assert advice.endswith("The better file is run/ptq.rknn.")


@pytest.mark.parametrize(
    ("map_gap", "disagreement_gap"), [(0.02, 0.02), (-0.005, 0.005), (None, -0.02), (None, None)]
)
def test_a_model_that_is_better_or_inside_the_noise_gets_no_advice(map_gap, disagreement_gap):
    assert ptq_advice(run_with(map=map_gap, disagreement=disagreement_gap), Path("run")) == []
