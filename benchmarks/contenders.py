"""Our optimizers and their peers, each set up to adapt every tensor and to clip nothing."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import layerwise

LR = 1e-5  # contenders share weights, which must stay put for hundreds of steps
ADAM = {"lr": LR, "weight_decay": 0.01}
SGD = {"lr": LR, "momentum": 0.9, "weight_decay": 1e-4}


class Contender(NamedTuple):
    make: Callable[[list[Tensor]], Any]
    baseline: str  # its plain fused counterpart in torch
    floor_bytes: int  # that a float32 element must move, with no help from a cache


TORCH_ADAMW, TORCH_SGD = "torch AdamW fused", "torch SGD fused"

OURS = {
    "layerwise AdamW": Contender(partial(layerwise.AdamW, **ADAM), TORCH_ADAMW, 28),
    "layerwise LARC(AdamW)": Contender(
        lambda params: layerwise.LARC(torch.optim.AdamW(params, **ADAM)), TORCH_ADAMW, 40
    ),
    "layerwise LAMB": Contender(partial(layerwise.LAMB, **ADAM), TORCH_ADAMW, 40),
    "layerwise LARC(SGD)": Contender(
        lambda params: layerwise.LARC(torch.optim.SGD(params, **SGD)), TORCH_SGD, 28
    ),
    "layerwise LARS": Contender(partial(layerwise.LARS, **SGD), TORCH_SGD, 28),
}
BASELINES = {
    TORCH_ADAMW: Contender(partial(torch.optim.AdamW, fused=True, **ADAM), TORCH_ADAMW, 28),
    TORCH_SGD: Contender(partial(torch.optim.SGD, fused=True, **SGD), TORCH_SGD, 20),
}


def _lamb(make: Callable[..., Any], **options: Any) -> Contender:
    return Contender(partial(make, **ADAM, **options), TORCH_ADAMW, 40)


def _lars(make: Callable[..., Any], **options: Any) -> Contender:
    return Contender(partial(make, **SGD, **options), TORCH_SGD, 28)


def _installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"{name} is not installed, so it is left out")
        return None


def peers(device: torch.device) -> dict[str, Contender]:
    found = {}
    libraries = {"timm": "timm.optim", "pytorch_optimizer": "pytorch_optimizer"}
    for library, module in {name: _installed(path) for name, path in libraries.items()}.items():
        if module is None:
            continue
        lars = module.Lars if library == "timm" else module.LARS
        no_clip = {"max_grad_norm": None} if library == "timm" else {}
        for suffix, foreach in [("", False), (" foreach", True)]:
            found[f"{library} Lamb{suffix}"] = _lamb(module.Lamb, foreach=foreach, **no_clip)
            found[f"{library} Lars{suffix}"] = _lars(lars, foreach=foreach)
    if device.type == "cuda" and (apex := _installed("apex.optimizers")):
        found["apex FusedLAMB"] = _lamb(apex.FusedLAMB)
    return found


class _Compiled:
    """`torch.compile` of a plain loop over all the tensors."""

    def __init__(self, update: Callable[..., None], params: list[Tensor], **_: Any) -> None:
        self.params = params
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in params]
        self.count = torch.zeros((), device=params[0].device)

        def loop(gradients: list[Tensor], *corrections: Tensor) -> None:
            for param, gradient, moments in zip(params, gradients, self.moments, strict=True):
                update(param, gradient, *moments, *corrections)

        self.loop = torch.compile(loop, dynamic=False)

    @torch.no_grad()
    def step(self) -> None:
        # Out here, or the compiler takes the powers again for every element.
        self.count += 1
        corrections = (1 / (1 - beta**self.count) for beta in (0.9, 0.999))
        self.loop([param.grad for param in self.params], *corrections)


def _plain_lamb(w: Tensor, g: Tensor, m: Tensor, v: Tensor, c1: Tensor, c2: Tensor) -> None:
    m.mul_(0.9).add_(0.1 * g)
    v.mul_(0.999).add_(0.001 * g * g)
    u = m * c1 / ((v * c2).sqrt() + 1e-6) + 0.01 * w
    w -= LR * w.norm() / u.norm() * u


def _plain_lars(w: Tensor, g: Tensor, m: Tensor, *_: Tensor) -> None:
    ratio = 1e-3 * w.norm() / (g.norm() + 1e-4 * w.norm() + 1e-8)
    m.mul_(0.9).add_(ratio * (g + 1e-4 * w))
    w -= LR * m


COMPILED = {
    "torch.compile Lamb": _lamb(partial(_Compiled, _plain_lamb)),
    "torch.compile Lars": _lars(partial(_Compiled, _plain_lars)),
}
