import numpy as np
import pytest
import torch
from PIL import Image

from rkqat.cli import config_from
from rkqat.data.samples import Box, Sample
from rkqat.training.batches import Epoch

NO_FLIP = "augment.fliplr=0"


@pytest.fixture
def load_batch(tmp_path):
    image = np.zeros((150, 200, 3), np.uint8)
    image[20:90, 20:90, 0] = image[100:140, 120:190, 2] = 255
    Image.fromarray(image).save(tmp_path / "squares.png")
    boxes = Box(7, (20, 20, 70, 70), 4900), Box(7, (100, 0, 50, 50), 2500, crowd=True)
    samples = [Sample(id, tmp_path / "squares.png", boxes) for id in range(8)]
    pseudo_labels = dict.fromkeys(range(8), np.array([[120, 100, 70, 40, 1, 0.5]]))

    def load(*overrides, mosaic=0, size=(128, 128)):
        augment = config_from(*overrides).augment
        (batch,) = Epoch(samples, {7: 2}, size, 0, 0, mosaic, augment, pseudo_labels).loader(8)
        return batch

    return load


@pytest.mark.parametrize("mosaic", [False, True])
@pytest.mark.parametrize("size", [(128, 128), (96, 160)])
def test_boxes_follow_their_objects(load_batch, mosaic, size):
    geometry = "augment.scale=0.5", "augment.translate=0.1", "augment.flipud=0.5"
    batch = load_batch(*geometry, mosaic=mosaic, size=size)
    pseudo_labels = batch["pseudo_labels"]
    assert batch["img"].shape == (8, *size, 3)
    assert set(batch["cls"].tolist()) == {2}
    assert pseudo_labels[:, 1:3].unique(dim=0).tolist() == [[1, 0.5]]
    assert len(set(batch["bboxes"][:, 0].tolist())) > 1
    for channel, indices, boxes in [
        (0, batch["batch_idx"], batch["bboxes"]),
        (2, pseudo_labels[:, 0].long(), pseudo_labels[:, 3:]),
    ]:
        for index, box in zip(indices, boxes.numpy(), strict=True):
            corners = np.r_[box[:2] - box[2:] / 2, box[:2] + box[2:] / 2] * np.tile(size[::-1], 2)
            left, top, right, bottom = corners.round().astype(int)
            assert batch["img"][index, top:bottom, left:right, channel].float().mean() > 200


@pytest.mark.parametrize(
    ("key", "changed_columns"),
    [
        ("hsv_h", []),
        ("hsv_s", []),
        ("hsv_v", []),
        ("fliplr", [0]),
        ("flipud", [1]),
        ("translate", [0, 1]),
        ("scale", [0, 1, 2, 3]),
    ],
)
def test_each_augmentation_applies_without_mosaic(load_batch, key, changed_columns):
    value = 0.05 if key == "translate" else 0.5
    plain, augmented = load_batch(NO_FLIP), load_batch(NO_FLIP, f"augment.{key}={value}")
    assert not torch.equal(plain["img"], augmented["img"])
    largest_changes = (plain["bboxes"] - augmented["bboxes"]).abs().amax(0)
    assert (largest_changes > 1e-4).nonzero().flatten().tolist() == changed_columns


def test_affine_mosaic_only_leaves_single_images_unchanged(load_batch):
    overrides = "augment.scale=0.5", "augment.affine_mosaic_only=true", "train.close_mosaic=0"
    assert torch.equal(load_batch(*overrides)["img"], load_batch()["img"])
    assert not torch.equal(load_batch(*overrides, mosaic=1)["img"], load_batch(mosaic=1)["img"])
