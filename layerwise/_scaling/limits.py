"""The range of a loss scale, and the warning for one that is stuck at the bottom of it."""

import warnings

import torch

from .. import _options as options

MIN_SCALE = 2.0**-14
MAX_SCALE = 2.0**126  # the reciprocal of anything larger is denormal in float32
PATIENCE = 10  # overflows in a row, at a scale that cannot fall, before a warning


def valid_scale(name: str, value: object) -> float:
    scale = options.positive(name, value)
    if not 1 / MAX_SCALE <= scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite and normal in float32, not {scale}")
    return scale


def warn_of_stuck_scale() -> None:
    warnings.warn(
        f"{PATIENCE} steps in a row have overflowed and been skipped, and the loss scale is at its "
        "floor. Look for inf or NaN in the loss, the data and the weights, or lower the floor",
        stacklevel=3,
    )
