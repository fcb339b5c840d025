"""The child process that holds rknn-toolkit2. It runs in the toolkit's environment, without rkqat.

Usage: worker.py SOCKET_FD[,SOCKET_FD ...] [TOOLKIT_FOLDER]. Each request is a JSON message
and gets one back; images and outputs follow their message as raw bytes. The first socket takes the
build; each further one is then served by a fork that simulates the same model.
"""

import ctypes
import json
import os
import signal
import sys
import traceback
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, connections: "list[Connection]") -> None:
        self.connection, *self.for_forks = connections
        self.rknn: Any = None

    def serve(self) -> None:
        while True:
            try:
                request = json.loads(self.connection.recv_bytes())
            except (EOFError, ConnectionError):
                return
            try:
                reply, payloads = getattr(self, request.pop("action"))(**request)
            except Exception as error:
                traceback.print_exc()
                last_line = (str(error).strip().splitlines() or [type(error).__name__])[-1]
                reply, payloads = {"error": last_line}, []
            # The client reads the compiler's layer table from the log once it has the reply.
            _flush()
            self.connection.send_bytes(json.dumps(reply).encode())
            for payload in payloads:
                self.connection.send_bytes(payload)

    def configure(self, options: dict) -> tuple[dict, list]:
        from rknn.api import RKNN

        self.rknn = RKNN(verbose=True)
        _require("config", self.rknn.config(**options))
        return {"version": metadata.version("rknn-toolkit2")}, []

    def build(self, onnx: str, output: str, dataset: "str | None") -> tuple[dict, list]:
        _require("load_onnx", self.rknn.load_onnx(onnx))
        _require("build", self.rknn.build(do_quantization=dataset is not None, dataset=dataset))
        _require("export_rknn", self.rknn.export_rknn(output))
        self._fork()
        _require("init_runtime", self.rknn.init_runtime())
        return {}, []

    def _fork(self) -> None:
        """Only a process that holds the built model can simulate it, and it uses one core."""
        _flush()
        while self.for_forks:
            connection = self.for_forks.pop()
            if os.fork() == 0:
                _end_with_parent()
                for other in (self.connection, *self.for_forks):
                    other.close()
                self.connection = connection
                return
            connection.close()

    def simulate(self, shape: list) -> tuple[dict, list]:
        import numpy as np

        image = np.frombuffer(self.connection.recv_bytes(), np.uint8).reshape(1, *shape)
        outputs = self.rknn.inference([image.copy()], data_format=["nhwc"])
        shapes = [output.shape[1:] for output in outputs]
        return {"shapes": shapes}, [output.astype(np.float32).tobytes() for output in outputs]


def _end_with_parent() -> None:
    """Even if that is killed in the middle of a build that takes hours."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _flush() -> None:
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)


def _require(step: str, status: "int | None") -> None:
    if status:
        raise RuntimeError(f"{step} returned {status}")


if __name__ == "__main__":
    _end_with_parent()
    sys.path += sys.argv[2:]
    Worker([Connection(int(fd)) for fd in sys.argv[1].split(",")]).serve()
