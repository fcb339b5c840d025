"""ONNX files as people export them. None of this needs the toolkit."""

import numpy as np
import onnx
import pytest
import torch

from rkqat.cli import config_from
from rkqat.detector.library import DetectionModel
from rkqat.detector.model import load_detector, load_ultralytics_model
from rkqat.detector.source import load_source
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.errors import RkqatError
from rkqat.evaluation.backends import float_backend, in_pytorch
from rkqat.export.onnx_file import as_onnx
from rkqat.plan import load_plan
from tests.export import heads
from tests.support import small_job, ultralytics_export

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing


@pytest.fixture(scope="module")
def image(pixels):
    return pixels[0, 32:224].numpy()


@pytest.fixture
def demo():
    return load_ultralytics_model(DEMO_CHECKPOINT)[0]


def plan_for(path, *overrides):
    given = f"model.weights='{path}'", "data=demo", "run.device=cpu", *overrides
    return load_plan(config_from(*given, config_name="convert"))


def assert_merges_to_ultralytics_tensor(plan, model, image, pixels=0.02):
    expected = model(torch.from_numpy(image)[None].permute(0, 3, 1, 2) / 255)[0].detach().numpy()
    backends = [float_backend(plan.source)]
    if plan.source.detector:
        backends.append(in_pytorch(plan.detector.network, plan.network_head))
    for backend in backends:
        merged = backend.head.merge(next(backend.predict([image])))
        np.testing.assert_allclose(merged[:, :4], expected[:, :4], atol=pixels)
        np.testing.assert_allclose(merged[:, 4:], expected[:, 4:], atol=pixels / 100)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({}, "all scores to zero"),
        ({"opset": 20}, "lowered from 20 to 19"),
        ({"half": True}, "float16"),
        ({"dynamic": True}, "strides 8, 16, 32"),
        ({"batch": 2, "nms": True}, "strides 8, 16, 32"),
    ],
)
def test_ultralytics_exports_are_cut_at_each_stride(tmp_path, demo, image, options, note):
    plan = plan_for(ultralytics_export(DEMO_CHECKPOINT, tmp_path, imgsz=heads.SIZE, **options))
    assert note in " ".join(plan.source.notes)
    assert plan.source.exported.opset_import[0].version <= 19
    assert (plan.size, plan.source.names) == (heads.SIZE, list(demo.names.values()))
    assert [output.role for output in plan.exported_head.outputs] == ["box_logits", "scores"] * 3
    assert_merges_to_ultralytics_tensor(plan, demo, image, 2 if "half" in options else 0.02)
    checkpoint = load_detector(DEMO_CHECKPOINT)
    for conv in checkpoint.network.graph.convs:
        assert plan.detector.regions[conv.name] == checkpoint.regions[conv.name]


@pytest.mark.parametrize("classes", [4, 64])
def test_classes_that_look_like_boxes_keep_their_role(tmp_path, image, classes):
    torch.manual_seed(0)
    model = DetectionModel("yolov8n.yaml", nc=classes, verbose=False).eval()

    def scores_first(boxes, scores):
        return [each.sigmoid() for each in scores] + boxes

    for head in (heads.as_in_8_0, scores_first):
        plan = plan_for(heads.export(model, head, tmp_path / "model.onnx"))
        assert len(plan.source.names) == classes
        assert_merges_to_ultralytics_tensor(plan, model, image)
    assert [each.role for each in plan.exported_head.outputs] == ["scores"] * 3 + ["box_logits"] * 3


@pytest.mark.parametrize(
    ("head", "roles", "rebuilt"),
    [
        (heads.as_in_the_zoo, ["box_logits", "scores", "score_sum"] * 3, True),
        (heads.joined_by_stride, ["logits"] * 3, False),
        (lambda boxes, scores: scores + boxes, ["score_logits"] * 3 + ["box_logits"] * 3, False),
        (heads.in_two, ["boxes", "scores"], False),
        (heads.in_fractions, ["box_fractions", "scores"], False),
    ],
)
def test_a_split_model_keeps_its_outputs(tmp_path, demo, image, head, roles, rebuilt):
    plan = plan_for(path := heads.export(demo, head, tmp_path / "split.onnx"))
    assert [output.role for output in plan.exported_head.outputs] == roles
    assert (plan.source.detector is not None) == rebuilt
    written = (
        as_onnx(plan.detector.network, plan.exported_head) if rebuilt else plan.source.exported
    )
    assert [o.name for o in written.graph.output] == [o.name for o in onnx.load(path).graph.output]
    assert_merges_to_ultralytics_tensor(plan, demo, image)


def test_a_head_that_computes_more_is_cut_at_the_last_concat(tmp_path, demo):
    plan = plan_for(path := heads.export(demo, heads.with_a_temperature, tmp_path / "own.onnx"))
    assert [output.role for output in plan.exported_head.outputs] == ["boxes", "scores"]
    assert "last Concat" in plan.source.notes[1]
    for refused in ("qat.fp16_layers=[model.1]", "export.outputs=one", "train.epochs=1"):
        with pytest.raises(RkqatError, match=f"rules out {refused[:5]}"):
            plan_for(path, refused)
    with pytest.raises(RkqatError, match="Export it at that size"):
        plan_for(path, "model.imgsz=128")


def test_layers_without_a_rule_are_cut_but_not_rebuilt(tmp_path, image):
    model = DetectionModel("yolo11n.yaml", nc=3, verbose=False).eval()
    plan = plan_for(heads.export(model, heads.as_in_8_0, tmp_path / "yolo11.onnx"))
    assert "no quantization rule" in plan.source.notes[-1]
    assert (len(plan.exported_head.outputs), plan.toolkit_algorithm) == (6, "normal")
    assert_merges_to_ultralytics_tensor(plan, model, image)


def test_logits_that_nothing_tells_apart_are_refused(tmp_path, demo):
    path = heads.export(demo, lambda boxes, scores: boxes + scores, tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes().replace(b"cv2", b"xxA").replace(b"cv3", b"xxB"))
    with pytest.raises(RkqatError, match="does not show what its output"):
        plan_for(path)


def test_class_names_come_from_a_file_where_the_export_has_none(tmp_path, demo):
    weights = f"model.weights={heads.export(demo, heads.as_in_8_0, tmp_path / 'model.onnx')}"
    with pytest.raises(RkqatError, match="does not name its classes"):
        small_job(weights)
    names = tmp_path / "labels.txt"
    names.write_text("\ufeff" + "\r\n".join(demo.names.values()) + "\r\n\r\n")
    assert small_job(weights, f"model.names={names}").classes == small_job().classes
    for count in (0, 1):
        names.write_text("cone\n" * count)
        with pytest.raises(RkqatError, match=f"4 classes but {count} names"):
            small_job(weights, f"model.names={names}")


def test_a_segmentation_export_and_a_damaged_file_are_refused(tmp_path, demo):
    model = onnx.load(path := heads.export(demo, heads.as_in_8_0, tmp_path / "model.onnx"))
    onnx.helper.set_model_props(model, {"task": "segment"})
    whole = model.SerializeToString()
    for content, cause in [(whole, "a segment model"), (whole[:5000], "damaged"), (b"", "one RGB")]:
        path.write_bytes(content)
        with pytest.raises(RkqatError, match=rf"model\.onnx: .*{cause}"):
            load_source(config_from(f"model.weights={path}").model)
