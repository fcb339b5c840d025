import json
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler

from rkqat.data.coco import read_coco
from rkqat.data.demo import OBJECTS, write_scenes
from rkqat.detector.model import load_detector
from tests.support import ROOT


def script(name, *arguments):
    command = [sys.executable, ROOT / "scripts" / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_get_coco_makes_the_same_subset_for_the_same_seed(serve, tmp_path):
    mirror = tmp_path / "mirror"
    for split, count in [("train2017", 20), ("val2017", 3)]:
        write_scenes(mirror, split, count, seed=0)
    labels = list(mirror.glob("annotations/*.json"))
    with zipfile.ZipFile(mirror / "annotations/annotations_trainval2017.zip", "w") as archive:
        for path in labels:
            archive.write(path, f"annotations/{path.name}")
    server = serve(partial(SimpleHTTPRequestHandler, directory=mirror))

    def get(name, seed):
        options = "--server", server, "--train-images", 5, "--seed", seed
        return script("get_coco.py", tmp_path / name, *options)

    def boxes(name):
        return {s.id: s.boxes for s in read_coco(tmp_path / name, "train2017", "val2017").train}

    assert [get(name, seed).returncode for name, seed in [("a", 0), ("b", 0), ("c", 1)]] == [0] * 3
    assert boxes("a") == boxes("b") != boxes("c")
    assert boxes("a").items() < boxes("mirror").items()
    assert [
        len(list((tmp_path / "a" / split).iterdir())) for split in ("train2017", "val2017")
    ] == [5, 3]
    assert "holds other labels" in get("a", seed=1).stderr
    shutil.rmtree(mirror / "val2017")
    assert "Could not download" in get("d", seed=0).stderr


def test_the_benchmark_times_both_sides_of_each_case(tmp_path):
    small = "model.imgsz=64", "data.val_limit=4", "data.train_limit=44", "train.epochs=1"
    small += "data.holdout=2", "calibration.images=20"
    finished = script("benchmark.py", *small, "--repeats", 1, "--json", tmp_path / "times.json")
    assert finished.returncode == 0, finished.stderr
    times = json.loads((tmp_path / "times.json").read_text())
    assert {"train_step", "train_step_fp32", "score", "simulate", "calibrate", "experiment"} < set(
        times
    )
    for name, case in times.items():
        assert case["ratio"] == case["peer"] / case["ours"]
        assert f"{name} " in finished.stdout


def test_the_demo_checkpoint_can_be_remade(tmp_path):
    output = tmp_path / "demo.pt"
    finished = script("make_demo_checkpoint.py", "--output", output, "--scenes", 16, "--epochs", 3)
    assert finished.returncode == 0, finished.stderr
    detector = load_detector(output)
    assert (detector.names, detector.trained_size) == (list(OBJECTS), 256)
