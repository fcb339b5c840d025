"""Holds back the signals that end a run until its step is finished and saved."""

import logging
import signal
import threading
from types import FrameType

log = logging.getLogger(__name__)
# submitit announces Slurm's time limit and pre-emption with SIGUSR2.
ENDING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)
]
LOADER_GRACE_S = 60


class HeldSignals:
    """Make it before Lightning sets its own handlers, which would end without saving."""

    def __init__(self) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        found = {each: signal.getsignal(each) for each in ENDING if on_main_thread}
        # None stands for a handler that Python did not set, and could not put back.
        self.handlers = {each: kept for each, kept in found.items() if kept is not None}
        self.held: list[int] = []

    def hold(self) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler if handler == signal.SIG_IGN else self._receive)

    def release(self) -> None:
        """Gives each held signal to the handler that it was meant for."""
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        while self.held:
            signal.raise_signal(self.held.pop(0))

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.held:
            self.release()
        else:
            self.held.append(number)
            log.info("Stopping once this step is saved. Ctrl-C twice stops at once.")


def outlast_the_signal(worker: int) -> None:
    """For data loaders: a signal to the whole job would kill them before the step is saved."""
    for number in ENDING:
        signal.signal(number, lambda *_: signal.alarm(LOADER_GRACE_S))
