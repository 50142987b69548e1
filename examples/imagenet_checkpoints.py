"""Saves a run between any two steps, and puts it back."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import imagenet_ranks as ranks
import torch
from torch import Tensor


@dataclass
class Position:
    """How far a run has come. An epoch is finished only once it has been validated."""

    passes: int  # micro-batches in a step, over all ranks
    epoch: int = 0
    step: int = 0
    # The rest describes the unfinished epoch on this rank.
    loss_sum: Tensor = field(default_factory=lambda: torch.zeros(1, device=ranks.DEVICE))
    seconds: float = 0.0
    waited: float = 0.0
    generators: dict[str, Tensor] = field(default_factory=dict)  # dropout draws from them

    def next_epoch(self) -> Position:
        return Position(self.passes, self.epoch + 1, self.step)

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


def save(path: Path, settings: dict[str, Any], parts: dict[str, Any], position: Position) -> None:
    """Every rank calls it, and returns once the file is in place."""
    shares = ranks.gather((position.loss_sum.item(), position.generators))
    if ranks.RANK == 0:
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        checkpoint |= {"epoch": position.epoch, "step": position.step, "settings": settings}
        checkpoint["unfinished_epoch"] = {
            "passes": position.passes,
            "seconds": position.seconds,
            "waited": position.waited,
            "ranks": shares,
        }
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    ranks.highest(0)  # torchrun would end rank 0 in mid-write if another rank left first


def load(path: Path, settings: dict[str, Any], parts: dict[str, Any], passes: int) -> Position:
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
    epoch = checkpoint["epoch"]
    if "unfinished_epoch" not in checkpoint:  # version 0.1.0 saved only between epochs
        return Position(passes, epoch, epoch * settings["steps_per_epoch"])

    unfinished = checkpoint["unfinished_epoch"]
    position = Position(passes, epoch, checkpoint["step"])
    position.seconds, position.waited = unfinished["seconds"], unfinished["waited"]
    if len(shares := unfinished["ranks"]) == ranks.COUNT:
        loss_sum, position.generators = shares[ranks.RANK]
    else:
        loss_sum = sum(loss for loss, _ in shares) / ranks.COUNT
    position.loss_sum += loss_sum * (passes / unfinished["passes"])
    return position


def rewind_log(path: Path, step: int) -> None:
    """Drops what a killed run logged after its last checkpoint."""
    with path.open("a+b") as file:
        file.seek(0)
        offset = end = 0
        for line in file:
            offset += len(line)
            with suppress(ValueError):  # a power cut can leave a line of anything
                if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                    end = offset
        file.truncate(end)
