"""What loss scaling, 16-bit weights, monitors, row-wise groups and backward steps cost or save."""

from __future__ import annotations

import itertools
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import layerwise

from . import measure
from .contenders import ADAM, OURS
from .models import make_params, resnet50, small_tensors
from .steps import Row


def _against_first(
    actions: Mapping[str, measure.Action], args: Namespace, prepare: measure.Action = lambda: None
) -> Iterator[Row]:
    timings = measure.interleave(actions, args.device, args.rounds, prepare)
    first = next(iter(timings.values()))
    for name, timing in timings.items():
        yield {
            "case": name,
            "ms": timing.ms,
            "spread": timing.spread,
            "ratio": timing.ms / first.ms,
        }


def precision(args: Namespace) -> Iterator[Row]:
    """16-bit steps beside float32 ones on ResNet-50, and the state that each keeps."""
    dtypes = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
    for name in ("layerwise AdamW", "layerwise LAMB", "layerwise LARS"):
        optimizers = {
            key: OURS[name].make(make_params(resnet50(), args.device, dtype))
            for key, dtype in dtypes.items()
        }
        for row in _against_first({key: o.step for key, o in optimizers.items()}, args):
            state = optimizers[row["case"]].state
            stored = sum(value.nbytes for entries in state.values() for value in entries.values())
            per_parameter = stored / sum(param.numel() for param in state)
            yield {"optimizer": name, **row, "state_bytes_per_parameter": per_parameter}


def scaler(args: Namespace) -> Iterator[Row]:
    """A LAMB step on ResNet-50, with each loss scaler's step() and update()."""
    params = make_params(resnet50(), args.device)
    gradients = [param.grad for param in params]
    scaled = [gradient * 1024 for gradient in gradients]

    def scaled_step(loss_scaler: Any, **options: bool) -> measure.Action:
        optimizer = layerwise.LAMB(params, **ADAM, **options)
        loss_scaler.scale(torch.ones((), device=args.device))
        return lambda: (loss_scaler.step(optimizer), loss_scaler.update())

    grad_scaler = partial(torch.amp.GradScaler, args.device.type, 1024.0)
    actions = {
        "no scaler": layerwise.LAMB(params, **ADAM).step,
        "LossScaler": scaled_step(layerwise.LossScaler(1024.0)),
        "GradScaler": scaled_step(grad_scaler()),
        "GradScaler, fused_unscale": scaled_step(grad_scaler(), fused_unscale=True),
    }
    yield from _against_first(actions, args, lambda: torch._foreach_copy_(gradients, scaled))


def monitor(args: Namespace) -> Iterator[Row]:
    """Steps on ResNet-50 with a NormMonitor that writes JSON Lines."""
    params = make_params(resnet50(), args.device)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("layerwise LARC(AdamW)", "layerwise LARS"):
            optimizers = {
                case: OURS[name].make(params) for case in ("none", "unsampled", "every=1")
            }
            with (
                layerwise.NormMonitor(optimizers["unsampled"], Path(folder, "a"), every=10**9),
                layerwise.NormMonitor(optimizers["every=1"], Path(folder, "b"), every=1),
            ):
                rows = list(_against_first({case: o.step for case, o in optimizers.items()}, args))
            # A median would leave out the one step in a hundred that costs anything.
            average = {key: 0.99 * rows[1][key] + 0.01 * rows[2][key] for key in ("ms", "ratio")}
            for row in (*rows, {"case": "every=100, derived", **average}):
                yield {"optimizer": name, **row}


def rowwise(args: Namespace) -> Iterator[Row]:
    """16,384 random rows of width 128, new at each step, beside torch's SparseAdam."""
    tables = {
        height: nn.Parameter(torch.randn(height, 128, device=args.device))
        for height in (100_000, 1_000_000, 10_000_000)
    }

    def touch_rows() -> None:
        values = torch.randn(16_384, 128, device=args.device)
        for height, table in tables.items():
            rows = torch.randint(height, (1, len(values)), device=args.device)
            table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)

    def step_of(cls: Any, height: int, **options: float) -> measure.Action:
        return cls([{"params": [tables[height]], "rowwise": True}], lr=1e-3, **options).step

    actions = {
        "AdamW, 1M rows": step_of(layerwise.AdamW, 1_000_000),
        "AdamW, 100K rows": step_of(layerwise.AdamW, 100_000),
        "LAMB, 1M rows": step_of(layerwise.LAMB, 1_000_000),
        "LARS, 1M rows": step_of(layerwise.LARS, 1_000_000),
        "LARS, 10M rows": step_of(layerwise.LARS, 10_000_000),
        "torch SparseAdam, 1M rows": step_of(torch.optim.SparseAdam, 1_000_000),
    }
    yield from _against_first(actions, args, touch_rows)


def backward(args: Namespace) -> Iterator[Row]:
    """Peak memory of a training step, beyond weights and state: 48 layers of 1,024 by 1,024."""
    for early in (False, True):
        model = nn.Sequential(*(nn.Linear(1024, 1024, device=args.device) for _ in range(48)))
        optimizer = layerwise.LAMB(model.parameters())
        if early:
            layerwise.step_in_backward(optimizer)
        step = partial(_train, model, optimizer, torch.randn(32, 1024, device=args.device))
        step()
        yield {
            "case": "step_in_backward" if early else "ordinary step",
            "weights_mb": sum(param.nbytes for param in model.parameters()) / 1e6,
            "peak_mb": measure.peak_bytes(step, args.device) / 1e6,
            "ms": measure.interleave({"step": step}, args.device, args.rounds)["step"].ms,
        }


def replanning(args: Namespace) -> Iterator[Row]:
    """LAMB on 1,000 small tensors, when a different one has no gradient at each step."""
    params = make_params(small_tensors(), args.device)
    steady, changing = (layerwise.LAMB(params, **ADAM) for _ in range(2))
    turns = itertools.cycle(params)

    def step_without_one() -> None:
        param = next(turns)
        gradient, param.grad = param.grad, None
        changing.step()
        param.grad = gradient

    yield from _against_first({"steady": steady.step, "changing": step_without_one}, args)


def _train(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
