"""The demo data set: drawn corridors with small objects, saved in COCO's format."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from rkqat.progress import progress
from rkqat.storage import cached_folder, file_digest, write_json

HEIGHT, WIDTH = 240, 320
SPLITS = {"train": (320, 1), "val": (300, 2)}
"""Images and seed of each split. The demo checkpoint was trained on scenes of seed 0."""

Colour = tuple[int, int, int]
Point = tuple[float, float]
Part = tuple[Colour, list[Point]]


def _block(colour: Colour, left: float, top: float, right: float, bottom: float) -> Part:
    return colour, [(left, top), (right, top), (right, bottom), (left, bottom)]


WHITE, DARK = (235, 235, 235), (40, 40, 45)
# Height over width, then polygons in the unit square, in BGR.
OBJECTS: dict[str, tuple[float, list[Part]]] = {
    "cone": (1.4, [
        ((20, 110, 240), [(0.5, 0), (0.88, 0.9), (0.12, 0.9)]),
        (WHITE, [(0.35, 0.36), (0.65, 0.36), (0.73, 0.55), (0.27, 0.55)]),
        _block(DARK, 0, 0.88, 1, 1),
    ]),
    "extinguisher": (2.2, [
        _block((35, 35, 200), 0, 0.22, 1, 1),
        _block(DARK, 0.25, 0, 0.9, 0.22),
        _block(WHITE, 0.2, 0.45, 0.8, 0.65),
    ]),
    "parcel": (0.8, [
        _block((80, 130, 175), 0, 0, 1, 1),
        _block((110, 165, 205), 0, 0, 1, 0.25),
        _block((50, 85, 120), 0.42, 0, 0.58, 1),
    ]),
    "wet floor sign": (1.5, [
        ((30, 205, 235), [(0.2, 0), (0.8, 0), (1, 1), (0, 1)]),
        (DARK, [(0.5, 0.25), (0.72, 0.65), (0.28, 0.65)]),
    ]),
}  # fmt: skip


def demo_root() -> Path:
    def write_splits(root: Path) -> None:
        for split, (count, seed) in SPLITS.items():
            write_scenes(root, split, count, seed)

    return cached_folder(f"demo/{file_digest(Path(__file__))[:12]}", write_splits)


def write_scenes(root: Path, split: str, count: int, seed: int) -> None:
    (root / split).mkdir(parents=True)
    images: list[dict] = []
    annotations: list[dict] = []
    for id in progress(range(1, count + 1), f"draw demo scenes ({split})"):
        image, objects = draw_scene(np.random.default_rng([seed, id]))
        name = f"{id:05}.jpg"
        cv2.imencode(".jpg", image)[1].tofile(root / split / name)
        images.append({"id": id, "file_name": name, "height": HEIGHT, "width": WIDTH})
        for category, bbox in objects:
            annotations.append(
                {"id": len(annotations) + 1, "image_id": id, "category_id": category, "bbox": bbox}
                | {"area": bbox[2] * bbox[3], "iscrowd": 0}
            )
    categories = [{"id": id, "name": name} for id, name in enumerate(OBJECTS, 1)]
    write_json(
        root / "annotations" / f"instances_{split}.json",
        {"images": images, "annotations": annotations, "categories": categories},
    )


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[int, list[int]]]]:
    """A BGR image, and the category and box of each object in it."""
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    vanishing_point = rng.uniform((0.35, 0.3), (0.65, 0.5)) * (WIDTH, HEIGHT)

    def project(x: float, y: float, nearness: float) -> np.ndarray:
        return vanishing_point + (np.array([x * WIDTH, y * HEIGHT]) - vanishing_point) * nearness

    _draw_corridor(image, project, rng)
    objects: list[tuple[int, list[int]]] = []
    # Far objects come first, so that near ones cover them.
    for nearness in np.sort(rng.uniform(0.25, 0.95, rng.integers(2, 8))):
        index = int(rng.integers(len(OBJECTS)))
        aspect, parts = list(OBJECTS.values())[index]
        width = round(nearness * rng.uniform(36, 52) / aspect**0.5)
        height = round(width * aspect)
        x, y = project(rng.uniform(0.1, 0.9), 1, nearness)
        bbox = [round(x - width / 2), round(y - height), width, height]
        if all(_covered_share(earlier, bbox) < 0.3 for _, earlier in objects):
            tint = rng.uniform(0.7, 1.1) * rng.uniform(0.9, 1.1, 3)
            for colour, points in parts:
                _fill(image, np.array(points) * (width - 1, height - 1) + bbox[:2], colour * tint)
            objects.append((index + 1, bbox))
    blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.1))
    noisy = blurred * rng.uniform(0.5, 1.15) + rng.normal(0, rng.uniform(2, 9), image.shape)
    return noisy.clip(0, 255).astype(np.uint8), objects


def _draw_corridor(
    image: np.ndarray,
    project: Callable[[float, float, float], np.ndarray],
    rng: np.random.Generator,
) -> None:
    def surface(a: Point, b: Point, far: float, near: float, colour: np.ndarray) -> None:
        corners = [project(*a, far), project(*b, far), project(*b, near), project(*a, near)]
        _fill(image, np.array(corners), colour)

    wall = rng.uniform(130, 210) + rng.uniform(-20, 20, 3)
    image[:] = wall * 0.6
    surface((0, 0), (1, 0), 0.15, 1, wall * 1.1)
    surface((0, 1), (1, 1), 0.15, 1, rng.uniform(70, 150) + rng.uniform(-15, 15, 3))
    for side in (0, 1):
        surface((side, 0), (side, 1), 0.15, 1, wall * rng.uniform(0.8, 1))
        for far in rng.uniform(0.2, 0.8, 2):
            surface((side, 0.25), (side, 1), far, far * 1.2, rng.uniform(40, 160, 3))
        for far in rng.uniform(0.25, 0.85, 2):
            surface((side, 0.35), (side, 0.55), far, far * 1.12, rng.uniform(20, 240, 3))
    for lamp in (0.25, 0.45, 0.75):
        surface((0.42, 0), (0.58, 0), lamp, lamp * 1.15, np.full(3, 250))


def _fill(image: np.ndarray, points: np.ndarray, colour: np.ndarray) -> None:
    cv2.fillPoly(image, [points.round().astype(np.int32)], colour.clip(0, 255).tolist())


def _covered_share(behind: list[int], front: list[int]) -> float:
    width, height = (
        max(0, min(behind[i] + behind[i + 2], front[i] + front[i + 2]) - max(behind[i], front[i]))
        for i in (0, 1)
    )
    return width * height / (behind[2] * behind[3])
