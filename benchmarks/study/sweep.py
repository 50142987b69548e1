"""Trains every combination, and keeps the results as JSON Lines: a header, then a run to a line."""

from __future__ import annotations

import itertools
import json
import platform
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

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
    return [Run(**json.loads(line)) for line in path.read_text().splitlines()[1:]]


def header(settings: Settings) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    machine: dict[str, Any] = {
        "cpu": cpu[1] if cpu else platform.processor(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    return json.dumps({"settings": settings._asdict(), "machine": machine})


def start_or_resume(partial: Path, settings: Settings) -> list[Run]:
    text = partial.read_text() if partial.exists() else ""
    whole_lines = text[: text.rfind("\n") + 1] or header(settings) + "\n"
    if whole_lines.splitlines()[0] != header(settings):
        raise SystemExit(
            f"{partial} is an unfinished study with other settings or from another machine. "
            "Repeat the options in its first line, or delete it"
        )
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(whole_lines)
    return read_runs(partial)


def sweep(data: Data, settings: Settings, results: Path) -> None:
    """Replaces `results` only when complete. Until then the runs go to a file beside it."""
    partial = results.with_suffix(".partial")
    finished = {run[:4] for run in start_or_resume(partial, settings)}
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
        with partial.open("a") as file:
            print(json.dumps(run._asdict()), file=file)
    partial.replace(results)
