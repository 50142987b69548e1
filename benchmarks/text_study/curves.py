"""Gathers the runs into curves of loss against learning rate."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import mean
from typing import NamedTuple

from .plan import Sweep
from .runs import Runs

TITLES = {"transformer": "Transformer", "experts": "Mixture of experts", "lora": "LoRA"}
NOISE_STAGES = ("after the warm-up", "at the end")


class Point(NamedTuple):
    lr: float
    losses: list[float]  # one for each seed; infinite for a run that diverged

    @property
    def loss(self) -> float:
        return mean(self.losses)


def curve(runs: Runs, sweep: Sweep, optimizer: str) -> list[Point]:
    losses = defaultdict(list)
    for case, outcome in runs.items():
        if case.optimizer == optimizer and sweep.includes(case):
            losses[case.lr].append(math.inf if outcome.loss is None else outcome.loss)
    return [Point(*item) for item in sorted(losses.items())]


def best(points: list[Point]) -> Point:
    return min(points, key=lambda point: point.loss)


def noise_scales(runs: Runs, optimizer: str, stage: str) -> list[float]:
    """One for each seed that had an estimate at that stage."""
    scales = (
        outcome.noise_scales[NOISE_STAGES.index(stage)]
        for case, outcome in runs.items()
        if case.optimizer == optimizer and case.measure_noise
    )
    return [scale for scale in scales if scale is not None]
