import numpy as np
import pytest

from rkqat.board.decode import Boxes
from rkqat.board.reconcile import reconcile


def boxes(*rows):
    """Each row is a box's left edge, its score and its class."""
    lefts, scores, classes = np.array(rows, float).reshape(-1, 3).T
    return Boxes(lefts[:, None] * [1, 0, 1, 0] + [0, 0, 10, 10], scores, classes)


@pytest.mark.parametrize(
    ("expected", "actual", "agreement", "same_verdict"),
    [
        ([], [], (0, 0, 0), True),
        ([(0, 0.9, 1), (50, 0.5, 1)], [(51, 0.6, 1), (1, 0.85, 1)], (2, 2, 0.1), True),
        ([(0, 0.26, 1)], [(0, 0.24, 1)], (1, 0, 0.02), False),
        ([(0, 0.9, 1)], [], (1, 0, 0.9), False),
        ([(0, 0.1, 1)], [(0, 0.7, 1)], (0, 1, 0.6), False),
        ([(0, 0.9, 1)], [(0, 0.9, 2)], (1, 1, 0.9), True),
        ([(0, 0.9, 1)], [(8, 0.9, 1)], (1, 1, 0.9), True),
        ([(0, 0.9, 1)], [(0, 0.9, 1), (2, 0.4, 1)], (1, 2, 0.4), True),
    ],
    ids=["empty", "near", "slips", "lost", "new", "other class", "moved", "doubled"],
)
def test_reconciling_one_image(expected, actual, agreement, same_verdict):
    found = reconcile(boxes(*expected), boxes(*actual), 0.25)
    assert (found, found.same_verdict) == (agreement, same_verdict)
