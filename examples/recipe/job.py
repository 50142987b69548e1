"""A run as a cluster's job: when to save and to stop, its checkpoint, and its logs."""

from __future__ import annotations

import codecs
import fcntl
import io
import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO

import torch
from torch import Tensor

from . import ranks

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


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


@dataclass
class Position:
    """How far a run has come. An epoch is finished only once it has been validated."""

    passes: int  # micro-batches in a step, over all ranks
    images: str  # the fingerprint of the training set, on which an epoch's order depends
    epoch: int = 0
    step: int = 0
    # The rest describes the unfinished epoch on this rank.
    loss_sum: Tensor = field(default_factory=lambda: torch.zeros(1, device=ranks.DEVICE))
    seconds: float = 0.0
    waited: float = 0.0
    generators: dict[str, Tensor] = field(default_factory=dict)  # dropout draws from them

    def next_epoch(self) -> Position:
        return Position(self.passes, self.images, self.epoch + 1, self.step)

    def keep_generators(self) -> None:
        self.generators = {"cpu": torch.get_rng_state()}
        if ranks.DEVICE.type == "cuda":
            self.generators["cuda"] = torch.cuda.get_rng_state()

    def set_generators(self, seed: int, steps_into_epoch: int) -> None:
        # The step counts only if the ranks have changed, which leaves no states to restore.
        entropy = (seed, self.epoch, ranks.RANK, *([steps_into_epoch] if steps_into_epoch else []))
        torch.manual_seed(hash(entropy) % 2**32)
        if "cpu" in self.generators:
            torch.set_rng_state(self.generators["cpu"])
        if "cuda" in self.generators and ranks.DEVICE.type == "cuda":
            torch.cuda.set_rng_state(self.generators["cuda"])


def save_checkpoint(
    path: Path, settings: dict[str, Any], parts: dict[str, Any], position: Position
) -> None:
    """Every rank calls it, and returns once the file is in place."""
    shares = ranks.gather((position.loss_sum.item(), position.generators))
    with writing(path):
        if ranks.RANK == 0:
            checkpoint = {name: part.state_dict() for name, part in parts.items()}
            checkpoint |= {"epoch": position.epoch, "step": position.step, "settings": settings}
            checkpoint["unfinished_epoch"] = {
                "passes": position.passes,
                "images": position.images,
                "seconds": position.seconds,
                "waited": position.waited,
                "ranks": shares,
            }
            # Writing to a file itself, torch reports a full disk as "unexpected pos".
            torch.save(checkpoint, content := io.BytesIO())
            replace_file(path, content.getbuffer())


