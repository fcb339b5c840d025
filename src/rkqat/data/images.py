"""Finding and reading image files."""

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from rkqat import limits
from rkqat.data.samples import Id, Sample, Size
from rkqat.errors import RkqatError
from rkqat.reporting.results import LOG, RESULTS, WITH_PICTURES

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff",
    ".webp",
}  # fmt: skip
UNREADABLE = {".dng", ".heic", ".heif"}
"""Photos that must not drop out of a score unnoticed."""
QUARTER_TURNS = {5, 6, 7, 8}
"""The EXIF orientations that swap width and height."""


def read_text(path: Path, most_bytes: int = limits.TEXT_BYTES) -> str:
    try:
        limits.check_file_size(path, most_bytes)
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RkqatError(f"Cannot read {path} as UTF-8 text: {error}") from error


def is_present(path: Path) -> bool:
    """`Path.exists` also denies a broken link, and a file in a folder that cannot be entered."""
    try:
        path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise RkqatError(f"Cannot reach {path}: {error.strerror}.") from error
    return True


def find_images(source: Path) -> list[Path]:
    """The images below a folder, or those that a text file lists one to a line."""
    if source.is_dir():
        paths = _walk(source)
    elif source.is_file():
        paths = _read_list(source)
    else:
        raise RkqatError(f"{source} does not exist.")
    if not paths:
        raise RkqatError(f"{source} holds no images ({', '.join(sorted(SUFFIXES))}).")
    return sorted(set(paths))


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise RkqatError(f"Cannot list {error.filename}: {error.strerror}.")

    paths = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # Hidden entries are other programs' litter: ._photo.jpg, .ipynb_checkpoints.
        folders[:] = [n for n in folders if not n.startswith(".") and not _loops(Path(parent, n))]
        # A command that is given in the photos' folder leaves its run there.
        if RESULTS in names and LOG in names:
            folders[:] = [name for name in folders if name not in WITH_PICTURES]
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    if others := sorted(path for path in paths if path.suffix.lower() in UNREADABLE):
        raise RkqatError(
            f"{others[0]} is in a format that cannot be read ({len(others)} such files). Convert "
            "them to JPEG, or move them away."
        )
    return [path for path in paths if path.suffix.lower() in SUFFIXES]


def _loops(folder: Path) -> bool:
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, folder.absolute().parents)


def below(folder: Path, entry: str) -> Path:
    """A path as a file gives it. One written on Windows has backslashes."""
    if "\\" in entry and not (folder / entry).exists():
        return folder / entry.replace("\\", "/")
    return folder / entry


def _read_list(listing: Path) -> list[Path]:
    paths = []
    for number, line in enumerate(read_text(listing).splitlines(), 1):
        entry = line.strip()
        if entry and not entry.startswith("#"):
            path = below(listing.parent, entry)
            if not path.is_file():
                raise RkqatError(f"{listing}, line {number}: {path} does not exist.")
            paths.append(path)
    return paths


def image_ids(paths: Sequence[Path]) -> list[Id]:
    """Ids for images that have none: numbers or names from the file names, if those are unique."""
    stems = [path.stem for path in paths]
    if all(stem.isdecimal() and len(stem) < 19 for stem in stems):
        numbers: list[Id] = [int(stem) for stem in stems]
        if len(set(numbers)) == len(paths):
            return numbers
    if len(set(stems)) == len(paths):
        return list(stems)
    common = os.path.commonpath(paths)
    return [path.relative_to(common).as_posix() for path in paths]


def unlabelled_samples(source: Path) -> list[Sample]:
    paths = find_images(source)
    return [Sample(id, path) for id, path in zip(image_ids(paths), paths, strict=True)]


def image_size(path: Path) -> Size:
    """The size that `read_image` will return, from the file's header alone."""
    try:
        with Image.open(path) as image:
            width, height = image.size
            limits.check_limit(str(path), width * height, limits.IMAGE_PIXELS, "pixels")
            # Pillow gives a TIFF's size upright already.
            orientation = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
    except Image.DecompressionBombError as error:
        raise RkqatError(f"{path} is over the limit of {limits.IMAGE_PIXELS:,} pixels.") from error
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        # ultralytics patches Image.open to answer a bad file with an import of a HEIF plug-in.
        raise RkqatError(f"{path} is not a readable image.") from error
    return (width, height) if orientation in QUARTER_TURNS else (height, width)


def read_image(sample: Sample) -> np.ndarray:
    """The upright image as uint8 RGB, height by width by 3."""
    image = decode_image(sample.path, sample.path.read_bytes(), cv2.IMREAD_COLOR_RGB)
    check_size(sample, (image.shape[0], image.shape[1]))
    return image


def decode_image(path: Path, content: bytes, mode: int) -> np.ndarray:
    image = cv2.imdecode(np.frombuffer(content, np.uint8), mode) if content else None
    if image is None:
        raise RkqatError(f"{path} is not a readable image: it is damaged or cut off.")
    return image


def check_size(sample: Sample, actual: Size) -> None:
    if sample.size not in (None, actual):
        raise RkqatError(
            f"{sample.path} has height and width {actual} when upright, but its labels were made "
            f"for {sample.size}. Was it resized or rotated after labelling?"
        )
