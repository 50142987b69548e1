"""Reads a constructor call that was written for GradScaler."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

GRAD_SCALER_ORDER = (
    "device",
    "init_scale",
    "growth_factor",
    "backoff_factor",
    "growth_interval",
    "enabled",
)


def device_may_come_first(init: Callable[..., None]) -> Callable[..., None]:
    """After a device, positional arguments are in GradScaler's order. The signature is kept."""

    @functools.wraps(init)
    def reordered(self: object, *args: Any, **kwargs: Any) -> None:
        if not (args and isinstance(args[0], str | torch.device)):
            return init(self, *args, **kwargs)
        if len(args) > len(GRAD_SCALER_ORDER):
            raise TypeError(f"only {', '.join(GRAD_SCALER_ORDER)} can be given by position")
        named = dict(zip(GRAD_SCALER_ORDER, args, strict=False))
        if repeated := named.keys() & kwargs.keys():
            raise TypeError(f"{min(repeated)} was given both by position and by name")
        return init(self, **named, **kwargs)

    return reordered


def is_enabled_on(device: object, enabled: bool) -> bool:
    """Like GradScaler, a scaler for CUDA turns itself off on a machine that has none."""
    if device is None:
        return enabled
    problem = f"device must name a device, such as 'cuda' or 'cpu', not {device!r}"
    if not isinstance(device, str | torch.device):
        raise TypeError(problem)
    try:
        is_cuda = torch.device(device).type == "cuda"
    except RuntimeError:
        raise ValueError(problem) from None
    if enabled and is_cuda and not torch.cuda.is_available():
        warnings.warn("CUDA is not available, so this LossScaler is disabled", stacklevel=4)
        return False
    return enabled
