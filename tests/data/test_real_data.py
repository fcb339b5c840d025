"""Data as people have it gives what clean data gives, or a message that names the cause."""

import json
import random
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rkqat import limits
from rkqat.cli import config_from
from rkqat.data.checking import calibration_faults
from rkqat.data.coco import read_coco
from rkqat.data.demo import demo_root
from rkqat.data.images import find_images, image_size, read_image
from rkqat.data.samples import Sample
from rkqat.data.yolo import read_yolo
from rkqat.errors import RkqatError
from rkqat.evaluation.backends import float_backend
from tests.data.test_readers import picture, yolo_set
from tests.support import TINY, experiment, small_job

AS_COCO = ["data=coco", "data.train_split=train", "data.val_split=val"]


@pytest.mark.parametrize(
    "description",
    [
        "path: .\ntrain: train/images",
        "path: train\ntrain: images",
        "path: /on/another/machine\ntrain: train/images",
        "train: train\\images",
        "train: [train/images, ./train/images]",
        "train: list.txt",
        "\ufefftrain: 'train/images' # photos\r\nval:\r\nnc: 2",
    ],
)
def test_every_way_to_name_a_split(tmp_path, description):
    clean = yolo_set(tmp_path, "1 0.75 0.5 0.5 0.5")
    (tmp_path / "list.txt").write_text("./train/images/a.JPG\r\ntrain\\images\\background.png\r\n")
    (tmp_path / "data.yaml").write_text(f"{description}\nnames:\n  0: cat\n  1: no\n")
    assert read_yolo(tmp_path / "data.yaml") == clean


def test_several_folders_make_one_split(tmp_path):
    picture(tmp_path / "night/images/a.JPG", format="JPEG")
    description = "train: [train/images, night/images]\nnames: [cat]"
    assert len(yolo_set(tmp_path, "0 0.5 0.5 0.1 0.1", description).train) == 3


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("train: train/images", "needs `names`"),
        ("train: {a: b}\nnames: [cat]", "a path or a list of paths"),
        ("train: train/images\nnames: [cat]\nkpt_shape: [17, 2]", "pose"),
        ("train: train/images\nnames: [cat\n", "line 2"),
        ("train: gone\nnames: [cat]", "gone does not exist"),
    ],
)
def test_a_bad_data_yaml_is_named(tmp_path, description, cause):
    with pytest.raises(RkqatError, match=rf"(?s)data\.yaml.*{cause}"):
        yolo_set(tmp_path, "", description)


