"""What loss scaling, 16-bit weights, monitors, row-wise groups and backward steps cost or save."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

import layerwise

from . import measure
from .contenders import ADAM, FUSED, LARC_ADAMW, LARS, OURS
from .measure import against_first
from .models import main_models, make_params
from .results_file import Row


def precision(args: Namespace) -> Iterator[Row]:
    """16-bit steps beside float32 ones on ResNet-50, and the state that each keeps."""
    dtypes = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
    for name in ("layerwise AdamW", "layerwise LAMB", LARS):
        optimizers = {
            key: OURS[name].make(make_params(args.sizes.model("resnet50"), args.device, dtype))
            for key, dtype in dtypes.items()
        }
        steps = {key: optimizer.step for key, optimizer in optimizers.items()}
        for row in against_first(steps, args.device, args.rounds):
            state = optimizers[row["case"]].state
            stored = sum(value.nbytes for entries in state.values() for value in entries.values())
            per_parameter = stored / sum(param.numel() for param in state)
            yield {"optimizer": name, **row, "state_bytes_per_parameter": per_parameter}


def scaler(args: Namespace) -> Iterator[Row]:
    """A LAMB step on ResNet-50, with each loss scaler's step() and update()."""
    params = make_params(args.sizes.model("resnet50"), args.device)
    gradients = [param.grad for param in params]
    scaled = [gradient * 1024 for gradient in gradients]

    def scaled_step(loss_scaler: Any, **options: bool) -> measure.Action:
        optimizer = layerwise.LAMB(params, **ADAM, **FUSED, **options)
        loss_scaler.scale(torch.ones((), device=args.device))
        return lambda: (loss_scaler.step(optimizer), loss_scaler.update())

    grad_scaler = partial(torch.amp.GradScaler, args.device.type, 1024.0)
    actions = {
        "no scaler": layerwise.LAMB(params, **ADAM, **FUSED).step,
        "LossScaler": scaled_step(layerwise.LossScaler(1024.0)),
        "LossScaler, statistics": scaled_step(layerwise.LossScaler(1024.0, policy="statistics")),
        "GradScaler": scaled_step(grad_scaler()),
        "GradScaler, fused_unscale": scaled_step(grad_scaler(), fused_unscale=True),
    }
    yield from against_first(
        actions, args.device, args.rounds, partial(torch._foreach_copy_, gradients, scaled)
    )


def monitor(args: Namespace) -> Iterator[Row]:
    """Steps with a NormMonitor that keeps peaks and writes JSON Lines."""
    # A median of single steps would leave out the few that fold the peaks or take a sample. So
    # each round is a whole period, and there are fewer of them.
    period, rounds = args.sizes(100), max(args.rounds // 10, 3)
    for model, name in product(main_models(args.models), (LARC_ADAMW, LARS)):
        params = make_params(args.sizes.model(model), args.device)
        cases = {case: OURS[name].make(params) for case in ("none", "every=100", "every=1")}
        steps = {case: optimizer.step for case, optimizer in cases.items()}
        with (
            tempfile.TemporaryDirectory() as folder,
            layerwise.NormMonitor(cases["every=100"], Path(folder, "a"), every=period),
            layerwise.NormMonitor(cases["every=1"], Path(folder, "b"), every=1),
        ):
            for row in against_first(steps, args.device, rounds, turns=period):
                yield {"model": model, "optimizer": name, **row}


def rowwise(args: Namespace) -> Iterator[Row]:
    """16,384 rows of width 128, new at each step, drawn evenly or by Zipf's law."""
    heights = {"100K": 100_000, "1M": 1_000_000, "10M": 10_000_000}
    tables = {
        label: nn.Parameter(torch.randn(args.sizes(height), 128, device=args.device))
        for label, height in heights.items()
    }
    count = args.sizes(16_384)
    draws: dict[str, Callable[[int, int], torch.Tensor]] = {
        "": lambda height, count: torch.randint(height, (count,)),
        ", Zipf": zipf_indices,
        ", one row repeated": lambda height, count: torch.randint(height, (1,)).repeat(count),
    }
    makers = {
        "AdamW": partial(layerwise.AdamW, **FUSED),
        "LAMB": partial(layerwise.LAMB, **FUSED),
        "LARS": partial(layerwise.LARS, **FUSED),
        "torch SparseAdam": torch.optim.SparseAdam,
    }

    def touch_rows(table: torch.Tensor, draw: str) -> None:
        rows = draws[draw](len(table), count).to(args.device)[None]
        values = torch.randn(count, 128, device=args.device)
        with torch.sparse.check_sparse_tensor_invariants(False):
            table.grad = torch.sparse_coo_tensor(rows, values, table.shape)

    steps, preparations = {}, {}
    for name, label, kinds in [
        ("AdamW", "1M", list(draws)),
        ("AdamW", "100K", [""]),
        ("LAMB", "1M", ["", ", Zipf"]),
        ("LARS", "1M", [""]),
        ("LARS", "10M", [""]),
        ("torch SparseAdam", "1M", ["", ", Zipf"]),
    ]:
        optimizer = makers[name]([{"params": [tables[label]], "rowwise": True}], lr=1e-3)
        for draw in kinds:
            case = f"{name}, {label} rows{draw}"
            steps[case], preparations[case] = (
                optimizer.step,
                partial(touch_rows, tables[label], draw),
            )
    yield from against_first(steps, args.device, args.rounds, preparations)


def zipf_indices(height: int, count: int) -> torch.Tensor:
    """Row k comes in proportion to 1 / (k + 1), as the words of a sorted vocabulary do."""
    shares = 1 / torch.arange(1, height + 1, dtype=torch.float64)
    return torch.multinomial(shares, count, replacement=True)


def backward(args: Namespace) -> Iterator[Row]:
    """Peak memory of a training step, beyond weights and state: 48 layers of 1,024 by 1,024."""
    width, depth = args.sizes(1024), args.sizes(48)
    for early in (False, True):
        model = nn.Sequential(*(nn.Linear(width, width, device=args.device) for _ in range(depth)))
        optimizer = layerwise.LAMB(model.parameters(), **FUSED)
        if early:
            layerwise.step_in_backward(optimizer)
        step = partial(_train, model, optimizer, torch.randn(32, width, device=args.device))
        step()
        yield {
            "case": "step_in_backward" if early else "ordinary step",
            "weights_mb": sum(param.nbytes for param in model.parameters()) / 1e6,
            "peak_mb": measure.peak_bytes(step, args.device) / 1e6,
            **measure.interleave({"step": step}, args.device, args.rounds)["step"].figures(),
        }


def _train(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
