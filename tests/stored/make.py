"""Make a small stored run: `python tests/stored/make.py NAME.zip [KEY=VALUE ...]`."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch

from rkqat.cli import config_from
from rkqat.detector.library import DEFAULT_CFG, DetectionModel
from rkqat.pipeline import run_experiment
from rkqat.training.checkpoint import RunCheckpoint

SIZE, IMAGES = 64, 12
RUN = ["model=custom", "model.weights=tiny.pt", "data=yolo", "data.path=data.yaml"]
RUN += ["train.epochs=2", "data.holdout=2", "calibration.images=6", "wandb.mode=disabled"]
RUN += sys.argv[2:]


def draw_squares():
    random, pixels, rows = np.random.default_rng(0), [], []
    for number in range(IMAGES):
        split, kind = "val" if number < 4 else "train", number % 2
        (x, y), side = random.integers(2, 30, 2), random.integers(20, 32)
        image = np.full((SIZE, SIZE, 3), 90, np.uint8)
        image[y : y + side, x : x + side, 2 * kind] = 250
        rows.append([kind, *np.array([x + side / 2, y + side / 2, side, side]) / SIZE])
        pixels.append(image)
        for folder in ("images", "labels"):
            Path(folder, split).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"images/{split}/{number}.png", image[..., ::-1])
        Path(f"labels/{split}/{number}.txt").write_text(" ".join(map(str, rows[-1])))
    Path("data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, blue]\n")
    return torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2) / 255, torch.tensor(rows).float()


def train_tiny_model(images, rows):
    torch.manual_seed(0)
    backbone = [*[[-1, 1, "Conv", [8, 3, 2]]] * 3, [-1, 1, "C2f", [16, True]]]
    layers = {"nc": 2, "backbone": backbone, "head": [[[3], 1, "Detect", ["nc"]]]}
    model = DetectionModel(layers, verbose=False)
    head = model.model[-1]
    head.cv2[0] = torch.nn.Sequential(torch.nn.Conv2d(16, 64, 1))
    model.args, model.names = DEFAULT_CFG, {0: "red", 1: "blue"}
    batch = {"batch_idx": torch.arange(IMAGES), "cls": rows[:, :1], "bboxes": rows[:, 1:]}
    optimizer = torch.optim.Adam(model.train().parameters(), 0.01)
    for _ in range(400):
        optimizer.zero_grad()
        model.loss(batch | {"img": images})[0].sum().backward()
        optimizer.step()
    del model.args, model.criterion
    torch.save({"model": model.half(), "train_args": {"imgsz": SIZE}}, "tiny.pt")


def run_twice():
    run_experiment(config_from(*RUN), Path("finished"))
    save = RunCheckpoint.on_train_epoch_end

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    stopping = patch.object(RunCheckpoint, "on_train_epoch_end", save_and_stop)
    with stopping, contextlib.suppress(SystemExit):
        run_experiment(config_from(*RUN), Path("interrupted"))
    for run in ("finished", "interrupted"):
        shutil.rmtree(Path(run, "logs"), ignore_errors=True)
        for file in Path(run).glob("*.json"):
            file.write_text(file.read_text().replace(str(Path.cwd()), "/moved"))


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name(sys.argv[1]).with_suffix("")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        train_tiny_model(*draw_squares())
        run_twice()
        shutil.make_archive(str(archive), "zip")
