"""apex's way of working with `torch.amp.GradScaler`, which needs its private methods."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer


def scale_and_verdict(scaler: Any, optimizer: Optimizer) -> dict[str, Any]:
    """The attributes that `scaler.step()` would set. The scaler keeps the verdict for update()."""
    record = scaler._per_optimizer_states[id(optimizer)]
    scale, is_scaled = scaler._get_scale_async(), record["stage"].name == "READY"
    if is_scaled:
        scaler._check_inf_per_device(optimizer)
    found_inf = sum(found.to(scale.device) for found in record["found_inf_per_device"].values())
    return {"grad_scale": scale if is_scaled else None, "found_inf": found_inf}
