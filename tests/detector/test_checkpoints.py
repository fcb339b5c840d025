"""Checkpoints as ultralytics saves them for users' own classes and heads."""

import zipfile

import pytest
import torch

from rkqat.data.demo import demo_root
from rkqat.detector.library import DEFAULT_CFG, DetectionModel, yaml_model_load
from rkqat.detector.model import load_detector, load_ultralytics_model
from rkqat.detector.weights import DEMO_CHECKPOINT
from tests.detector.test_model import assert_same_outputs
from tests.support import TINY, experiment


def with_classes(count):
    """The demo model. Further classes are fainter copies of its own."""
    model = load_ultralytics_model(DEMO_CHECKPOINT)[0]
    head, rows = model.model[-1], torch.arange(count)
    for branch in head.cv3:
        last, branch[-1] = branch[-1], torch.nn.Conv2d(branch[-1].in_channels, count, 1)
        branch[-1].weight.data = last.weight.data[rows % 4]
        branch[-1].bias.data = last.bias.data[rows % 4] - 9 * (rows > 3)
    head.nc, head.no = count, count + 64
    model.names = {index: model.names.get(index, f"class {index}") for index in range(count)}
    return model


@pytest.mark.parametrize("count", [1, 64, 1000])  # the demo has 4
def test_any_number_of_classes_trains_converts_and_scores(tmp_path, count):
    torch.save({"model": with_classes(count)}, weights := tmp_path / "best.pt")
    overrides = *TINY, "model.imgsz=256", "train.loss=both", "train.holdout_checks=0"
    stages = experiment(tmp_path / "run", *overrides, f"model.weights={weights}")["stages"]
    assert stages["float"]["map"] > 0.6
    assert stages["rknn"]["map"] == pytest.approx(stages["float"]["map"], abs=0.1)


def test_a_p2_head_has_four_strides_all_the_way(tmp_path, pixels):
    torch.manual_seed(0)
    architecture = yaml_model_load("yolov8n-p2.yaml") | {"scales": {"n": [0.33, 0.125, 1024]}}
    model = DetectionModel(architecture, nc=2, verbose=False)
    for _ in range(60):  # settles BN, without which every layer's output fades away
        model.model.train()
        with torch.no_grad():
            model(pixels[:2, :128, :128].permute(0, 3, 1, 2) / 255)
    torch.save({"model": model}, weights := tmp_path / "p2.pt")
    assert_same_outputs(weights, pixels[:1])
    folder = "data=folder", f"data.path={demo_root() / 'val'}"
    results = experiment(tmp_path / "run", *TINY, *folder, f"model.weights={weights}")
    assert [each["stride"] for each in results["model"]["outputs"][::2]] == [4, 8, 16, 32]
    assert results["stages"]["rknn"]["compiled"]["float_layers"] == []


OLD_MODULES = {
    b"cultralytics.nn.modules.conv\n": b"cultralytics.nn.modules\n",
    b"cultralytics.nn.modules.block\n": b"cultralytics.nn.modules\n",
    b"cultralytics.nn.modules.head\n": b"cultralytics.nn.modules\n",
    b"cultralytics.utils": b"cultralytics.yolo.utils",
}
THROUGH_DILL = {b"c__builtin__\nset\n": b"cdill._dill\n_load_type\nX\3\0\0\0set\x85R"}


@pytest.mark.parametrize("renamed", [{}, OLD_MODULES, THROUGH_DILL], ids=["today", "8.0", "dill"])
def test_an_unstripped_last_pt_gives_its_averaged_weights(tmp_path, pixels, renamed):
    averaged, live = (load_ultralytics_model(DEMO_CHECKPOINT)[0] for _ in range(2))
    live.model[0].bn.bias.data += 1
    for model in (averaged, live):
        model.args = DEFAULT_CFG
        model.criterion = model.init_criterion()
        del model.criterion.bbox_loss.dfl_loss  # which 8.0 did not have
    optimizer = torch.optim.SGD(live.parameters(), 0.01).state_dict()
    stored = {"epoch": 3, "model": live.half(), "ema": averaged.half(), "optimizer": optimizer}
    torch.save(stored | {"train_args": {"imgsz": 320}}, tmp_path / "saved.pt")
    with (
        zipfile.ZipFile(tmp_path / "saved.pt") as saved,
        zipfile.ZipFile(tmp_path / "last.pt", "w") as last,
    ):
        for name in saved.namelist():
            content = saved.read(name)
            for new, old in renamed.items() if name.endswith("data.pkl") else ():
                assert new in content
                content = content.replace(new, old)
            last.writestr(name, content)
    detector = load_detector(tmp_path / "last.pt")
    assert detector.input_size(None) == (320, 320)
    expected = load_detector(DEMO_CHECKPOINT).network(pixels[:1])
    torch.testing.assert_close(detector.network(pixels[:1]), expected)
