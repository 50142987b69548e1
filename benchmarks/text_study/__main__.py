"""Trains three small language models with AdamW, LARCAdamW and LAMB, then tabulates and plots.

An interrupted study goes on where it stopped.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from .corpus import GCIDE
from .plan import PLAN, Plan
from .plots import save_plots
from .runner import run_study, use_one_core
from .runs import read_runs
from .tables import tables

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results" / "text-study.jsonl"


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.text_study", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, default=GCIDE, help="at least 3 MB of text, plain or gzipped")
    add("--pretrained", default="distilbert/distilgpt2", help="name or folder of a GPT-2 for LoRA")
    add("--results", type=Path, default=RESULTS)
    add("--images", type=Path, default=ROOT / "docs" / "images", help="folder for the plots")
    add("--report-only", action="store_true", help="use the results at hand, and train nothing")
    add("--seeds", type=int, default=3, help="how many")
    add("--workers", type=int, default=2, help="how many processes, of one thread each")
    args = parser.parse_args(argv)
    if min(args.seeds, args.workers) < 1:
        parser.error("--seeds and --workers must be at least 1")
    if args.report_only and not args.results.is_file():
        parser.error(f"there are no results at {args.results}: run without --report-only")
    if not args.report_only and not args.text.is_file():
        parser.error(f"there is no text at {args.text}: apt-get install dict-gcide, or pass --text")
    return args


def main(argv: list[str] | None = None, plan: Plan = PLAN) -> None:
    args = parse_arguments(argv)
    if not args.report_only:
        run_study(plan.cases(args.seeds), args.text, args.pretrained, args.workers, args.results)
    runs = read_runs(args.results)
    if missing := set(plan.cases(seeds=1)) - set(runs):
        raise SystemExit(f"{args.results} lacks {len(missing)} runs of the first seed")
    for title, table in tables(runs, plan).items():
        print(f"\n{title}\n\n{table}")
    save_plots(runs, plan, args.images)
    minutes = sum(outcome.cpu_seconds for outcome in runs.values()) / 60
    print(f"\n{len(runs)} runs, {minutes:.1f} CPU-minutes. Plots are in {args.images}")


if __name__ == "__main__":
    use_one_core()
    main()
