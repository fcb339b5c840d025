"""One job on several devices. The run's process is rank 0, and starts the others to train.

Lightning's own launcher would run the whole command again in each rank, and with it a whole sweep.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import distributed

from rkqat.errors import RkqatError
from rkqat.job import Job
from rkqat.processes import process_group
from rkqat.storage import write_json

LONGEST_WAIT = timedelta(hours=2)  # for rank 0, which scores the holdout alone
EXIT_WAIT_S = 2


class Rank(LightningEnvironment):
    """Also keeps Lightning from reading its ranks from a Slurm job."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.number

    def node_rank(self) -> int:
        return 0


@contextmanager
def other_ranks(job: Job, checkpoint: Path) -> Iterator[None]:
    """They start from the checkpoint, as rank 0 does, and end with the block."""
    if job.config.run.devices == 1:
        yield
        return
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rkqat-")))
        write_json(meeting / "config.json", job.config.plain())
        logs = {
            n: checkpoint.parent / f"logs/rank{n}.log" for n in range(1, job.config.run.devices)
        }
        ranks = {n: stack.enter_context(_started(n, meeting, checkpoint, logs[n])) for n in logs}

        def check_alive() -> None:
            for number, process in ranks.items():
                if status := process.poll():
                    raise RkqatError(
                        f"Rank {number} ended with status {status}. Its log is {logs[number]}"
                    )

        # Joining the group would wait hours for a rank that failed to load.
        while not all((meeting / f"ready{number}").exists() for number in ranks):
            check_alive()
            time.sleep(0.05)
        try:
            with joined(job, 0, meeting):
                yield
        except RuntimeError:
            time.sleep(EXIT_WAIT_S)
            check_alive()
            raise


@contextmanager
def joined(job: Job, number: int, meeting: Path) -> Iterator[None]:
    """The ranks meet through a file and talk over loopback, so no port is open to the network."""
    devices, threads = job.config.run.devices, torch.get_num_threads()
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    (meeting / f"ready{number}").touch()
    backend = "nccl" if job.device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, (meeting / "store").as_uri(), LONGEST_WAIT, devices, number
    )
    torch.set_num_threads(max(threads // devices, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        distributed.destroy_process_group()


@contextmanager
def _started(number: int, meeting: Path, checkpoint: Path, log: Path) -> Iterator[subprocess.Popen]:
    log.parent.mkdir(exist_ok=True)
    task = json.dumps([number, str(meeting), str(checkpoint)])
    with (
        log.open("wb") as output,
        process_group(
            [sys.executable, "-P", "-m", "rkqat.training.other_rank", task],
            stdin=subprocess.PIPE,  # closes when this process dies, however it dies
            stdout=output,
            stderr=output,
        ) as process,
    ):
        yield process
