"""The cache folder, content digests and writes that never leave half a file."""

import errno
import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from rkqat.errors import RkqatError

log = logging.getLogger(__name__)
SCRATCH = ".unfinished-"
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def cache_root() -> Path:
    return Path(os.environ.get("RKQAT_CACHE") or user_cache_path("rkqat")).expanduser().absolute()


def cached_folder(
    name: str, build: Callable[[Path], None], mark: Callable[[Path], object] | None = None
) -> Path:
    """The cache folder `name`. One process builds it; an interrupted or damaged one is rebuilt.

    `mark` gives what must not change about a file. By default that is its content.
    """
    folder, mark = cache_root() / name, mark or file_digest
    complete = folder / ".complete"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _is_whole(complete, mark):
            if complete.exists():
                log.warning("%s is damaged, and is made again.", folder)
            complete.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            files = [p for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"]
            write_json(complete, {p.relative_to(folder).as_posix(): mark(p) for p in files})
    return folder


def _is_whole(complete: Path, mark: Callable[[Path], object]) -> bool:
    try:
        marks = json.loads(complete.read_bytes() or "{}")
        return all(mark(complete.parent / file) == value for file, value in marks.items())
    except OSError, ValueError:
        return False


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A scratch path that becomes `path` if the block ends without an error.

    `durable=False` skips the fsync, for temporary files.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{SCRATCH}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        if durable:
            # Otherwise a power cut can leave the new name on an empty file.
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise RkqatError(f"Cannot write {path}: {error.strerror}.") from error
        raise
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch_files(folder: Path) -> None:
    """Those that a killed process left."""
    for path in folder.rglob(f"{SCRATCH}*"):
        path.unlink()


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=indent, allow_nan=False), encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RkqatError(f"Cannot read {path}: {error}") from error


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: object) -> str:
    """A short name for plain data, the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]
