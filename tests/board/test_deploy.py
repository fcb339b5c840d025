"""Deploy folders of each layout. There is no board, so the runners get the simulator's outputs."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rkqat.board import commands
from rkqat.board.decode import Output
from rkqat.board.deployment import Deployment, head_of, read_manifest, read_rgb, write_rgb
from rkqat.board.letterbox import letterboxed
from rkqat.board.npu import BoardError, checked_version
from rkqat.cli import config_from
from rkqat.errors import RkqatError
from rkqat.reporting.report import write_report
from rkqat.toolkit.client import BuildSettings, toolkit_session
from tests.conftest import unavailable
from tests.support import ON_THE_DEMO, convert, results_of

REPLAY_PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(replay CXX)
set(CMAKE_CXX_STANDARD 17)
add_subdirectory("{cpp}" cpp)
add_executable(replay "{source}")
target_link_libraries(replay postprocess)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    convert(folder / "six", "model=demo", *ON_THE_DEMO, "model.imgsz=[192,256]")
    for layout in ("nine", "one"):
        convert(folder / layout, f"train.resume={folder / 'six'}", f"export.outputs={layout}")
    return folder


@pytest.fixture(scope="module")
def deployment(runs):
    with toolkit_session(config_from().rknn, runs / "toolkit.log") as session:
        session.build(runs / "six/model.onnx", runs / "again.rknn", BuildSettings())
        folder = runs / "six/deploy"
        yield Deployment(folder, read_manifest(folder), lambda i: next(session.simulate([i])))


def recorded(folder):
    with np.load(folder / "deploy/references/0.npz") as stored:
        return read_manifest(folder / "deploy"), list(stored.values())


def test_each_layout_scores_alike_and_stays_on_the_npu(runs):
    six, nine, one = (results_of(runs / each)["stages"]["rknn"] for each in ("six", "nine", "one"))
    assert six["map"] > 0.7
    assert nine["map"] == six["map"]
    assert one["map"] == pytest.approx(six["map"], abs=0.01)
    assert nine["compiled"]["float_layers"] == one["compiled"]["cpu_layers"] == []
    assert 0 < len(one["compiled"]["float_layers"]) < 25


def test_nine_outputs_add_sums_that_hide_no_score(runs):
    (_, six), (manifest, nine) = recorded(runs / "six"), recorded(runs / "nine")
    assert [each["shape"][1:] for each in manifest["outputs"][:3]] == [
        [channels, 24, 32] for channels in (64, 4, 1)
    ]
    for scores, own, total in zip(six[1::2], nine[1::3], nine[2::3], strict=True):
        np.testing.assert_array_equal(own, scores)
        np.testing.assert_allclose(total[0], scores.sum(0).clip(0, 1), atol=1e-4)


def test_one_output_is_the_merged_tensor(runs):
    (of_six, six), (of_one, (one,)) = recorded(runs / "six"), recorded(runs / "one")
    assert [(each["shape"], each["dtype"]) for each in of_one["outputs"]] == [
        ([1, 8, 1008], "float16")
    ]
    merged = head_of(of_six).merge(six)[0]
    np.testing.assert_allclose(one[:4], merged[:4], atol=0.6)
    np.testing.assert_allclose(one[4:], merged[4:], atol=1e-3)


def test_one_output_is_refused_where_the_toolkit_calibrates():
    with pytest.raises(RkqatError, match="FP16 tail"):
        config_from("export.outputs=one", "export.route=requantize")


def test_the_manifests_scales_are_those_of_the_outputs(runs):
    manifest, values = recorded(runs / "nine")
    for output, value in zip(manifest["outputs"], values, strict=True):
        levels = value / output["scale"] + output["zero_point"]
        np.testing.assert_allclose(levels, levels.round().clip(-128, 127), atol=1e-3)


def test_the_runner_detects_what_was_scored(runs, deployment, demo_job, tmp_path, capsys):
    sample = demo_job.splits.scored[0]
    commands.detect(deployment, [sample.path], None, tmp_path)
    found = json.loads(capsys.readouterr().out)["detections"]
    scored = json.loads((runs / "six/detections/rknn.json").read_text())
    scored = [each for each in scored if each["image_id"] == sample.id and each["score"] > 0.25]
    assert len(found) == len(scored) > 0
    for ours, theirs in zip(found, scored, strict=True):
        assert ours["class"] == demo_job.class_names[theirs["category_id"]]
        assert ours["score"] == theirs["score"]
        assert ours["box"][:2] == pytest.approx(theirs["bbox"][:2], abs=0.01)
    assert (read_rgb(next(tmp_path.iterdir())) != read_rgb(sample.path)).any()


def test_the_check_passes_the_simulator_and_fails_wrong_outputs(deployment, capsys):
    commands.check(deployment)
    assert "agrees" in capsys.readouterr().out
    faults = [
        lambda image: deployment.infer(image[..., ::-1]),
        lambda image: [0 * each for each in deployment.infer(image)],
        lambda image: [each * np.nan for each in deployment.infer(image)],
    ]
    for fault in faults:
        with pytest.raises(BoardError, match="not the simulator's"):
            commands.check(replace(deployment, infer=fault))


def test_a_report_shows_latency_only_from_a_measurement_of_this_model(runs, deployment, tmp_path):
    run = shutil.copytree(runs / "six", tmp_path / "run")

    def reported():
        return write_report([run], tmp_path / "report")[1].with_suffix(".md").read_text()

    assert "FPS" not in reported()
    commands.benchmark(replace(deployment, folder=run / "deploy"), 3, "2.3.2")
    record = json.loads((run / "deploy/board-python.json").read_text())
    assert 0 < record["inference_ms"] < record["frame_ms"] <= record["frame_p95_ms"]
    assert f"| {record['fps']:.1f} | {record['peak_memory_mb']:.1f} | - | agrees |" in reported()
    shutil.copyfile(run / "ptq.rknn", run / "model.rknn")
    assert "FPS" not in reported()
    assert "measured with another .rknn" in reported()


def test_an_older_runtime_is_refused():
    said = "RKNN VERSION:\n  API: {} (429f97ae6b@2025-04-09T09:09:27)\n  DRV: 0.9.8\n"
    assert checked_version(said.format("2.10.0"), "2.3.2") == "2.10.0"
    with pytest.raises(BoardError, match=r"librknnrt is 2\.3\.0"):
        checked_version(said.format("2.3.0"), "2.3.2")


def test_the_copied_runner_needs_only_numpy_and_opencv(runs, tmp_path):
    folder = shutil.copytree(runs / "six/deploy", tmp_path / "deploy")
    (packages := tmp_path / "packages").mkdir()
    for pattern in ("numpy*", "cv2", "opencv*"):
        for path in Path(np.__file__).parents[1].glob(pattern):
            (packages / path.name).symlink_to(path)

    def said():
        command, only = [sys.executable, "-S", folder / "run.py", "check"], {"PYTHONPATH": packages}
        return subprocess.run(command, env=only, capture_output=True, text=True).stderr

    assert said().startswith("Error: This needs a Rockchip board with rknn-toolkit-lite2 2.3.2")
    (folder / "model.rknn").write_bytes(b"cut off")
    assert "Copy it again" in said()


@pytest.fixture(scope="module")
def replay(runs):
    if not shutil.which("cmake"):
        unavailable("cmake is not on PATH")
    project = REPLAY_PROJECT.format(
        cpp=runs / "six/deploy/cpp", source=Path(__file__).with_name("replay.cpp")
    )
    (runs / "CMakeLists.txt").write_text(project)
    configure = ["cmake", "-S", runs, "-B", runs / "build", "-DPOSTPROCESS_ONLY=ON"]
    if (found := subprocess.run(configure, capture_output=True, text=True)).returncode:
        unavailable(f"OpenCV's or nlohmann-json's headers are missing: {found.stderr}")
    subprocess.run(["cmake", "--build", runs / "build"], check=True)
    return runs / "build/replay"


def in_other_roles(kind, head, values):
    """The same recording, as other people's split exports lay it out."""
    merged, strides = head.merge(values)[0], (8, 16, 32)
    logits = [-np.log(1 / each.clip(1e-6, 1 - 1e-6) - 1) for each in values[1::2]]
    if kind == "logits":
        joined = [np.vstack(pair) for pair in zip(values[::2], logits, strict=True)]
        return [Output("", kind, stride, 64) for stride in strides], joined
    if kind == "score_logits":
        outputs = [Output("", role, stride) for role in (kind, "box_logits") for stride in strides]
        return outputs, logits + values[::2]
    unit = np.tile(head.size[::-1], 2)[:, None] if kind.endswith("_fractions") else 1
    if kind == "decoded_fractions":
        return [Output("", kind, 0, 4)], [np.vstack([merged[:4] / unit, merged[4:]])]
    return [Output("", kind), Output("", "scores")], [merged[:4] / unit, merged[4:]]


