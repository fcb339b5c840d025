"""The command line of a deploy folder's run.py."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from .deployment import FORMAT, LEAST_SNR_DB, Deployment, read_manifest, read_rgb, write_rgb
from .drawing import with_boxes
from .npu import BoardError, Npu

BOARD_NAME = Path("/proc/device-tree/model")


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description="Runs this folder's model on the board's NPU.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="compare the board's outputs with the simulator's")
    detecting = commands.add_parser("detect", help="print each image's boxes as a line of JSON")
    detecting.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    detecting.add_argument("--confidence", type=float, help="default: the manifest's")
    detecting.add_argument("--draw", type=Path, metavar="DIR", help="save the images with boxes")
    timing = commands.add_parser("benchmark", help="measure latency, FPS and memory")
    timing.add_argument("--frames", type=int, default=200)
    arguments = parser.parse_args()
    if getattr(arguments, "frames", 1) < 1:
        parser.error("--frames must be at least 1")
    try:
        manifest = read_manifest(folder)
        npu = Npu(folder / manifest["model"], manifest["toolkit_version"])
        deployment = Deployment(folder, manifest, npu.infer)
        if arguments.command == "detect":
            detect(deployment, arguments.images, arguments.confidence, arguments.draw)
        elif arguments.command == "check":
            check(deployment)
        else:
            benchmark(deployment, arguments.frames, npu.version)
    except (BoardError, OSError) as error:
        sys.exit(f"Error: {error}")


def detect(
    deployment: Deployment, images: Sequence[Path], confidence: float | None, drawn: Path | None
) -> None:
    names = deployment.manifest["classes"]
    for number, path in enumerate(images):
        image = read_rgb(path)
        boxes = deployment.detect(image, confidence)
        found = [
            {"class": names[index], "score": round(score, 5), "box": corners}
            for corners, score, index in zip(
                boxes.corners.round(2).tolist(), boxes.scores.tolist(), boxes.classes
            )
        ]
        print(json.dumps({"image": str(path), "detections": found}))
        if drawn:
            drawn.mkdir(parents=True, exist_ok=True)
            # Numbered, so that neither an input nor a namesake is overwritten.
            write_rgb(drawn / f"{number}-{path.name}.jpg", with_boxes(image, boxes, names))


def check(deployment: Deployment) -> None:
    rows = deployment.check()
    for row in rows:
        print(
            f"{row['input']}: {row['snr_db']:.1f} dB, {row['boxes']} boxes against the simulator's "
            f"{row['expected_boxes']}, confidences within {row['confidence_difference']:.3f}"
        )
    if not all(row["passed"] for row in rows):
        raise BoardError(
            f"The board's outputs are not the simulator's (under {LEAST_SNR_DB} dB). Check the "
            "versions of librknnrt and of the NPU driver."
        )
    print("The board agrees with the simulator.")


def benchmark(deployment: Deployment, frames: int, runtime_version: str) -> None:
    record = {
        "format": FORMAT,
        "runner": "Python",
        "sha256": deployment.manifest["sha256"],
        "board": BOARD_NAME.read_text().strip("\0\n") if BOARD_NAME.exists() else "unknown",
        "runtime_version": runtime_version,
        **deployment.measure(frames),
        "references": deployment.check(),
    }
    path = deployment.folder / "board-python.json"
    path.write_text(json.dumps(record, indent=2))
    print(
        f"{record['frame_ms']:.1f} ms a frame, {record['inference_ms']:.1f} of them in the "
        f"runtime; {record['fps']:.1f} FPS; {record['peak_memory_mb']:.0f} MB.\n"
        f"Copy {path} into the run's deploy folder for `rkqat report`."
    )
