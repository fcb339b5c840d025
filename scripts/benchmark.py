"""Times rkqat beside the usual way, alternating the two in one process.

python scripts/benchmark.py model=yolov8n data=coco data.root=datasets/coco-slice
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import psutil
import torch
from benchmark_peers import (
    EagerTrainer,
    plain_sweep,
    score_with_pycocotools,
    with_torch_ao,
    with_ultralytics_qat,
)
from pytorch_lightning import Callback, LightningModule, Trainer

from rkqat.cli import config_from
from rkqat.evaluation.backends import float_backend, in_pytorch, in_simulator
from rkqat.evaluation.coco_scores import Record
from rkqat.export.onnx_file import write_onnx
from rkqat.job import Job, load_job
from rkqat.memory import keep_freed_memory, without_collecting
from rkqat.quant.network import Network
from rkqat.storage import cache_root, write_json
from rkqat.toolkit.client import (
    BuildSettings,
    Session,
    simulators_for,
    toolkit_session,
    toolkit_version,
)
from rkqat.training.checkpoint import RunCheckpoint
from rkqat.training.fit import train_network
from rkqat.training.preparing import calibrate_network, calibrated_state, prepared_network

TRAIN_PY = Path(__file__).parents[1] / "train.py"
EXPERIMENT = ["train.epochs=2", "data.train_limit=200", "data.val_limit=500"]
RATES = ["1e-5", "3e-5", "1e-4"]
WARM_STEPS, TIMED_STEPS = 3, 8
SIMULATED_IMAGES = 100
Side = Callable[[], float]
"""Does the work once and gives its seconds."""


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepClock(Callback):
    """Times the first steps of a whole run, and ends it."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self.ends.append(now())
        trainer.should_stop = len(self.ends) == WARM_STEPS + TIMED_STEPS


@dataclass
class Cases:
    """Each public method gives our side and the peer's."""

    overrides: list[str]
    folder: Path

    def train_step(self) -> tuple[Side, Side]:
        return self._our_step(), self._eager_step(with_torch_ao)

    def train_step_fp32(self) -> tuple[Side, Side]:
        return self._our_step("train.precision=float32"), self._eager_step(with_torch_ao)

    def train_step_modelopt(self) -> tuple[Side, Side]:
        mixed = self.job.device.type == "cuda"  # as ultralytics trains
        return self._our_step(), self._eager_step(with_ultralytics_qat, mixed)

    def float_step(self) -> tuple[Side, Side]:
        return self._our_step(), self._our_step("control=float_training")

    def score(self) -> tuple[Side, Side]:
        evaluator, network, head = self.job.evaluator, self.network, self.job.network_head
        reference: list[Record] = evaluator.detect(float_backend(self.job.source), "float")

        @without_collecting()
        def ours() -> None:
            evaluator.score(
                evaluator.detect(in_pytorch(network, head), "ours"), reference
            ).summary()

        def peer() -> float:
            with self._built(simulators=1) as session:
                detect = partial(evaluator.detect, in_simulator(session, head), "peer")
                return seconds(lambda: score_with_pycocotools(evaluator, detect(), reference))

        return partial(seconds, ours), peer

    def simulate(self) -> tuple[Side, Side]:
        evaluator = replace(self.job.evaluator, samples=self.job.splits.scored[:SIMULATED_IMAGES])

        def with_simulators(count: int) -> float:
            with self._built(count) as session:
                simulator = in_simulator(session, self.job.network_head)
                return seconds(lambda: evaluator.detect(simulator, "simulate"))

        ours = simulators_for(len(evaluator.samples))
        return partial(with_simulators, ours), partial(with_simulators, 1)

    def calibrate(self, *overrides: str) -> tuple[Side, Side]:
        job, onnx, calibrated = self._job(*overrides), self.folder / "float.onnx", self.onnx
        write_onnx(job.detector.network, job.network_head, onnx)

        def peer() -> float:
            """The toolkit calibrates only as part of a build, so a build without is taken off."""
            with_calibration = self._build_seconds(onnx, BuildSettings("normal"))
            return with_calibration - self._build_seconds(calibrated, BuildSettings())

        return partial(seconds, lambda: calibrate_network(prepared_network(job), job)), peer

    def calibrate_minmax(self) -> tuple[Side, Side]:
        return self.calibrate("calibration.method=minmax", "calibration.rounding=nearest")

    def experiment(self) -> tuple[Side, Side]:
        overrides, onnx = [*EXPERIMENT, *self.overrides], self.onnx
        toolkit_version(self.job.config.rknn, self.folder / "log")  # installs it

        def ours() -> float:
            run = Path(tempfile.mkdtemp(dir=self.folder))
            sweep = "-m", f"train.lr={','.join(RATES)}", f"hydra.sweep.dir={run / 'sweep'}"
            command = [sys.executable, str(TRAIN_PY), *sweep, *overrides]
            cold = os.environ | cold_caches(run / "cache") | {"WANDB_MODE": "offline"}
            return seconds(lambda: subprocess.run(command, env=cold, stdout=2, check=True))

        def peer() -> None:
            jobs = [load_job(config_from(*overrides, f"train.lr={rate}")) for rate in RATES]
            plain_sweep(jobs, onnx, self.folder)

        return ours, partial(seconds, peer)

    @cached_property
    def job(self) -> Job:
        return self._job()

    @cached_property
    def network(self) -> Network:
        (network := prepared_network(self.job)).load_state_dict(calibrated_state(self.job))
        return network

    @cached_property
    def onnx(self) -> Path:
        write_onnx(self.network, self.job.network_head, path := self.folder / "model.onnx")
        return path

    def _job(self, *more: str) -> Job:
        return load_job(config_from(*self.overrides, *more))

    def _our_step(self, *overrides: str) -> Side:
        job = self._job("data.holdout=0", *overrides)

        def step() -> float:
            clock, path = StepClock(), Path(tempfile.mkdtemp(dir=self.folder), "checkpoint.ckpt")
            train_network(job, RunCheckpoint(path, {}), callbacks=[clock])
            return (clock.ends[-1] - clock.ends[WARM_STEPS - 1]) / TIMED_STEPS

        return step

    def _eager_step(self, student: Callable[[Job], object], mixed: bool = False) -> Side:
        job = self._job("data.holdout=0")
        least = job.config.train.batch_size * (WARM_STEPS + TIMED_STEPS)
        if len(job.splits.train) < least:
            sys.exit(f"Timing a step takes {least} training images or more.")

        def step() -> float:
            trainer = EagerTrainer(job, student(job), mixed)
            trainer.train(islice(batches := trainer.batches(), WARM_STEPS))
            return seconds(lambda: trainer.train(islice(batches, TIMED_STEPS))) / TIMED_STEPS

        return step

    @contextmanager
    def _built(self, simulators: int) -> Iterator[Session]:
        with toolkit_session(self.job.config.rknn, self.folder / "log", simulators) as session:
            session.build(self.onnx, self.folder / "model.rknn", BuildSettings())
            yield session

    def _build_seconds(self, onnx: Path, settings: BuildSettings) -> float:
        output, images = self.folder / "model.rknn", self.job.calibration_images()
        with toolkit_session(self.job.config.rknn, self.folder / "log") as session:
            return seconds(lambda: session.build(onnx, output, settings, images))


