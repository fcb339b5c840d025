import os
from collections import Counter

import pytest
import torch

from rkqat.detector.library import DetectionModel
from rkqat.detector.loss import DetectionLoss, joined
from rkqat.detector.model import load_detector, load_ultralytics_model
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.errors import RkqatError


def assert_same_outputs(path, pixels):
    boxes, scores = joined(load_detector(path).network(pixels, logits=True))
    _, expected = load_ultralytics_model(path)[0](pixels.permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(boxes, expected["boxes"], atol=2e-3, rtol=0)
    torch.testing.assert_close(scores, expected["scores"], atol=2e-3, rtol=0)


def test_the_folded_network_equals_ultralytics_own(assets, pixels):
    assert_same_outputs(assets / "models/yolov8n.pt", pixels)


def test_a_checkpoint_saved_after_fusing_loads(tmp_path, pixels):
    model, _ = load_ultralytics_model(DEMO_CHECKPOINT)
    torch.save({"model": model.fuse(verbose=False)}, tmp_path / "fused.pt")
    assert_same_outputs(tmp_path / "fused.pt", pixels)


def test_regions_of_yolov8n(assets):
    detector = load_detector(assets / "models/yolov8n.pt")
    convs = [op.name for op in detector.network.graph.convs]
    counts = Counter(detector.regions[name] for name in convs)
    assert counts == {"backbone": 27, "neck": 18, "head": 18}
    assert detector.input_size(None) == (640, 640)
    with pytest.raises(RkqatError, match="multiple of"):
        detector.input_size((320, 500))


def test_the_demo_checkpoint_is_at_most_3_mb():
    assert DEMO_CHECKPOINT.stat().st_size <= 3e6


def test_a_pickle_that_asks_for_foreign_code_is_refused(tmp_path):
    class Foreign:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Foreign()}, tmp_path / "foreign.pt")
    with pytest.raises(RkqatError, match="never run"):
        load_detector(tmp_path / "foreign.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("length", [0, 100_000])
def test_a_cut_off_checkpoint_is_refused(tmp_path, length):
    (tmp_path / "cut.pt").write_bytes(DEMO_CHECKPOINT.read_bytes()[:length])
    with pytest.raises(RkqatError, match="damaged"):
        load_detector(tmp_path / "cut.pt")


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ("yolov8n-seg.yaml", "a Segment model"),
        ("yolov8n-pose.yaml", "a Pose model"),
        ("yolov8n-obb.yaml", "a OBB model"),
        ("yolov10n.yaml", "a v10Detect model"),
        ("yolo11n.yaml", "cannot be traced|no quantization rule"),
    ],
)
def test_other_models_are_refused(tmp_path, architecture, message):
    torch.save({"model": DetectionModel(architecture, verbose=False)}, tmp_path / "other.pt")
    with pytest.raises(RkqatError, match=message):
        load_detector(tmp_path / "other.pt")


def test_the_detection_loss_leaves_unlabelled_classes_alone(demo_job, pixels):
    logits = [each.requires_grad_() for each in demo_job.detector.network(pixels, logits=True)]
    batch = {"batch_idx": torch.zeros(1), "cls": torch.ones(1), "bboxes": torch.full((1, 4), 0.5)}
    DetectionLoss(demo_job.detector, {1, 2}, torch.device("cpu"))(logits, batch).backward()
    assert (logits[1].grad.abs().sum((0, 2, 3)) > 0).tolist() == [False, True, True, False]
