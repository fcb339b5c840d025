"""`rkqat convert`, with the real toolkit."""

import json
import shutil

import pytest

from rkqat.board.decode import Head, Output
from rkqat.cli import config_from
from rkqat.data.demo import demo_root
from rkqat.detector.model import load_ultralytics_model
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.errors import RkqatError
from rkqat.evaluation.backends import in_simulator
from rkqat.evaluation.evaluator import Evaluator
from rkqat.job import load_job
from rkqat.toolkit.client import BuildSettings, toolkit_session
from tests.export import heads
from tests.support import ON_THE_DEMO, convert, results_of, rkqat, ultralytics_export

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing


@pytest.mark.parametrize(
    ("size", "images"), [(320, 200), pytest.param(640, 1000, marks=pytest.mark.slow)]
)
def test_a_stock_export_is_blind_in_int8_until_it_is_converted(
    assets, on_the_slice, tmp_path, size, images
):
    stock = ultralytics_export(assets / "models/yolov8n.pt", tmp_path)
    overrides = [*on_the_slice[2:], f"model.weights={stock}", f"data.val_limit={images}"]
    overrides.append(f"calibration.images={images // 10}")
    job = load_job(config_from(*overrides, config_name="convert"))
    few = Evaluator(job.splits.scored[:20], job.classes)
    with toolkit_session(job.config.rknn, tmp_path / "plain.log") as session:
        settings = BuildSettings("normal")
        session.build(stock, tmp_path / "plain.rknn", settings, job.calibration_images())
        head = Head((Output("output0", "decoded", box_channels=4),), job.size)
        detections = few.detect(in_simulator(session, head), "plain")
    assert (detections, few.score(detections, None).summary()["map"]) == ([], 0)

    results = convert(tmp_path / "run", *overrides, f"model.imgsz={size}")
    stages = results["stages"]
    assert "all scores to zero" in results["model"]["notes"][0]
    assert stages["float"]["measured_in"] == "ONNX Runtime"
    assert stages["float"]["map"] > 0.2
    assert stages["float"]["map"] - stages["rknn"]["map"] < 0.008
    assert stages["rknn"]["disagreement"] < stages["rknn_ptq"]["disagreement"]


def test_a_folder_of_images_is_enough_and_rk3576_takes_512(tmp_path):
    (site := tmp_path / "现场 photos").mkdir()
    for path in sorted(demo_root().glob("val/*"))[:12]:
        shutil.copy(path, site)
    folder = "calibration.source=folder", f"calibration.path='{site}'", "calibration.images=8"
    chip = "rknn.target=rk3576", "model.imgsz=512", "hydra.run.dir=run"
    finished = rkqat(tmp_path, "convert", f"model.weights={DEMO_CHECKPOINT}", *folder, *chip)
    assert finished.returncode == 0, finished.stderr
    results = results_of(tmp_path / "run")
    stage, summary = results["stages"]["rknn"], results["stages"]["rknn"]["reconciliation"]
    assert (stage["map"], stage["images"]) == (None, 4)
    assert stage["disagreement"] < 0.3
    assert results["caveats"]["scored_images_in_calibration"] == 0
    assert "training" not in results

    rows = json.loads((tmp_path / "run" / stage["by_image"]).read_text())
    in_float = json.loads((tmp_path / "run/detections/float.json").read_text())
    assert summary["float_boxes"] == sum(each["score"] >= 0.25 for each in in_float) > 0
    assert summary["worst"][0] == max(rows, key=lambda row: row["confidence_difference"])
    assert summary["worst"][0]["image"].rpartition("/")[2] in finished.stdout
    assert "on 4 of 4 images" in (tmp_path / "run/report/report.html").read_text()


def test_a_graph_that_cannot_be_rebuilt_is_calibrated_by_the_toolkit(tmp_path):
    demo = load_ultralytics_model(DEMO_CHECKPOINT)[0]
    onnx = heads.export(demo, heads.with_a_temperature, tmp_path / "own.onnx")
    (names := tmp_path / "labels.txt").write_text("\n".join(demo.names.values()))
    run = tmp_path / "run"
    stages = convert(run, *ON_THE_DEMO, f"model.weights={onnx}", f"model.names={names}")["stages"]
    assert list(stages) == ["float", "rknn"]
    assert stages["rknn"]["map50"] > 0.8
    manifest = json.loads((run / "deploy/manifest.json").read_text())
    assert [output["role"] for output in manifest["outputs"]] == ["boxes", "scores"]

    finished = rkqat(tmp_path, "analyze", run, "images=4")
    assert finished.returncode == 0, finished.stderr
    assert "Most is lost at RKNN INT8 (simulator)" in finished.stdout
    assert "Its layers are not analysed" in finished.stdout


def test_convert_without_images_says_how_to_give_them():
    with pytest.raises(RkqatError, match=r"calibration\.source=folder calibration\.path=FOLDER"):
        config_from("model.weights=best.pt", config_name="convert")
