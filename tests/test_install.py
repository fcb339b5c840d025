"""rkqat as users install it, run from a folder that has nothing to do with it."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import ROOT, TINY, results_of

OWN_EXPERIMENT = """\
# @package _global_
run:
  stop_after: export
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      qat.scale: learned,fixed
"""


def call(*command, cwd=ROOT):
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the project as it stands, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("conf", "requirements", "src"):
        ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        call(*git, *command, cwd=folder)
    return folder


def installed(source, repository, folder, borrowing):
    """A new environment's `rkqat`. With `borrowing`, the dependencies are this environment's."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", folder, repository)
        (target,) = folder.glob("*.whl")
    call(*pip, "install", *["--no-deps"] * borrowing, target)
    if borrowing:
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = "import rkqat.conf; print(rkqat.conf.__file__)"
    assert Path(call(folder / "bin/python", "-c", where, cwd=folder).strip()).is_relative_to(folder)
    return folder / "bin/rkqat"


@pytest.mark.parametrize(
    ("source", "commands", "borrowing"),
    [
        ("wheel", ["demo"], True),
        ("git", ["sweep"], True),
        pytest.param("wheel", ["demo", "sweep"], False, marks=pytest.mark.slow),
        pytest.param("git", ["demo", "sweep"], False, marks=pytest.mark.slow),
    ],
)
def test_an_install_runs(repository, tmp_path, source, commands, borrowing):
    rkqat = installed(source, repository, tmp_path / "environment", borrowing)
    (work := tmp_path / "work").mkdir()
    if "demo" in commands:
        call(rkqat, "train", *TINY * borrowing, "hydra.run.dir=demo", cwd=work)
        assert results_of(work / "demo")["stages"]["rknn"]["map"] > 0
        for file in ("report/report.html", "deploy/run.py", "deploy/cpp/CMakeLists.txt"):
            assert (work / "demo" / file).is_file()
    if "sweep" in commands:
        (work / "my conf/experiment").mkdir(parents=True)
        (work / "my conf/experiment/mine.yaml").write_text(OWN_EXPERIMENT)
        own = "--config-dir", "my conf", "experiment=mine", "hydra.sweep.dir=sweep"
        assert "qat.scale=fixed" in call(rkqat, "train", *own, *TINY, cwd=work)
        assert results_of(work / "sweep/1")["config"]["qat"]["scale"] == "fixed"
    shutil.rmtree(tmp_path / "environment")
