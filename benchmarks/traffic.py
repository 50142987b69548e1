"""Steps that move fewer bytes: one pass while the limit does not bind, and compact moments."""

from __future__ import annotations

import importlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import layerwise
from layerwise._backends import cpu

from . import measure
from .contenders import ADAM, BASELINES, FUSED, LR, TORCH_ADAMW
from .models import main_models, make_params
from .results_file import Row, describe

Make = Callable[[list[Tensor]], Any]

TORCH_CLIP = "torch clip, then AdamW fused"
ONLY_AVX2 = ", AVX2"
PEERS = {
    "cpu": {"DeepSpeedCPUAdam": "deepspeed.ops.adam.DeepSpeedCPUAdam"},
    "cuda": {"apex FusedAdam": "apex.optimizers.FusedAdam", "FlashAdamW": "flashoptim.FlashAdamW"},
    "any": {
        "bitsandbytes AdamW8bit": "bitsandbytes.optim.AdamW8bit",
        "torchao AdamW8bit": "torchao.optim.AdamW8bit",
    },
}


def _larc(params: list[Tensor], **options: Any) -> layerwise.LARC:
    return layerwise.LARC(torch.optim.AdamW(params, **ADAM), **options, **FUSED)


def _cases(device: torch.device) -> dict[str, Make]:
    cases: dict[str, Make] = {
        TORCH_ADAMW: BASELINES[TORCH_ADAMW].make,
        TORCH_CLIP: BASELINES[TORCH_ADAMW].make,
        "LARC(AdamW), no layer clipped": _larc,
        # A constant gradient moves every element by the learning rate, and this is far below that.
        "LARC(AdamW), every layer clipped": partial(_larc, trust_coefficient=LR),
        "LAMB": partial(layerwise.LAMB, **ADAM, **FUSED),
    }
    for moments in (None, "bfloat16", "int8"):
        kind = f", {moments} moments" if moments else ""
        make = partial(layerwise.LARCAdamW, **ADAM, moments=moments, **FUSED)
        cases[f"LARCAdamW with its clip{kind}"] = make
        for suffix in ("", ONLY_AVX2)[: 1 + (device.type == "cpu")] if moments else ():
            cases[f"LAMB{kind}{suffix}"] = partial(layerwise.LAMB, **ADAM, moments=moments, **FUSED)
    return cases


def _step_of(name: str, optimizer: Any, params: list[Tensor]) -> measure.Action:
    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    def step_without_avx512() -> None:
        with mock.patch.object(cpu, "WIDEST_BITS", 256):
            optimizer.step()

    if name == TORCH_CLIP:
        return clip_and_step
    return step_without_avx512 if name.endswith(ONLY_AVX2) else optimizer.step


def _state_bytes(optimizer: Any, params: list[Tensor]) -> float:
    """For each parameter. A peer may keep its state in tensors that wrap others."""

    def size(value: object) -> int:
        if hasattr(value, "__tensor_flatten__"):
            return sum(size(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        return value.nbytes if isinstance(value, Tensor) else 0

    stored = sum(size(value) for state in optimizer.state.values() for value in state.values())
    return stored / sum(param.numel() for param in params)


def _share_clipped(optimizer: Any) -> float | None:
    if not isinstance(optimizer, layerwise.LARC):
        return None
    metrics: dict[str, float] = {}
    with layerwise.NormMonitor(optimizer, lambda _, sample: metrics.update(sample), every=1):
        optimizer.step()
    return metrics["global/clipped_fraction"]


def _race(cases: dict[str, Make], model: str, args: Namespace, rounds: int) -> Iterator[Row]:
    params = make_params(args.sizes.model(model), args.device)
    optimizers = {name: make(params) for name, make in cases.items()}
    steps = {name: _step_of(name, optimizer, params) for name, optimizer in optimizers.items()}
    for row in measure.against_first(steps, args.device, rounds):
        optimizer = optimizers[row["case"]]
        yield {
            "model": model,
            **row,
            "state_bytes_per_parameter": _state_bytes(optimizer, params),
            "share_clipped": _share_clipped(optimizer),
        }


def _peer(path: str, params: list[Tensor]) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(params, **ADAM)


def traffic(args: Namespace) -> Iterator[Row]:
    """One pass, compact moments and a global clip, over torch's fused AdamW."""
    for model in main_models(args.models):
        yield from _race(_cases(args.device), model, args, args.rounds)
    # Each has a race of its own on one model, as some take tens of times as long.
    for name, path in (PEERS[args.device.type] | PEERS["any"]).items() if args.peers else ():
        cases = {TORCH_ADAMW: BASELINES[TORCH_ADAMW].make, name: partial(_peer, path)}
        try:
            yield list(_race(cases, "resnet50", args, min(args.rounds, 9)))[-1]
        except Exception as error:
            yield {"model": "resnet50", "case": name, "error": describe(error)}
