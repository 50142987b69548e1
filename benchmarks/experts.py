"""What it costs to give each expert in a stack its own trust ratio."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

import layerwise

from . import measure
from .models import make_params
from .results_file import Row

EXPERTS = 64


def experts(args: Namespace) -> Iterator[Row]:
    """64 experts in a stack beside the same tensors unsplit, and ten times the experts."""
    width = max(args.sizes(256), 16)  # a narrower tensor is not taken for a stack
    matrices = [(2 * width, width), (width, width)]

    def stacks(count: int) -> list:
        return make_params([(count, *matrix) for matrix in matrices], args.device)

    few, many = stacks(EXPERTS), stacks(10 * EXPERTS)
    cases = {
        "64 unsplit": (few, 1),
        "64 experts": (few, "stacks"),
        "640 unsplit": (many, 1),
        "640 experts": (many, "stacks"),
    }
    # At this rate the limit binds in every layer.
    steps = {
        name: layerwise.LARCAdamW(params, lr=0.1, split=split).step
        for name, (params, split) in cases.items()
    }
    timings = measure.interleave(steps, args.device, args.rounds)
    for name, timing in timings.items():
        count, kind = name.split()
        yield {
            "case": name,
            **timing.figures(),
            "over_unsplit": timing.ms / timings[f"{count} unsplit"].ms,
            "over_64": timing.ms / timings[f"64 {kind}"].ms,
        }
