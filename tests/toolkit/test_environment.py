import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rkqat.errors import RkqatError
from rkqat.toolkit import client, environment
from tests.support import TINY, experiment, results_of


@pytest.fixture
def installer(tmp_path, monkeypatch):
    """Stands in for uv and pip, to cut them short and damage what they made."""
    state = SimpleNamespace(made=[], interrupted=False, system=tmp_path / "python3")
    (tmp_path / "python3.11").touch()
    state.system.symlink_to("python3.11")

    def run(purpose, *command, **variables):
        if "venv" in command:
            (command[-1] / "bin").mkdir(parents=True)
            (command[-1] / "bin/python").symlink_to(state.system)
        elif state.interrupted:
            raise KeyboardInterrupt
        else:
            folder = command[-2] if "--target" in command else command[2].parent
            state.made.append(folder / "library.so")
            state.made[-1].write_text("whole")

    monkeypatch.setenv("RKQAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(environment, "_run", run)
    return state


def installs(installer, version="2.3.2"):
    before = len(installer.made)
    environment.installed_toolkit(version)
    return len(installer.made) - before


def test_versions_share_their_libraries(installer):
    assert [installs(installer, each) for each in ("2.3.2", "2.5.0", "2.3.2")] == [2, 1, 0]


def test_a_half_made_or_damaged_one_is_made_again(installer):
    installer.interrupted = True
    with pytest.raises(KeyboardInterrupt):
        installs(installer)
    installer.interrupted = False
    assert installs(installer) == 2
    libraries, toolkit = installer.made
    libraries.unlink()
    assert installs(installer) == 1
    toolkit.write_text("cut")
    assert installs(installer) == 1


def test_it_is_made_again_when_the_system_changes_its_python(installer, tmp_path):
    installs(installer)
    (tmp_path / "python3.12").touch()
    installer.system.unlink()
    installer.system.symlink_to("python3.12")
    assert installs(installer) == 2


def assert_refused_before_training(folder, monkeypatch, cause):
    monkeypatch.setattr(client, "_versions", {})
    with pytest.raises(RkqatError, match=rf"(?s){cause}.*run\.stop_after=export"):
        experiment(folder, *TINY)
    assert results_of(folder)["stages"] == {}


def test_an_unsupported_system_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "sys", SimpleNamespace(platform="darwin"))
    assert_refused_before_training(tmp_path, monkeypatch, "needs Linux")


def test_a_machine_with_no_python_for_the_toolkit_is_told(tmp_path, monkeypatch):
    monkeypatch.setenv("RKQAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    assert_refused_before_training(tmp_path / "run", monkeypatch, r"Python 3\.11 or 3\.12")
