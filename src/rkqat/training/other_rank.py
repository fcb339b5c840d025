"""The program of each rank but the first. It trains, and writes nothing."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import torch

from rkqat.config import parse_config
from rkqat.job import load_job
from rkqat.memory import keep_freed_memory
from rkqat.storage import read_json
from rkqat.training.checkpoint import RunCheckpoint
from rkqat.training.fit import fit, steps_done
from rkqat.training.module import QatModule
from rkqat.training.preparing import prepared_network
from rkqat.training.ranks import joined
from rkqat.training.signals import ENDING


def main(number: int, meeting: str, path: str) -> None:
    for each in ENDING:
        signal.signal(each, signal.SIG_IGN)  # rank 0 decides when to stop
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    keep_freed_memory()
    config = parse_config(read_json(Path(meeting, "config.json")))
    if config.run.device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(number)
    job, checkpoint = load_job(config), RunCheckpoint(Path(path), {})
    module, stored = QatModule(prepared_network(job), job), checkpoint.read()
    assert stored is not None
    module.load_state_dict(stored["state_dict"])
    with joined(job, number, Path(meeting)):
        fit(module, checkpoint, steps_done(stored) > 0, rank=number)


def _end_with_rank_0() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
