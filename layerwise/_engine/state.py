"""A parameter's optimizer state, in the form that the backends need.

Anything may have been loaded into or assigned to `optimizer.state`, so nothing in it is trusted.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .._backends import layout
from .._backends.interface import Family, Rule
from .._backends.precision import REMAINDER_DTYPES, working_dtype
from . import sharding
from .checks import ParameterError, check_companion

ParamState = dict[str, Any]
State = MutableMapping[Tensor, Any]

MOMENT_KEYS = {Family.SGD: ("momentum_buffer",), Family.ADAM: ("exp_avg", "exp_avg_sq")}
REMAINDER_KEY = "weight_remainder"


def check_state(family: Family, weight: Tensor, state: Mapping[str, Any]) -> None:
    for key in (*MOMENT_KEYS[family], REMAINDER_KEY):
        if state.get(key) is not None:
            check_companion(f"its {key}", state[key], weight)
    step = state.get("step")
    if step is not None and not (
        isinstance(step, int | float) or (isinstance(step, Tensor) and step.numel() == 1)
    ):
        raise ParameterError(f"has {step!r} as its step, where one number belongs")
    if family is Family.ADAM:
        keys = ("step", *MOMENT_KEYS[family])
        missing = [key for key in keys if state.get(key) is None]
        if 0 < len(missing) < len(keys):
            raise ParameterError(
                f"has state without {' or '.join(missing)}. Supply it, or clear that state"
            )


def adopt(
    family: Family, rule: Rule, param: Tensor, state: Mapping[str, Any], claimed: set[int]
) -> ParamState:
    """The tensors that a step needs: those in `state` that fit, converted copies, or zeros.

    `claimed` collects addresses, so that tensors shared between entries are told apart.
    """
    check_state(family, param, state)
    weight = sharding.local(param)
    plain = layout.has_own_memory(weight)
    strides = layout.working_strides(weight, rule.rowwise)

    def is_exclusive(tensor: Tensor) -> bool:
        address = tensor.data_ptr()
        exclusive = address not in claimed or address == 0
        claimed.add(address)
        return exclusive

    def buffer(value: Tensor | None, dtype: torch.dtype) -> Tensor:
        if value is None:
            return sharding.spread_like(
                layout.empty_beside(weight, dtype, rule.rowwise).zero_(), param
            )
        shard = sharding.shard_of(
            value if value.layout is torch.strided else value.to_dense(), param
        )
        check_companion("the local shard of its state", shard, weight)
        fits = (
            shard is sharding.local(value)
            and shard.dtype is dtype
            and shard.device == weight.device
        )
        if fits and plain:
            fits = layout.is_laid_out(shard, strides) and is_exclusive(shard)
        if fits:
            return value
        return sharding.spread_like(
            layout.empty_beside(weight, dtype, rule.rowwise).copy_(shard), param
        )

    adopted: ParamState = {}
    step = state.get("step")
    if sharding.is_dtensor(step):
        step = sharding.local(step).clone()
    if family is Family.SGD:  # its step says whether the momentum has started
        if state.get("momentum_buffer") is not None:
            step = 1 if step is None else step
        elif rule.momentum:
            step = 0
    if isinstance(step, Tensor):
        counter = step.detach().to(weight.device, torch.float32)
        fits = counter.data_ptr() == step.data_ptr() and step.ndim == 0 and is_exclusive(step)
        adopted["step"] = step if fits else counter.reshape(()).clone()
    else:
        adopted["step"] = torch.full((), step or 0, dtype=torch.float32, device=weight.device)

    if family is Family.ADAM or rule.momentum:
        for key in MOMENT_KEYS[family]:
            adopted[key] = buffer(state.get(key), working_dtype(weight.dtype))
    if weight.dtype in REMAINDER_DTYPES:
        dtype, remainder = REMAINDER_DTYPES[weight.dtype], state.get(REMAINDER_KEY)
        intact = (torch.int16, torch.int32) if dtype is torch.int16 else (dtype,)
        if remainder is not None and remainder.dtype not in intact:
            remainder = None  # it was cast, or the weight was: its bits mean nothing now
        adopted[REMAINDER_KEY] = buffer(remainder, dtype)
    return adopted


def as_torch_expects(family: Family, state: Mapping[str, Any]) -> ParamState:
    """A shallow copy with a step of its own on the CPU, and no buffer that has not started."""
    result = dict(state)
    step = result.get("step")
    if isinstance(step, Tensor):
        step = result["step"] = step.detach().to("cpu", copy=True)
    if family is Family.SGD and step is not None and step == 0:
        del result["step"]
        result.pop("momentum_buffer", None)
    return result
