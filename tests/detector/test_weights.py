from http.server import BaseHTTPRequestHandler

import pytest

from rkqat.detector import weights
from rkqat.errors import RkqatError


class Release(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if "yolov8x" in self.path else 200)
        self.send_header("Content-Length", "99" if "yolov8m" in self.path else "11")
        self.end_headers()
        self.wfile.write(self.path.encode())


@pytest.fixture
def release(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("RKQAT_CACHE", str(tmp_path))
    monkeypatch.setattr(weights, "RELEASE", serve(Release))


def test_a_release_file_is_downloaded_once(release, tmp_path):
    path = weights.locate_weights("yolov8s", None)
    assert path == tmp_path / "weights/yolov8s.pt"
    assert path.read_text() == "/yolov8s.pt"
    path.write_text("kept")
    assert weights.locate_weights("yolov8s", None).read_text() == "kept"


@pytest.mark.parametrize("name", ["yolov8x", "yolov8m"], ids=["refused", "cut off"])
def test_a_failed_download_says_which_file_to_put_where(release, tmp_path, name):
    with pytest.raises(RkqatError) as caught:
        weights.locate_weights(name, None)
    expected = f"Get {weights.RELEASE}/{name}.pt and save it as {tmp_path}/weights/{name}.pt"
    assert expected in str(caught.value)
    assert not list((tmp_path / "weights").iterdir())


def test_missing_weights_are_an_error(tmp_path):
    with pytest.raises(RkqatError, match="is not a file"):
        weights.locate_weights("yolov8n", tmp_path / "yolov8n.pt")
    with pytest.raises(RkqatError, match=r"needs model\.weights"):
        weights.locate_weights("custom", None)
