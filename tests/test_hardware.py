import time

import pytest
import torch

from rkqat.hardware import side_by_side


@pytest.fixture
def four_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    assert torch.get_num_threads() == 4
    torch.set_num_threads(before)


def test_results_keep_their_order_and_few_items_are_read_ahead(four_cores):
    read = []

    def work(item):
        time.sleep(0.01 * (item % 3))
        return item, torch.get_num_threads()

    results = side_by_side(work, (read.append(item) or item for item in range(20)))
    assert next(results) == (0, 1)
    assert len(read) == 5
    assert list(results) == [(item, 1) for item in range(1, 20)]


def test_an_error_reaches_the_caller(four_cores):
    with pytest.raises(ZeroDivisionError):
        list(side_by_side(lambda item: 1 / item, [2, 1, 0, 3]))