@pytest.mark.parametrize(
    "kind",
    ["six", "nine", "one", "logits", "score_logits", "boxes", "box_fractions", "decoded_fractions"],
)
def test_cpp_gives_what_python_gives(runs, replay, tmp_path, kind):
    manifest, values = recorded(runs / kind if (runs / kind).exists() else runs / "six")
    manifest["confidence"] = 0.002
    if not (runs / kind).exists():
        outputs, values = in_other_roles(kind, head_of(manifest), values)
        manifest["outputs"] = [
            output._asdict() | {"shape": [1, *value.shape]}
            for output, value in zip(outputs, values, strict=True)
        ]
    values = [each.astype(np.float32) for each in values]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "outputs").write_bytes(b"".join(each.tobytes() for each in values))
    rng = np.random.default_rng(len(kind))
    image = rng.integers(256, size=(*rng.integers(100, 900, 2), 3)).astype(np.uint8)
    write_rgb(tmp_path / "image.png", image)

    command = [replay, ".", "image.png", "letterboxed.png", "outputs"]
    rows = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    expected = Deployment(tmp_path, manifest, lambda _: values).detect(image)
    assert len(expected.scores) > 3
    np.testing.assert_allclose(np.loadtxt(rows), np.column_stack(expected), rtol=1e-4, atol=2e-3)
    pixels = letterboxed(image, (192, 256))[0].astype(int)
    assert abs(read_rgb(tmp_path / "letterboxed.png") - pixels).max() <= 1
