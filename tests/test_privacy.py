"""What a run must not touch, contact or give away."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from rkqat.cli import config_from
from rkqat.detector.weights import DEMO_CHECKPOINT
from rkqat.overrides import readable, resume_command
from rkqat.storage import file_digest
from rkqat.toolkit.environment import installed_toolkit
from tests.conftest import unavailable
from tests.support import ROOT, TINY, results_of, small_job, train_py, ultralytics_export

KEY = "0123456789abcdef" * 2 + "feedbeef"


def assert_key_is_nowhere(folder, finished):
    assert KEY not in finished.stdout + finished.stderr
    assert [p for p in folder.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()] == []


def roboflow_export(job, root):
    """The job's images, as files that invite repair: bytes after the JPEG's end, CRLF labels."""
    for split, samples in {"train": job.splits.train, "valid": job.splits.scored}.items():
        for kind in ("images", "labels"):
            (root / split / kind).mkdir(parents=True)
        for sample in samples:
            (height, width), name = sample.size, f"走廊 {sample.id}"
            (root / split / f"images/{name}.JPG").write_bytes(sample.path.read_bytes() + b"\0" * 9)
            rows = [
                f"{job.classes[box.category]} {(x + w / 2) / width} {(y + h / 2) / height} "
                f"{w / width} {h / height}\r\n"
                for box in sample.boxes
                for x, y, w, h in [box.xywh]
            ]
            (root / split / f"labels/{name}.txt").write_text("".join(rows))
    splits = "train: ../train/images\nval: ../valid/images\n"
    (root / "data.yaml").write_text(f"{splits}names: {job.source.names}\ndownload: touch ran\n")


@pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing
def test_an_offline_run_connects_to_nothing_and_leaves_the_data_alone(tmp_path, demo_job):
    if not shutil.which("strace"):
        unavailable("strace is not on PATH")
    roboflow_export(demo_job, data := tmp_path / "数据 (1)")
    weights = ultralytics_export(DEMO_CHECKPOINT, data / "weights")
    installed_toolkit("2.3.2")

    def state():
        files = data.rglob("*")
        return {p: (p.stat().st_mtime_ns, p.is_file() and file_digest(p)) for p in files}

    before, calls = state(), tmp_path / "calls"
    command = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    command += ["-s", "0", "-o", calls, sys.executable, ROOT / "train.py", "hydra.run.dir=run"]
    command += [f"model.weights={weights}", "data=yolo", f"data.path={data.name}/data.yaml"]
    command += ["calibration.images=8", "train.loss=both", "train.close_mosaic=0"]
    # As for a user: libraries keep quiet under pytest and in CI.
    ours = {k: v for k, v in os.environ.items() if k.startswith(("WANDB", "RKQAT", "OMP", "PATH"))}
    ours |= {"WANDB_API_KEY": KEY, "HOME": str(tmp_path)}
    finished = subprocess.run(command, cwd=tmp_path, env=ours, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr

    assert results_of(tmp_path / "run")["stages"]["rknn"]["map"] > 0.7
    families = re.findall(r"sa_family=(AF_\w+)", calls.read_text())
    assert "AF_UNIX" in families  # W&B's own service, which shows that calls were seen
    assert [line for line in calls.read_text().splitlines() if "AF_INET" in line] == []
    assert state() == before
    assert_key_is_nowhere(tmp_path, finished)


@pytest.mark.parametrize(("answers_at_first", "mode"), [(False, "offline"), (True, "online")])
def test_wandb_being_unreachable_costs_no_result(tmp_path, serve, answers_at_first, mode):
    class Failing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            is_up = answers_at_first and not (tmp_path / "run/detections").exists()
            project = {"id": "p", "name": "rkqat", "entity": {"id": "e", "name": "team"}}
            bucket = {"id": "b", "name": "run", "displayName": "run", "project": project}
            body = json.dumps({"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}})
            self.send_response(200 if is_up else 503)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    server = {"WANDB_BASE_URL": serve(Failing), "WANDB_API_KEY": KEY, "WANDB_MODE": "online"}
    server |= {"WANDB_INIT_TIMEOUT": "30" if answers_at_first else "2", "WANDB_FINISH_TIMEOUT": "2"}
    start = *TINY, "wandb.mode=auto", "run.stop_after=export", "hydra.run.dir=run"
    finished = train_py(tmp_path, *start, env=os.environ | server, timeout=150)
    assert finished.returncode == 0, finished.stderr
    results = results_of(tmp_path / "run")
    assert (results["status"], results["wandb"]["mode"]) == ("ok", mode)
    assert_key_is_nowhere(tmp_path, finished)


@pytest.mark.parametrize(
    "name", ["my runs", "数据", "run (1)", "a=b", "a,b", "Bob's", "$(touch ran); `id`", "[x]"]
)
def test_a_path_stays_text_for_hydra_and_the_shell(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    weights = shutil.copyfile(DEMO_CHECKPOINT, folder / "best.pt")
    assert small_job(readable(f"model.weights={weights}")).config.model.weights == weights
    assert shlex.split(resume_command(Path(name))) == ["rkqat", "train", f"train.resume={name}"]
    assert config_from(readable("report.label=走廊 (1)")).report.label == "走廊 (1)"
