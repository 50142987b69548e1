"""When to save and when to stop: a scheduler's signals, and the clock."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import imagenet_ranks as ranks

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


def block_stop_signals(_worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """A signal that arrives meanwhile is delayed, and not lost."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Watch:
    """Only takes note of a signal. The ranks act on it together, between two steps."""

    def __init__(self, checkpoint_minutes: float) -> None:
        self.received = 0  # the signal's number
        self.interval = 60 * checkpoint_minutes
        self.restart_clock()

    def restart_clock(self) -> None:
        self.next_save = monotonic() + self.interval

    def poll(self) -> tuple[int, bool]:
        """The signal that any rank has received, or 0, and whether a timed save is due."""
        received, is_due = ranks.highest(self.received, int(monotonic() >= self.next_save))
        return received, bool(is_due)

    def note(self, number: int, _frame: object) -> None:
        self.received = number

    def __enter__(self) -> Watch:
        may_handle = threading.current_thread() is threading.main_thread()
        self.handlers = {n: signal.signal(n, self.note) for n in STOP_SIGNALS if may_handle}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
