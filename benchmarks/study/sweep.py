"""Trains every combination of optimizer, batch size, learning rate and seed."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from ..journal import Journal, read_rows
from ..measure import cpu_name
from .training import CONTENDERS, Data, train


class Settings(NamedTuple):
    train_size: int = 49_152  # a multiple of each batch size, so that all see every image
    batch_sizes: tuple[int, ...] = (256, 2048, 8192)
    epochs: int = 12
    rates: int = 10
    seeds: int = 3


class Run(NamedTuple):
    optimizer: str
    batch_size: int
    lr: float
    seed: int
    validation: float
    test: float
    cpu_seconds: float


def read_runs(path: Path) -> list[Run]:
    return [Run(**row) for row in read_rows(path)]


def sweep(data: Data, settings: Settings, results: Path) -> None:
    machine = {"cpu": cpu_name(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    journal = Journal(results, {"settings": settings._asdict(), "machine": machine})
    finished = {run[:4] for run in read_runs(journal.path)}
    cases = [
        (name, batch_size, lr, seed)
        for seed, name in itertools.product(range(settings.seeds), CONTENDERS)
        for lr in CONTENDERS[name].rates(settings.rates)
        for batch_size in settings.batch_sizes
    ]
    remaining = [case for case in cases if case not in finished]
    for case in tqdm(remaining, initial=len(finished), total=len(cases), unit="run", smoothing=0):
        start = time.process_time()
        accuracies = train(data, *case, settings.epochs)
        run = Run(*case, *accuracies, round(time.process_time() - start, 2))
        journal.append(run._asdict())
    journal.finish()
