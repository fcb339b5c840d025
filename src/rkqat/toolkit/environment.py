"""The toolkit and the older Python that it needs, installed into the cache on first use."""

import logging
import os
import platform
import subprocess
import sys
from importlib import resources
from pathlib import Path

from rkqat.errors import RkqatError
from rkqat.processes import process_group
from rkqat.storage import cached_folder, digest

log = logging.getLogger(__name__)
PYTHONS = ">=3.11,<3.13"
"""The toolkit has no later builds, and its pinned libraries no earlier ones."""
WAYS_AROUND = (
    "Name an interpreter that has the toolkit with rknn.python=PATH, or stop at ONNX with "
    "run.stop_after=export and convert elsewhere with train.resume=RUN."
)


def installed_toolkit(version: str) -> tuple[Path, Path]:
    """A Python with the libraries that all versions share, and the folder that has this one."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise RkqatError(
            f"rknn-toolkit2 needs Linux on x86_64 or aarch64; this is {platform.system()} on "
            f"{platform.machine()}. {WAYS_AROUND}"
        )
    python = _python_with_libraries()

    def install(folder: Path) -> None:
        log.info("Installing rknn-toolkit2 %s into %s (first use only).", version, folder)
        _pip_install(python, "--no-deps", "--target", folder, f"rknn-toolkit2=={version}")

    name = f"toolkit/{version}-{digest(platform.machine(), str(python.resolve()))}"
    return python, cached_folder(name, install, _mark)


def _python_with_libraries() -> Path:
    listing = resources.files("rkqat.requirements").joinpath("rknn-toolkit2.txt").read_text()
    pins = [line for line in listing.splitlines() if line and not line.startswith("#")]

    def install(folder: Path) -> None:
        log.info("Installing the toolkit's libraries into %s (5 GB, first use only).", folder)
        _run(
            "find or download Python 3.11 or 3.12, which rknn-toolkit2 needs",
            *("uv", "venv", "--no-project", "--no-cache", "--python", PYTHONS, folder / "venv"),
            # A cluster's other nodes see the cache, but maybe not this machine's home.
            UV_PYTHON_INSTALL_DIR=str(folder / "downloaded"),
        )
        _pip_install(folder / "venv/bin/python", *pins)

    name = f"toolkit/libraries-{digest(platform.machine(), pins)}"
    return cached_folder(name, install, _mark) / "venv/bin/python"


def _mark(path: Path) -> int | str:
    """Reading every file would take a minute. A link shows when the system's Python changes."""
    return path.resolve().name if path.is_symlink() else path.stat().st_size


def _pip_install(python: Path, *arguments: str | Path) -> None:
    """pip rather than uv, because it follows the user's pip.conf to a mirror."""
    _run("install rknn-toolkit2", "pip", "--python", python, "install", "--no-compile", *arguments)


def _run(purpose: str, module: str, *arguments: str | Path, **variables: str) -> None:
    with process_group(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        errors="replace",
    ) as process:
        _, errors = process.communicate()
    if process.returncode:
        said = "\n".join(errors.splitlines()[-5:])
        raise RkqatError(f"Could not {purpose}:\n{said}\n{WAYS_AROUND}")
