"""Builds and simulates models through a worker process, which may crash, hang or exit."""

import json
import os
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rkqat.config import Algorithm, RknnConfig
from rkqat.errors import RkqatError
from rkqat.processes import process_group
from rkqat.progress import progress_bar
from rkqat.storage import replacing
from rkqat.toolkit.environment import installed_toolkit
from rkqat.toolkit.layers import Layer, read_layer_table

WORKER = Path(__file__).with_name("worker.py")
IMAGES_PER_SIMULATOR, MOST_SIMULATORS = 8, 8
EXIT_WAIT_S = 5
LITTLE_ROOM_BYTES = 50 << 20
_versions: dict[RknnConfig, str] = {}
"""So that a sweep asks once."""


@dataclass(frozen=True)
class BuildSettings:
    algorithm: Algorithm | None = None
    """How the toolkit chooses the scales. None if the ONNX file carries them, or is FP16."""
    per_channel_weights: bool = True


def toolkit_version(config: RknnConfig, log: Path) -> str:
    """Starts the toolkit and has it accept the target, so it fails here if it is to fail."""
    if config not in _versions:
        with toolkit_session(config, log) as session:
            _versions[config] = session.configure(BuildSettings())
    return _versions[config]


def simulators_for(images: int) -> int:
    """How many processes repay their start on this many images."""
    return max(min(os.process_cpu_count() or 1, images // IMAGES_PER_SIMULATOR, MOST_SIMULATORS), 1)


@contextmanager
def toolkit_session(config: RknnConfig, log: Path, simulators: int = 1) -> Iterator[Session]:
    """A worker for one model: only the process that built it, or its forks, can simulate it."""
    python, *folder = [config.python] if config.python else installed_toolkit(config.version)
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # The toolkit writes into its working directory and TMPDIR.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rkqat-"))
        output = stack.enter_context(log.open("wb"))
        pipes = [[*map(stack.enter_context, Pipe())] for _ in range(simulators)]
        descriptors = [theirs.fileno() for _, theirs in pipes]
        try:
            worker = process_group(
                [python, "-I", WORKER, ",".join(map(str, descriptors)), *folder],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env=_environment(scratch),
                pass_fds=descriptors,
            )
            process = stack.enter_context(worker)
        except OSError as error:
            raise RkqatError(f"Could not start the toolkit's Python {python}: {error}") from error
        for _, theirs in pipes:
            theirs.close()
        yield Session(config, process, [ours for ours, _ in pipes], Path(scratch), log)


def _environment(scratch: str) -> dict[str, str]:
    """Without W&B's key, which the toolkit's log must never show."""
    shared = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    return shared | {"TMPDIR": scratch, "ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Session:
    config: RknnConfig
    process: subprocess.Popen
    connections: list[Connection]
    """To the worker, and to each fork that it makes once it has built."""
    scratch: Path
    log: Path

    def build(
        self,
        onnx: Path,
        output: Path,
        settings: BuildSettings,
        calibration: Iterable[np.ndarray] = (),
    ) -> list[Layer]:
        self.configure(settings)
        dataset = self._write_dataset(calibration) if settings.algorithm else None
        with replacing(output.absolute()) as unfinished:
            files = {"onnx": str(onnx.absolute()), "output": str(unfinished), "dataset": dataset}
            self._send(self.connections[0], "build", **files)
            for connection in self.connections:
                self._receive(connection, f"build {output.name}")
            try:
                return read_layer_table(self.log)
            except RkqatError as error:
                raise self._failure("printed no readable layer table") from error

    def simulate(self, images: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Each image's outputs, in order. Later images are simulated while the caller uses them."""
        busy: deque[Connection] = deque()
        for connection, image in zip(cycle(self.connections), images):
            outputs = self._receive_outputs(busy.popleft()) if connection in busy else None
            self._send(connection, "simulate", image.tobytes(), shape=image.shape)
            busy.append(connection)
            if outputs is not None:
                yield outputs
        yield from map(self._receive_outputs, busy)

    def configure(self, settings: BuildSettings) -> str:
        """Returns the toolkit's version."""
        options: dict[str, Any] = {
            "mean_values": [[0, 0, 0]],
            "std_values": [[255, 255, 255]],
            "target_platform": self.config.target,
            "optimization_level": self.config.optimization_level,
        }
        if settings.algorithm:
            options["quantized_algorithm"] = settings.algorithm
            options["quantized_method"] = "channel" if settings.per_channel_weights else "layer"
        else:
            # This rule leaves convolutions in FP16 when the graph carries its own scales.
            options["disable_rules"] = ["fuse_concat_conv"]
        self._send(self.connections[0], "configure", options=options)
        return self._receive(self.connections[0], "start the toolkit")["version"]

    def _write_dataset(self, images: Iterable[np.ndarray]) -> str:
        # Names of our own: the toolkit splits its list at spaces.
        names = []
        for index, image in enumerate(images):
            names.append(f"{index}.png")
            Image.fromarray(image).save(self.scratch / names[-1], compress_level=0)
        (self.scratch / "dataset.txt").write_text("\n".join(names))
        return "dataset.txt"

    def _send(
        self, connection: Connection, action: str, *payloads: bytes, **arguments: Any
    ) -> None:
        with self._while_alive():
            for message in (json.dumps({"action": action, **arguments}).encode(), *payloads):
                connection.send_bytes(message)

    def _receive(self, connection: Connection, label: str | None = None) -> dict[str, Any]:
        with self._while_alive(), progress_bar(label, unit="tick") as bar:
            waited = 0
            while not connection.poll(1):
                waited += 1
                bar.update()
                if waited >= self.config.timeout_s:
                    raise self._failure(f"gave no answer in {waited} s (rknn.timeout_s)")
            reply = json.loads(connection.recv_bytes())
        if "error" in reply:
            raise self._failure(f"failed: {reply['error']}")
        return reply

    def _receive_outputs(self, connection: Connection) -> list[np.ndarray]:
        shapes = self._receive(connection)["shapes"]
        with self._while_alive():
            return [
                np.frombuffer(connection.recv_bytes(), np.float32).reshape(shape)
                for shape in shapes
            ]

    @contextmanager
    def _while_alive(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            try:
                what = f"ended with status {self.process.wait(EXIT_WAIT_S)}"
            except subprocess.TimeoutExpired:
                what = "lost one of its simulator processes"
            raise self._failure(what) from error

    def _failure(self, what: str) -> RkqatError:
        folders = self.scratch, self.log.parent
        full = [each for each in folders if shutil.disk_usage(each).free < LITTLE_ROOM_BYTES]
        cause = f" The disk that holds {full[0]} is full." if full else ""
        return RkqatError(f"The toolkit {what.rstrip('.!')}.{cause} Its log is {self.log}")