@pytest.mark.parametrize("seed", range(20))
def test_any_boxes_in_any_spelling_read_back_from_both_formats(tmp_path, seed):
    rng, boxes, rows = random.Random(seed), [], []
    for _ in range(rng.randrange(1, 8)):
        (left, right), (top, bottom) = (sorted(rng.sample(range(n + 1), 2)) for n in (200, 100))
        boxes.append((rng.randrange(2), left, top, right - left, bottom - top))
        x1, x2, y1, y2 = left / 200, right / 200, top / 100, bottom / 100
        centred, polygon = (
            [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
            [x1, y1, x2, y1, x2, y2],
        )
        numbers = [
            rng.choice(["{}", "{:.9e}", "{:.9f}"]).format(v) for v in rng.choice([centred, polygon])
        ]
        row = rng.choice([" ", "\t", "  "]).join(
            [rng.choice(["{}", "{}.0"]).format(boxes[-1][0]), *numbers]
        )
        rows.append(row + rng.choice(["\n", "\r\n", " \n\n"]))
    in_yolo = yolo_set(tmp_path, rng.choice(["", "\ufeff"]) + "".join(rows)).train[0].boxes

    image, ids = rng.choice([0, 17, "frame a"]), rng.choice([(0, 1), (3, 90)])
    optional = rng.choice([{}, {"iscrowd": 0, "area": None, "segmentation": [[0, 0, 1, 1]]}])
    document = {
        "images": [{"id": image, "file_name": rng.choice(["images/a.JPG", "images\\a.JPG"])}],
        "annotations": [
            {"image_id": image, "category_id": ids[index], "bbox": bbox, **optional}
            for index, *bbox in boxes
        ],
        "categories": [{"id": id, "name": str(id)} for id in ids],
    }
    labels = tmp_path / rng.choice(
        ["annotations/instances_train.json", "train/_annotations.coco.json"]
    )
    labels.parent.mkdir(exist_ok=True)
    labels.write_text(json.dumps(document), rng.choice(["utf-8", "utf-8-sig"]))
    in_coco = read_coco(tmp_path, "train", None).train[0].boxes

    np.testing.assert_allclose([(b.category, *b.xywh) for b in in_yolo], boxes, atol=1e-5)
    assert [(ids.index(b.category), *b.xywh) for b in in_coco] == boxes


def test_other_ids_a_subset_and_another_order_score_the_same(tmp_path):
    def by_class(*overrides):
        job = small_job(*overrides)
        scores = job.evaluator.score(job.evaluator.detect(float_backend(job.source), "test"), None)
        return {
            each["name"]: each["ap"] for each in scores.details(job.class_names, 0.25)["classes"]
        }

    root = shutil.copytree(demo_root(), tmp_path / "data")
    for path in root.glob("annotations/*.json"):
        document = json.loads(path.read_text())
        ids = {each["id"]: 70 - 10 * each["id"] for each in document["categories"][1:]}
        categories = [each | {"id": ids[each["id"]]} for each in document["categories"][1:]]
        document["categories"] = [{"id": 0, "name": "things"}, *categories[::-1]]
        document["annotations"] = [
            each | {"category_id": ids[each["category_id"]], "image_id": f"{each['image_id']:05}"}
            for each in document["annotations"]
            if each["category_id"] in ids
        ]
        document["images"] = [each | {"id": f"{each['id']:05}"} for each in document["images"]]
        path.write_text(json.dumps(document))
    clean, changed = by_class(), by_class(*AS_COCO, f"data.root={root}")
    assert len(changed) == 3
    assert changed == pytest.approx({name: clean[name] for name in changed})


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.PNG", "RGBA"), ("a.png", "L"), ("a.png", "LA"), ("a.png", "P"), ("a.png", "I;16"),
        ("a.JPEG", "L"), ("a.jpg", "CMYK"), ("a.jfif", "RGB"), ("a.gif", "P"), ("a.bmp", "RGB"),
    ],
)  # fmt: skip
def test_every_kind_of_image_becomes_rgb(tmp_path, name, mode):
    grey = np.tile(np.array([0, 102, 204], np.uint8).repeat(16), (16, 1))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    (deep if mode == "I;16" else Image.fromarray(grey).convert(mode)).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes() + b"bytes after the end")
    assert find_images(tmp_path) == [path]
    np.testing.assert_allclose(read_image(Sample(1, path)), np.dstack([grey] * 3), atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_a_turned_photo_has_the_size_of_the_upright_image(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = picture(tmp_path / f"a.{suffix}", exif=exif)
    upright = (100, 200) if orientation == 3 else (200, 100)
    assert image_size(path) == read_image(Sample(1, path)).shape[:2] == upright


def test_a_cut_off_training_image_is_named_before_anything_is_scored(tmp_path):
    root = shutil.copytree(demo_root(), tmp_path / "data")
    overrides = *TINY, *AS_COCO, f"data.root={root}"
    path = small_job(*overrides).splits.holdout[0].path
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(RkqatError, match=rf"{path.name} .* cut off"):
        experiment(tmp_path / "run", *overrides)
    assert not (tmp_path / "run/detections").exists()


def test_a_photo_in_a_format_that_is_not_read_is_not_skipped(tmp_path):
    picture(tmp_path / "a.jpg")
    (tmp_path / "IMG_1.HEIC").write_bytes(b"")
    with pytest.raises(RkqatError, match=r"IMG_1\.HEIC .* Convert them"):
        find_images(tmp_path)


def test_a_link_back_up_the_tree_repeats_no_image(tmp_path):
    path = picture(tmp_path / "site/a.jpg")
    (tmp_path / "site/all").symlink_to(tmp_path)
    assert find_images(tmp_path) == [path]


def test_the_pictures_of_a_run_among_the_photos_are_not_data(tmp_path):
    photos = [picture(tmp_path / name) for name in ("a.jpg", "deploy/b.jpg", "predictions/c.jpg")]
    (tmp_path / "results.json").write_text("{}")  # the user's own
    run = tmp_path / "outputs/first"
    for name in ("deploy/references/0.png", "predictions/1/a.jpg", "analysis/layers.png"):
        picture(run / name)
    for name in ("results.json", "train.log"):
        (run / name).touch()
    assert find_images(tmp_path) == photos


def test_few_or_black_calibration_images_are_said(tmp_path, demo_job, capsys):
    assert calibration_faults(demo_job.splits.train) == []
    Image.new("RGB", (320, 240), (3, 3, 3)).save(tmp_path / "lens cap.jpg")
    (tmp_path / "list.txt").write_text("lens cap.jpg")
    site = "calibration.source=folder", f"calibration.path={tmp_path / 'list.txt'}"
    experiment(tmp_path / "run", *TINY, *site, "control=calibration", "run.stop_after=export")
    said = capsys.readouterr().out
    assert "calibrated on only 1 images" in said
    assert "nearly black" in said


@pytest.mark.filterwarnings("ignore")  # Pillow's own about the size
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    content = bytearray(picture(path := tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(RkqatError, match=r"huge\.png .*limit.* 150,000,000"):
        image_size(path)


def test_the_other_limits(tmp_path):
    def sparse(name, size):
        (path := Path(tmp_path, name)).parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.truncate(size + 1)
        return path

    sparse("train/_annotations.coco.json", limits.JSON_BYTES)
    names = [f"c{index}" for index in range(limits.CLASSES + 1)]
    yolo_set(tmp_path / "yolo", "", f"train: train/images\nnames: {names}")
    refused = [
        lambda: read_coco(tmp_path, "train", None),
        lambda: read_yolo(sparse("data.yaml", limits.TEXT_BYTES)),
        lambda: small_job(f"model.weights={sparse('best.pt', limits.MODEL_BYTES)}"),
        lambda: small_job("data=yolo", f"data.path={tmp_path / 'yolo/data.yaml'}"),
        lambda: config_from("model.imgsz=4128"),
    ]
    for attempt in refused:
        with pytest.raises(RkqatError, match=r"the limit is|less than or equal to 4096"):
            attempt()
