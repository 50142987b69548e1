"""The shapes of parameters that another library has emptied."""

from __future__ import annotations

from torch import Tensor


def full_shape(param: Tensor) -> tuple[int, ...]:
    """DeepSpeed's ZeRO stage 3 leaves an empty vector in place of each parameter."""
    return tuple(getattr(param, "ds_shape", param.shape))
