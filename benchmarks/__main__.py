"""Runs benchmark suites, prints their tables, and saves each as JSON with hardware and versions."""

from __future__ import annotations

import argparse
import gc
import json
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from . import features, measure, steps, tuning
from .models import MODELS
from .steps import Row

SUITES = {
    suite.__name__: suite
    for suite in (
        steps.compare,
        steps.scaling,
        features.precision,
        features.scaler,
        features.monitor,
        features.rowwise,
        features.backward,
        features.replanning,
        tuning.tuning,
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="suites:\n" + "\n".join(f"  {n:<10} {s.__doc__}" for n, s in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all for the device")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which is slow")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    args = parser.parse_args()
    available = [name for name in SUITES if name != "tuning" or args.device == "cuda"]
    if unknown := set(args.suites) - set(available):
        parser.error(f"no suite {min(unknown)!r} on {args.device}: choose from {available}")
    args.suites = args.suites or available
    args.device = torch.device(args.device)
    return args


def machine(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    wanted = re.compile(r"torch|numpy|timm|pytorch.optimizer|apex|cupy.*")
    return {
        "cpu": model[1] if model else platform.processor(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if device.type == "cuda" else None,
        "bandwidth_gb_per_s": round(measure.bandwidth(device), 1),
        "python": platform.python_version(),
        **{d.name: d.version for d in metadata.distributions() if wanted.fullmatch(d.name)},
    }


def rounded(row: Row) -> Row:
    return {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}


def table(rows: list[Row]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [keys, *([str(row[k]) if row.get(k) is not None else "" for k in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def main() -> None:
    args = parse_arguments()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each memory reading logs two lines
    torch.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    header = {"machine": machine(args.device), "rounds": args.rounds}
    print(header["machine"])
    for name in args.suites:
        print(f"\n{name}: {SUITES[name].__doc__}", flush=True)
        rows = [rounded(row) for row in SUITES[name](args)]
        print(table(rows))
        sys.stdout.flush()
        lines = ",\n".join(map(json.dumps, rows))  # a row to a line, for readable diffs
        text = f'{json.dumps(header)[:-1]},\n"rows": [\n{lines}\n]}}\n'
        (args.out / f"{args.device.type}-{name}.json").write_text(text)
        torch.compiler.reset()  # its caches hold gigabytes of state
        gc.collect()


if __name__ == "__main__":
    main()
