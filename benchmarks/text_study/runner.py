"""Makes the runs that are still missing, in one process or several."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import torch
from tqdm import tqdm

from ..journal import Journal
from .corpus import read_passages
from .plan import Case
from .runs import read_runs
from .tasks import Task, load_task
from .training import Outcome, train


def use_one_core() -> None:
    torch.set_num_threads(1)  # so that the results do not depend on the number of cores
    torch.set_flush_denormal(True)  # diverged runs would otherwise crawl


@cache
def cached_task(model: str, text: Path, pretrained: str) -> Task:
    return load_task(model, read_passages(text), pretrained)


def run_case(text: Path, pretrained: str, case: Case) -> tuple[Case, Outcome]:
    return case, train(cached_task(case.model, text, pretrained), case)


def outcomes(
    cases: list[Case], text: Path, pretrained: str, workers: int
) -> Iterator[tuple[Case, Outcome]]:
    run = partial(run_case, text, pretrained)
    if workers == 1:
        yield from map(run, cases)
        return
    with multiprocessing.get_context("spawn").Pool(workers, use_one_core) as pool:
        yield from pool.imap(run, cases)


def run_study(cases: list[Case], text: Path, pretrained: str, workers: int, results: Path) -> None:
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    journal = Journal(results, {"text": text.name, "pretrained": pretrained, **versions})
    finished = read_runs(journal.path)
    missing = [case for case in cases if case not in finished]
    runs = outcomes(missing, text, pretrained, workers)
    done = len(cases) - len(missing)
    for case, outcome in tqdm(runs, initial=done, total=len(cases), unit="run", smoothing=0):
        journal.append({**case._asdict(), **outcome._asdict()})
    journal.finish()