NAMES = ["train_step", "train_step_fp32", "float_step", "score", "simulate", "calibrate"]
NAMES += ["calibrate_minmax", "experiment"]
if find_spec("modelopt"):
    NAMES.append("train_step_modelopt")


def cold_caches(folder: Path) -> dict[str, str]:
    """Empty of measurements and kernels. Downloads and the toolkit's environment stay."""
    folder.mkdir()
    for entry in cache_root().iterdir():
        if entry.name not in ("baselines", "calibrations"):
            (folder / entry.name).symlink_to(entry)
    # PyTorch keeps its precompiled headers in TMPDIR.
    return dict.fromkeys(["RKQAT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], str(folder))


def with_peak_memory(side: Side) -> tuple[float, float]:
    """The side's seconds, and the most GB that this process and its children held."""
    process, done = psutil.Process(), threading.Event()
    peaks: list[float] = []

    def sample() -> None:
        while not peaks or not done.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peaks.append(sum(each.memory_info().rss for each in family) / 1e9)

    ctypes.CDLL(None).malloc_trim(0)  # or the other side's freed memory would count
    (sampler := threading.Thread(target=sample)).start()
    try:
        return side(), max(peaks)
    finally:
        done.set()
        sampler.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for train.py")
    parser.add_argument("--only", action="append", choices=NAMES, help="may be repeated")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, metavar="PATH")
    arguments = parser.parse_args()

    keep_freed_memory()
    results = {}
    print(f"{'':<20}{'ours, s':>9}{'peer, s':>9}{'ratio':>7}{'ours, GB':>10}{'peer, GB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        cases = Cases([*arguments.overrides, f"run.device={arguments.device}"], Path(folder))
        for name in arguments.only or NAMES:
            sides = getattr(cases, name)()
            rounds = [[*map(with_peak_memory, sides)] for _ in range(arguments.repeats)]
            ours, peer = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
            peaks = "".join(f"{max(each[side][1] for each in rounds):10.1f}" for side in (0, 1))
            print(f"{name:<20}{ours:9.3f}{peer:9.3f}{peer / ours:7.2f}{peaks}", flush=True)
            results[name] = {"ours": ours, "peer": peer, "ratio": peer / ours}
            if arguments.json:
                write_json(arguments.json, results, indent=2)


if __name__ == "__main__":
    main()
