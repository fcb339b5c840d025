import numpy as np
import pytest

from rkqat.board.letterbox import letterboxed


@pytest.mark.parametrize("seed", range(20))
def test_the_letterbox_equals_ultralytics_and_boxes_come_back(seed):
    import rkqat.detector.library  # noqa: F401, I001  (sets ultralytics' switches)
    from ultralytics.data.augment import LetterBox

    rng = np.random.default_rng(seed)
    height, width = rng.integers(8, 900, 2).tolist()
    target = tuple((32 * rng.integers(2, 12, 2)).tolist())
    image = rng.integers(0, 256, (height, width, 3), np.uint8)
    ours, letterbox = letterboxed(image, target)
    np.testing.assert_array_equal(ours, LetterBox(target)(image=image))
    boxes = rng.random((5, 4)) * (width, height, width, height)
    np.testing.assert_allclose(letterbox.boxes_out(letterbox.boxes_in(boxes)), boxes, atol=1e-6)
