"""Small jobs on the real code path, and ways to look at what they leave behind."""

import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from wandb.proto.wandb_internal_pb2 import Record

from rkqat.cli import config_from
from rkqat.job import load_job
from rkqat.pipeline import run_experiment
from rkqat.quant.calibration import calibrate
from rkqat.quant.placement import place
from rkqat.quant.scheme import Scheme
from rkqat.training.checkpoint import RunCheckpoint
from rkqat.training.distillation import CurvatureProbe
from rkqat.training.fit import train_network

ROOT = Path(__file__).parents[1]
SMALL = ["data.train_limit=20", "data.val_limit=12", "data.holdout=4", "calibration.images=8"]
SMALL += ["train.epochs=2"]  # of five steps each
TINY = ["data.train_limit=4", "data.val_limit=3", "data.holdout=4", "calibration.images=8"]
TINY += ["train.epochs=2", "model.imgsz=128", "wandb.mode=disabled"]
ON_THE_DEMO = ["data=demo", "data.val_limit=12", "calibration.images=8"]


def small_config(*overrides):
    return config_from(*SMALL, "run.device=cpu", *overrides)


def small_job(*overrides):
    return load_job(small_config(*overrides))


def calibration_pixels(job):
    return torch.from_numpy(np.stack(list(job.calibration_images())))


def calibrated(job, pixels, ops=None, **scheme):
    placement = place(job.detector.network.graph, job.int8_ops if ops is None else ops)
    network = job.detector.network.with_placement(placement, Scheme("learned", **scheme))
    calibrate_on(network, pixels)
    return network


def calibrate_on(network, pixels, method="sensitivity"):
    calibrate(network, pixels.split(1), method, CurvatureProbe())


def trained(folder, *overrides, callbacks=()):
    job = small_job(*overrides)
    checkpoint = RunCheckpoint(folder / "checkpoint.ckpt", job.training_inputs)
    return train_network(job, checkpoint, callbacks=callbacks)[0]


def changed(before, after, suffix):
    """For each state dict entry that ends in `suffix`, whether it differs."""
    names = [name for name in before if name.endswith(suffix)]
    assert names
    return [not torch.equal(before[name], after[name]) for name in names]


def train_py(cwd, *arguments, **options):
    command = [sys.executable, ROOT / "train.py", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def wandb_records(folder):
    """The records of the run's offline W&B file, which is in LevelDB's log format."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, message, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left_in_block := -position % 32768) < 7:
            position += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, position)
        message += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            records.append(Record.FromString(message))
            message = b""
    return records


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def experiment(folder, *overrides):
    """A small run, in this process."""
    run_experiment(small_config("wandb.mode=disabled", *overrides), folder)
    return results_of(folder)


def rkqat(cwd, *arguments, **options):
    command = [Path(sys.executable).with_name("rkqat"), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)


def convert(folder, *overrides):
    """`rkqat convert`, in this process."""
    overrides = "wandb.mode=disabled", "run.device=cpu", *overrides
    run_experiment(config_from(*overrides, config_name="convert"), folder)
    return results_of(folder)


def ultralytics_export(weights, folder, **options):
    from ultralytics import YOLO

    folder.mkdir(parents=True, exist_ok=True)
    copy = shutil.copyfile(weights, folder / "exported.pt")
    return Path(YOLO(copy).export(format="onnx", simplify=False, device="cpu", **options))
