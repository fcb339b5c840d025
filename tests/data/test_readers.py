import json

import numpy as np
import pytest
from PIL import Image

from rkqat.data.coco import read_coco
from rkqat.data.images import find_images, image_ids, image_size, read_image
from rkqat.data.samples import Box, Sample
from rkqat.data.yolo import read_yolo
from rkqat.errors import RkqatError


def picture(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (200, 100), (250, 0, 0)).save(path, **options)
    return path


def yolo_set(root, labels, description="train: train/images\nnames: [cat, no]\n"):
    picture(root / "train/images/a.JPG", format="JPEG")
    picture(root / "train/images/background.png")
    (root / "train/labels").mkdir()
    (root / "train/labels/a.txt").write_bytes(labels.encode())
    (root / "data.yaml").write_text(description)
    return read_yolo(root / "data.yaml")


def coco_set(root, **changes):
    picture(root / "train/a.jpg")
    document = {
        "images": [{"id": 0, "file_name": "a.jpg", "height": 100, "width": 200}],
        "annotations": [{"image_id": 0, "category_id": 7, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 7, "name": "cat"}],
    }
    for section, values in changes.items():
        document[section][0].update(values)
    (root / "train/_annotations.coco.json").write_text(json.dumps(document))
    return read_coco(root, "train", None)


def test_both_label_formats_of_the_slice_give_the_same_boxes(assets):
    coco = read_coco(assets / "data/coco-slice", "train2017", "val2017")
    yolo = read_yolo(assets / "data/coco-slice/data.yaml")
    assert (len(coco.train), len(coco.val)) == (800, 1000)
    assert sum(len(sample.boxes) for sample in coco.val) == 8992
    for ours, theirs in zip(coco.val, yolo.val, strict=True):
        assert (ours.id, ours.path, ours.size) == (theirs.id, theirs.path, theirs.size)
        boxes = list(dict.fromkeys(box for box in ours.boxes if not box.crowd))
        names = [coco.categories[box.category] for box in boxes]
        assert names == [yolo.categories[box.category] for box in theirs.boxes]
        np.testing.assert_allclose(
            [b.xywh for b in boxes], [b.xywh for b in theirs.boxes], atol=0.1
        )


@pytest.mark.parametrize(
    "labels",
    [
        "1 0.75 0.5 0.5 0.5",
        "\ufeff1.0\t0.75 0.5 0.5 0.5\r\n\r\n",
        "1 0.5 0.25 1 0.25 0.8 0.75\n",
        "1 0.765625 0.5 0.53125 0.5\n",
    ],
    ids=["plain", "windows", "polygon", "overhanging"],
)
def test_yolo_labels(tmp_path, labels):
    dataset = yolo_set(tmp_path, labels)
    assert dataset.categories == {0: "cat", 1: "no"}
    assert [sample.boxes for sample in dataset.train] == [(Box(1, (100, 25, 100, 50), 5000),), ()]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2"),
        ("0 100 50 20 20", "pixels"),
        ("0 0.5 0.5 0.1", "expected"),
        ("cat 0.5 0.5 0.1 0.1", "cat"),
    ],
)
def test_a_bad_yolo_label_is_named_by_file_and_line(tmp_path, line, cause):
    with pytest.raises(RkqatError, match=rf"a\.txt, line 2: .*{cause}"):
        yolo_set(tmp_path, f"0 0.5 0.5 0.1 0.1\n{line}\n")


def test_roboflow_paths_resolve_and_a_download_script_is_not_run(tmp_path):
    description = "train: ../train/images\nvalid: [train/images]\nnames: {0: cat}\n"
    dataset = yolo_set(tmp_path, "", f"{description}download: touch {tmp_path}/ran\n")
    assert len(dataset.train) == len(dataset.val) == 2
    assert not (tmp_path / "ran").exists()


def test_coco_json_needs_no_info_area_or_iscrowd(tmp_path):
    assert coco_set(tmp_path).train[0].boxes == (Box(7, (1, 2, 3, 4), 12, False),)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"images": {"file_name": "b.jpg"}}, r"b\.jpg does not exist"),
        ({"annotations": {"image_id": 5}}, "image 5, which is not listed"),
        ({"annotations": {"category_id": 1}}, "category 1"),
        ({"annotations": {"bbox": [1, 2, -3, 4]}}, "impossible"),
        ({"annotations": {"bbox": [1, None, 3, 4]}}, r"of image .* has the bbox \[1, None"),
    ],
)
def test_bad_coco_json_is_named(tmp_path, changes, cause):
    with pytest.raises(RkqatError, match=rf"coco\.json: .*{cause}"):
        coco_set(tmp_path, **changes)


def test_images_are_read_upright_and_as_rgb(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = picture(tmp_path / "走廊 1.jpg", exif=exif)
    image = read_image(Sample(1, path))
    assert image.shape[:2] == image_size(path) == (200, 100)
    assert image[0, 0].argmax() == 0
    with pytest.raises(RkqatError, match="resized or rotated"):
        read_image(Sample(1, path, size=(100, 200)))


@pytest.mark.parametrize("content", [b"", b"not an image"])
def test_an_unreadable_image_is_named(tmp_path, content):
    (path := tmp_path / "bad.jpg").write_bytes(content)
    for read in (lambda: image_size(path), lambda: read_image(Sample(1, path))):
        with pytest.raises(RkqatError, match=r"bad\.jpg is not a readable image"):
            read()


def test_a_list_file_may_hold_comments_and_relative_paths(tmp_path):
    paths = [picture(tmp_path / "x/1.jpg"), picture(tmp_path / "y z/1.jpg")]
    (tmp_path / "list.txt").write_text(f"# site\n\n./x/1.jpg\n{paths[1]}\n")
    assert find_images(tmp_path / "list.txt") == paths
    assert image_ids(paths) == ["x/1.jpg", "y z/1.jpg"]


@pytest.mark.parametrize(
    ("link", "target", "cause"),
    [
        ("night/b.txt", "not-fetched", r"night/b\.txt.*No such file"),
        ("night", "night", r"night/b\.txt.*Too many levels"),  # which stops even root
    ],
)
def test_labels_out_of_reach_do_not_make_a_background_image(tmp_path, link, target, cause):
    yolo_set(tmp_path, "1 0.75 0.5 0.5 0.5")
    picture(tmp_path / "train/images/night/b.png")
    (path := tmp_path / "train/labels" / link).parent.mkdir(exist_ok=True)
    path.symlink_to(target)
    with pytest.raises(RkqatError, match=cause):
        read_yolo(tmp_path / "data.yaml")
