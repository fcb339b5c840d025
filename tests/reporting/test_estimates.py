import numpy as np
import pytest

from rkqat.reporting.cells import create_difference, difference
from rkqat.reporting.estimates import Estimate, pooled

RNG = np.random.default_rng(0)
IMAGE_LUCK, OWN_LUCK = RNG.normal(0, 0.01, 1000), RNG.normal(0, 0.001, 1000)


def measured(value, own_luck=0):
    return Estimate(value, value + IMAGE_LUCK + own_luck)


def test_pairing_cancels_the_luck_of_the_images():
    low, high = (measured(0.335, OWN_LUCK) - measured(0.33)).interval
    assert (low, high) == pytest.approx((0.005 - 0.00196, 0.005 + 0.00196), abs=2e-4)


@pytest.mark.parametrize(
    ("gap", "higher_is_better", "verdict"),
    [
        (0.003, True, "better"),
        (0.003, False, "worse"),
        (-0.003, False, "better"),
        (0.0015, True, "noise"),
    ],
)
def test_only_a_difference_beyond_its_interval_wins(gap, higher_is_better, verdict):
    estimate = measured(0.33 + gap, OWN_LUCK) - measured(0.33)
    assert difference(estimate, higher_is_better).verdict == verdict


def test_equal_runs_are_no_win():
    assert difference(measured(0.33) - measured(0.33), True).verdict == "noise"


def test_seeds_that_disagree_widen_the_interval():
    steady = pooled([measured(0.335)] * 3, 0) - measured(0.33)
    scattered = pooled([measured(value) for value in (0.32, 0.335, 0.35)], 0) - measured(0.33)
    assert steady.value == pytest.approx(scattered.value)
    assert [difference(each, True).verdict for each in (steady, scattered)] == ["better", "noise"]


def test_interval_that_ends_at_zero_after_rounding_is_noise():
    assert str(create_difference([-0.01, -0.03, -2e-16], True)) == "-1.00 [-3.00, +0.00] noise"
