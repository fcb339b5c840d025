import contextlib
import os
import shutil
import signal
import tempfile
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest


def pytest_configure(config):
    # A shell starts background jobs deaf to Ctrl-C, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):
        return  # xdist's workers inherit the environment, and so share one toolkit
    # Before any import of rkqat: tests start from an empty cache and never reach a W&B server.
    home = Path(tempfile.mkdtemp(prefix="rkqat-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    os.environ.update(
        RKQAT_CACHE=str(home / "cache"), WANDB_MODE="offline", ORT_DISABLE_TELEMETRY="1"
    )
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(home / "wandb")


def unavailable(reason):
    (pytest.fail if os.environ.get("RKQAT_REQUIRE_TEST_ASSETS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def assets():
    default = Path(__file__).parents[2] / "shared"
    folder = Path(os.environ.get("RKQAT_TEST_ASSETS", default)).absolute()
    if not (folder / "models/yolov8n.pt").exists() or not (folder / "data/coco-slice").exists():
        unavailable(f"{folder} lacks models/yolov8n.pt or data/coco-slice; set RKQAT_TEST_ASSETS")
    return folder


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or unavailable("chromium is not on PATH")


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """The folder and the finished process of `train.py -m qat.freeze_bn_at=0.8,0.9`."""
    from tests.support import SMALL, train_py

    cwd = tmp_path_factory.mktemp("a sweep")
    finished = train_py(cwd, "-m", "qat.freeze_bn_at=0.8,0.9", "wandb.images=2", *SMALL)
    assert finished.returncode == 0, finished.stderr
    (folder,) = cwd.glob("multirun/*")
    return folder, finished


@pytest.fixture
def serve(monkeypatch):
    """Starts an HTTP server on loopback for a request handler, and gives its address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:

        def start(handler):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start


@pytest.fixture(scope="session")
def on_the_slice(assets):
    return [
        "model=yolov8n",
        f"model.weights='{assets / 'models/yolov8n.pt'}'",
        "data=coco",
        f"data.root='{assets / 'data/coco-slice'}'",
    ]


@pytest.fixture(scope="session")
def demo_job():
    from tests.support import small_job

    return small_job()


@pytest.fixture(scope="session")
def pixels(demo_job):
    from tests.support import calibration_pixels

    return calibration_pixels(demo_job)
