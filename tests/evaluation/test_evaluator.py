import dataclasses
import json
import shutil

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rkqat.data.demo import demo_root
from rkqat.evaluation.backends import in_pytorch
from tests.support import calibrated, small_job


def stock_pycocotools(labels, detections, images):
    truth = COCO(labels)
    evaluation = COCOeval(truth, truth.loadRes(json.loads(json.dumps(detections))), "bbox")
    evaluation.params.imgIds = images
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return dict(zip(["map", "map50", "map_small"], evaluation.stats[[0, 1, 3]], strict=True))


def detect(job, network=None):
    return job.evaluator.detect(
        in_pytorch(network or job.detector.network, job.network_head), "test"
    )


def test_the_float_stage_agrees_with_ultralytics_validator(assets, on_the_slice, tmp_path):
    from ultralytics.models.yolo.detect import DetectionValidator

    job = small_job(*on_the_slice, "data.val_limit=60")
    # The validator resizes other images to sizes rounded up, a pixel off its own predictor's.
    unscaled = [sample for sample in job.splits.scored if max(sample.size) == 640]
    job = dataclasses.replace(job, splits=dataclasses.replace(job.splits, scored=unscaled))
    root, ids = assets / "data/coco-slice", [sample.id for sample in unscaled]
    # The validator writes beside the data, so it gets a copy.
    for sample in job.splits.scored:
        label = root / "labels/val2017" / f"{sample.path.stem}.txt"
        for kind, path in [("images", sample.path), ("labels", label)]:
            (tmp_path / kind / "val2017").mkdir(parents=True, exist_ok=True)
            if path.exists():
                shutil.copyfile(path, tmp_path / kind / "val2017" / path.name)
    description = (root / "data.yaml").read_text().replace("train2017", "val2017")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\n{description}")
    arguments = {"data": str(tmp_path / "data.yaml"), "imgsz": 640, "rect": False, "batch": 1}
    arguments |= {"save_json": True, "plots": False, "workers": 0, "device": "cpu"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ultralytics.data.utils.check_font", lambda font: None)  # a download
        validator = DetectionValidator(save_dir=tmp_path / "out", args=arguments)
        validator(model=str(assets / "models/yolov8n.pt"))
    categories = list(job.classes)
    theirs = [row | {"category_id": categories[row["category_id"] - 1]} for row in validator.jdict]

    expected = stock_pycocotools(root / "annotations/instances_val2017.json", theirs, ids)
    scores = job.evaluator.score(detect(job), None).summary()
    assert expected["map"] > 0.25
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_anyone_can_score_the_detections_again(demo_job, pixels):
    detections = detect(demo_job, calibrated(demo_job, pixels))
    ids = [sample.id for sample in demo_job.splits.scored]
    expected = stock_pycocotools(demo_root() / "annotations/instances_val.json", detections, ids)
    assert demo_job.evaluator.score(detections, None).summary() == pytest.approx(
        expected | {"images": 12}
    )


def test_disagreement_runs_from_0_to_1(demo_job):
    def score(detections, reference):
        return demo_job.evaluator.score(detections, reference).summary()

    detections = detect(demo_job)
    assert score(detections, detections)["disagreement"] == pytest.approx(0)
    one_class_lost = [each for each in detections if each["category_id"] != 1]
    assert score(one_class_lost, detections)["disagreement"] == pytest.approx(0.25)
    nothing = score([], detections)
    assert (nothing["map"], nothing["disagreement"]) == (0, 1)
    assert score([], [])["disagreement"] is None


def test_the_demo_model_reaches_an_ap50_of_70():
    job = small_job("data.val_limit=null")
    scores = job.evaluator.score(detect(job), None).summary()
    assert scores["map50"] >= 0.7
    assert scores["map_small"] > 0
