"""Trains the demo checkpoint from scratch: a YOLOv8 half as wide as YOLOv8n, on drawn scenes.

python scripts/make_demo_checkpoint.py
"""

import argparse
import tempfile
from pathlib import Path

import torch

from rkqat.cli import config_from
from rkqat.data.coco import read_coco
from rkqat.data.demo import OBJECTS, write_scenes
from rkqat.detector.library import DEFAULT_CFG, DetectionModel, v8DetectionLoss, yaml_model_load
from rkqat.progress import progress_bar
from rkqat.training.batches import Epoch

SIZE = 256
BATCH_SIZE = 16
SHIPPED = Path(__file__).parents[1] / "src" / "rkqat" / "detector" / "demo.pt"


def narrow_yolov8() -> DetectionModel:
    architecture = yaml_model_load("yolov8n.yaml")
    architecture["scales"] = {"n": [0.33, 0.125, 1024]}
    model = DetectionModel(architecture, nc=len(OBJECTS), verbose=False)
    model.names = dict(enumerate(OBJECTS))
    return model


def train(model: DetectionModel, scenes: Path, epochs: int) -> None:
    samples = read_coco(scenes, "train", None).train
    classes = {index + 1: index for index in range(len(OBJECTS))}
    model.args = DEFAULT_CFG
    criterion = v8DetectionLoss(model)
    del model.args  # holds settings of the machine, and has no place in the checkpoint
    steps = epochs * -(-len(samples) // BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)
    affine = "augment.scale=0.5", "augment.translate=0.1", "augment.affine_mosaic_only=true"
    augment = config_from(*affine, "train.close_mosaic=0").augment
    model.train().to(memory_format=torch.channels_last)
    with progress_bar("train", steps, "step") as bar:
        for number in range(epochs):
            epoch = Epoch(samples, classes, (SIZE, SIZE), 0, number, number < epochs // 3, augment)
            for batch in epoch.loader(BATCH_SIZE):
                loss = criterion(model(batch["img"].permute(0, 3, 1, 2) / 255), batch)[0].sum()
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=loss.item() / BATCH_SIZE, refresh=False)
                bar.update()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=SHIPPED)
    parser.add_argument("--scenes", type=int, default=3200)
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = narrow_yolov8()
    with tempfile.TemporaryDirectory() as scenes:
        write_scenes(Path(scenes), "train", arguments.scenes, seed=0)
        train(model, Path(scenes), arguments.epochs)
    model.eval().zero_grad()
    model.half().to(memory_format=torch.contiguous_format)
    torch.save({"model": model, "train_args": {"imgsz": SIZE}}, arguments.output)


if __name__ == "__main__":
    main()
