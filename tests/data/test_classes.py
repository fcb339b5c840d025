from pathlib import Path

import pytest

from rkqat.data.classes import match_classes
from rkqat.data.samples import Box, Dataset, Sample
from rkqat.errors import RkqatError

MODEL = ["person", "traffic light", "dog"]


def dataset(categories, used):
    boxes = tuple(Box(id, (0, 0, 1, 1), 1) for id in used)
    return Dataset([Sample(1, Path("a.jpg"), boxes)], [], categories)


def test_a_subset_in_another_order_matches_by_name():
    assert match_classes(dataset({3: "Dog", 9: "traffic_light"}, [3, 9]), MODEL) == {3: 2, 9: 1}


def test_an_unused_parent_category_is_ignored():
    assert match_classes(dataset({0: "dog", 1: "dog"}, [1]), MODEL) == {1: 2}


def test_a_class_that_the_model_lacks_is_named(caplog):
    assert match_classes(dataset({0: "dog", 1: "yak"}, [0, 1]), MODEL) == {0: 2}
    assert "'yak'" in caplog.text


def test_no_match_is_an_error():
    with pytest.raises(RkqatError, match="Train the float model on these classes first"):
        match_classes(dataset({0: "yak", 1: "dog"}, [0]), MODEL)
