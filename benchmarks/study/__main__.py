"""Sweeps optimizers, batch sizes and learning rates on Fashion-MNIST, then tabulates and plots.

An interrupted study goes on where it stopped.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch

from . import fashion_mnist, report
from .sweep import Settings, read_runs, sweep
from .training import RATE_FACTOR, prepare

ROOT = Path(__file__).parents[2]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help=fashion_mnist.DATA_HELP)
    add("--results", type=Path, default=ROOT / "benchmarks" / "results" / "study.jsonl")
    add("--images", type=Path, default=ROOT / "docs" / "images", help="folder for the plots")
    add("--report-only", action="store_true", help="use the results at hand, and train nothing")
    add("--train-size", type=positive, help="the rest of the training set is for validation")
    add("--batch-sizes", type=positive, nargs="+")
    add("--epochs", type=positive)
    add("--rates", type=positive, help=f"how many, each {RATE_FACTOR} times the last")
    add("--seeds", type=positive, help="how many")
    parser.set_defaults(**Settings()._asdict())
    args = parser.parse_args(argv)
    args.batch_sizes = tuple(sorted(set(args.batch_sizes)))
    for size in args.batch_sizes:
        if size < 2 or args.train_size % size:
            parser.error(f"batch size {size} must be above 1 and divide {args.train_size} images")
    if args.report_only and not args.results.is_file():
        parser.error(f"there are no results at {args.results}: run without --report-only")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if not args.report_only:
        train, test = fashion_mnist.load(args.data)
        if args.train_size >= len(train.labels):
            raise SystemExit(f"--train-size must leave some of {len(train.labels)} to validate on")
        settings = Settings(*(getattr(args, name) for name in Settings._fields))
        sweep(prepare(train, test, args.train_size), settings, args.results)

    runs = read_runs(args.results)
    curves = report.curves_of(runs)
    for title, table in report.tables(curves).items():
        print(f"\n{title}\n\n{table}")
    args.images.mkdir(parents=True, exist_ok=True)
    report.plot_learning_rates(curves, args.images / "accuracy-by-learning-rate.png")
    report.plot_batch_sizes(curves, args.images / "accuracy-by-batch-size.png")
    minutes = sum(run.cpu_seconds for run in runs) / 60
    print(f"\n{len(runs)} runs, {minutes:.1f} CPU-minutes. Plots are in {args.images}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # so that the results do not depend on the number of cores
    torch.set_flush_denormal(True)  # diverged runs would otherwise crawl
    main()
