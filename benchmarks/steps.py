"""Whole steps beside the peers, and how they scale."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from . import contenders, measure
from .contenders import BASELINES, OURS, Contender
from .models import MODELS, Shapes, make_params, small_tensors

Row = dict[str, Any]


def _race(
    field: dict[str, Contender], shapes: Shapes, dtype: torch.dtype, args: Namespace
) -> Iterator[Row]:
    params = make_params(shapes, args.device, dtype)
    gradients = [param.grad for param in params]
    originals = [gradient.clone() for gradient in gradients]
    steps = {name: contender.make(params).step for name, contender in field.items()}
    # Some peers overwrite the gradients.
    timings = measure.interleave(
        steps, args.device, args.rounds, lambda: torch._foreach_copy_(gradients, originals)
    )
    elements = sum(param.numel() for param in params)
    for name, timing in timings.items():
        host_ms: float | None = timing.host_ms
        if args.device.type == "cpu":
            host_ms = measure.cpu_host_ms(steps[name]) if name in OURS else None
        floor_bytes = field[name].floor_bytes * elements
        yield {
            "optimizer": name,
            "ms": timing.ms,
            "spread": timing.spread,
            "over_torch_fused": timing.ms / timings[field[name].baseline].ms,
            "host_us_per_tensor": host_ms and 1e3 * host_ms / len(params),
            "floor_gb_per_s": floor_bytes / timing.ms / 1e6 if dtype is torch.float32 else None,
            "extra_mb": measure.peak_bytes(steps[name], args.device) / 1e6,
        }


def compare(args: Namespace) -> Iterator[Row]:
    """Every contender, on each model and dtype."""
    peers = contenders.peers(args.device) if args.peers else {}
    for model in args.models:
        for dtype in args.dtypes:
            # Compiling a graph of 1,000 tensors takes far too long.
            compiles = args.compile and dtype == "float32" and model != "small"
            field = OURS | BASELINES | peers | (contenders.COMPILED if compiles else {})
            rows = list(_race(field, MODELS[model](), getattr(torch, dtype), args))
            times = {row["optimizer"]: row["ms"] for row in rows}
            for name, row in zip(field, rows, strict=True):
                eager = [times[n] for n in peers if peers[n].baseline == field[name].baseline]
                speed_up = min(eager) / row["ms"] if eager and name in OURS else None
                yield {"model": model, "dtype": dtype, **row, "speed_up_over_eager": speed_up}


def scaling(args: Namespace) -> Iterator[Row]:
    """Up to ten times the tensors, and ten times the elements."""
    problems = [("tensors", factor, small_tensors(1000 * factor)) for factor in (1, 3, 10)]
    problems += [("elements", factor, [(factor * 200_000,)] * 100) for factor in (1, 3, 10)]
    field = {name: OURS[name] for name in ("layerwise LARC(AdamW)", "layerwise LARS")} | BASELINES
    for grown, factor, shapes in problems:
        for row in _race(field, shapes, torch.float32, args):
            figures = {key: row[key] for key in ("optimizer", "ms", "spread")}
            yield {"grown": grown, "factor": factor, **figures, "ms_per_unit": row["ms"] / factor}