def load_checkpoint(
    path: Path, settings: dict[str, Any], parts: dict[str, Any], position: Position
) -> None:
    try:
        checkpoint = torch.load(path, map_location="cpu")
        saved = checkpoint["settings"]
    except Exception as error:  # a damaged pickle raises many kinds
        raise SystemExit(f"error: {path} is not a checkpoint of this script: {error!r}") from error
    # An option that is off is None, so it also matches a checkpoint from before it existed.
    if changed := [name for name in settings if saved.get(name) != settings[name]]:
        changes = (f"{name} was {saved.get(name)!s:.60}" for name in changed)
        raise SystemExit(
            f"error: {path} is from a run with other settings: {', '.join(changes)}. "
            "Repeat that run's options, or choose another --out"
        )
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    position.epoch, steps_per_epoch = checkpoint["epoch"], settings["steps_per_epoch"]
    position.step = checkpoint.get("step", position.epoch * steps_per_epoch)
    if "unfinished_epoch" not in checkpoint:  # version 0.1.0 saved only between epochs
        return

    unfinished = checkpoint["unfinished_epoch"]
    images = unfinished.get("images", position.images)  # version 0.2.0 did not save it
    if position.step % steps_per_epoch and images != position.images:
        raise SystemExit(
            f"error: {path} was saved in mid-epoch, and training images have since been added, "
            "removed, renamed or relabelled, so the epoch would repeat some and miss others. Undo "
            "that (with --skip-corrupt, an empty file can stand for a deleted one), or start a "
            "new run with this checkpoint as --weights"
        )
    position.seconds, position.waited = unfinished["seconds"], unfinished["waited"]
    if len(shares := unfinished["ranks"]) == ranks.COUNT:
        loss_sum, position.generators = shares[ranks.RANK]
    else:
        loss_sum = sum(loss for loss, _ in shares) / ranks.COUNT
    position.loss_sum += loss_sum * (position.passes / unfinished["passes"])


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Every rank enters, and none leaves before rank 0 is done. If that fails, all say why.

    torchrun would end rank 0 in mid-write if another rank left first.
    """
    problem = None
    try:
        yield
    except OSError as error:
        problem = f"error: cannot write {path}: {error.strerror or error}"
    if problem := ranks.gather(problem)[0]:
        raise SystemExit(problem)


def replace_file(path: Path, content: memoryview) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_folder_is_free(folder: Path, resume: bool) -> None:
    checkpoint, metrics = folder / "checkpoint.pt", folder / "metrics.jsonl"
    if checkpoint.exists():
        if not resume:
            raise SystemExit(f"error: {checkpoint} exists. Add --resume, or choose another --out")
    # A run that was killed just before its first save has logged one epoch.
    elif metrics.exists() and len(metrics.read_bytes().splitlines()) > (1 if resume else 0):
        raise SystemExit(
            f"error: {metrics} is from an earlier run, whose checkpoint.pt is gone. Put that "
            "back, delete the log, or choose another --out"
        )


class Logs:
    """The two logs in a run's folder. Rank 0 holds a lock on one, which keeps a second job out."""

    def __init__(self, folder: Path) -> None:
        self.metrics, self.norms = folder / "metrics.jsonl", folder / "norms.jsonl"
        self.file: BinaryIO | None = None  # closing any other handle on it would drop the lock

    def open(self, epochs_step: int, step: int) -> None:
        """Rewinds them to the last finished epoch and to the last step."""
        with writing(self.metrics):
            if ranks.RANK == 0:
                self.file = self.metrics.open("a+b", buffering=0)
                lock(self.file)
                rewind_log(self.file, epochs_step)
        with writing(self.norms):
            if ranks.RANK == 0:
                with self.norms.open("a+b") as file:
                    rewind_log(file, step)

    def add_epoch(self, metrics: dict[str, Any]) -> None:
        with writing(self.metrics):
            line = f"{json.dumps(metrics)}\n".encode()
            while self.file and line:  # a disk that is filling up takes only a part
                line = line[self.file.write(line) :]

    def close(self) -> None:
        if self.file:
            self.file.close()


def logged_steps(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The step of each line, and where the line ends. A power cut can leave any line unreadable."""
    file.seek(0)
    start = file.read(64).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\0")[0]
    if not b'{"'.startswith(start[:2]):  # it would seem to have no steps, and be emptied
        raise OSError("it has been saved in another format. Save it as JSON Lines in UTF-8")
    file.seek(0)
    end = 0
    for line in (line for part in file for line in part.splitlines(keepends=True)):
        end += len(line)
        with suppress(ValueError, LookupError, TypeError):
            yield int(json.loads(line)["step"]), end


def rewind_log(file: BinaryIO, step: int) -> None:
    """Drops what a killed run logged after its last checkpoint."""
    end = max((end for logged, end in logged_steps(file) if logged <= step), default=0)
    file.truncate(end)
    file.seek(max(end - 1, 0))
    if file.read(1) not in (b"", b"\n", b"\r"):  # an editor has taken the last line's end
        file.write(b"\n")


def lock(file: BinaryIO) -> None:
    """Unlike flock's, this lock does not live on in the loader's workers after a kill."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise OSError("another job is using it. Stop that one, or choose another --out") from None
    except OSError:
        pass  # some clusters' file systems have no locks
