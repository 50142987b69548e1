"""Which runs the study makes. Every optimizer gets the same ones."""

from __future__ import annotations

import itertools
from typing import NamedTuple

OPTIMIZERS = ("AdamW", "LARCAdamW", "LAMB")
RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)


class Case(NamedTuple):
    model: str
    batch_size: int
    steps: int
    warm_up: bool
    measure_noise: bool
    optimizer: str
    lr: float
    seed: int


class Sweep(NamedTuple):
    model: str
    batch_size: int
    steps: int
    rates: tuple[float, ...]
    warm_up: bool = True
    measure_noise: bool = False

    def case(self, optimizer: str, lr: float, seed: int) -> Case:
        settings = (self.model, self.batch_size, self.steps, self.warm_up, self.measure_noise)
        return Case(*settings, optimizer, lr, seed)

    def includes(self, case: Case) -> bool:
        return case.lr in self.rates and case == self.case(case.optimizer, case.lr, case.seed)


class Plan(NamedTuple):
    by_model: tuple[Sweep, ...]
    by_batch_size: tuple[Sweep, ...]
    with_and_without_warm_up: tuple[Sweep, Sweep]
    noise: Sweep

    def cases(self, seeds: int) -> list[Case]:
        """Each once, and seed by seed, so that a study that is cut short has every curve."""
        sweeps = (*self.by_model, *self.by_batch_size, *self.with_and_without_warm_up, self.noise)
        cases = (
            sweep.case(optimizer, lr, seed)
            for seed, sweep, optimizer in itertools.product(range(seeds), sweeps, OPTIMIZERS)
            for lr in sweep.rates
        )
        return [*dict.fromkeys(cases)]


TRANSFORMER = Sweep("transformer", 16, 256, RATES)
PLAN = Plan(
    by_model=(TRANSFORMER, Sweep("experts", 16, 128, RATES), Sweep("lora", 2, 40, RATES)),
    by_batch_size=(
        Sweep("transformer", 4, 1024, RATES[:4]),
        TRANSFORMER,
        Sweep("transformer", 64, 64, RATES[1:6]),
        Sweep("transformer", 256, 16, RATES[1:6]),
    ),
    with_and_without_warm_up=(TRANSFORMER, TRANSFORMER._replace(rates=RATES[:5], warm_up=False)),
    noise=TRANSFORMER._replace(rates=(0.01,), measure_noise=True),
)
