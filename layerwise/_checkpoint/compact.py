"""Format 2, which is format 1 with compact moments. docs/compact-moments.md describes it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._options import Group
from .._rules.compact import BLOCK_SIZE, BLOCKS_KEY, EXPONENTS, moments_of, stored_dtype
from .._rules.rule import Rule
from .._rules.trust import split_of
from .._step import recode, sharding
from .._step.split import layer_count
from .._step.work import ParamState


def format_of(groups: list[Group]) -> int:
    return 2 if any(group.get("moments") in ("bfloat16", "int8") for group in groups) else 1


def keep_own_format(saved: Group, current: Group) -> None:
    """The optimizer that loads decides how the moments are stored."""
    saved.pop("moments", None)
    if "moments" in current:
        saved["moments"] = current["moments"]
    if "layerwise_format" in saved:
        saved["layerwise_format"] = 1


def converted(rule: Rule, param: Tensor, group: Group, state: ParamState) -> ParamState:
    dtype = stored_dtype(param, moments_of(group))
    layers = layer_count(param, split_of(group)) if dtype is torch.uint8 else 1
    state = recode.recoded(rule, param, state, recode.wanted_blocks(param, dtype, layers))
    for key in rule.moments:
        value = state.get(key)
        if value is not None and dtype is torch.bfloat16:
            state[key] = value.bfloat16()
        elif value is not None and value.dtype is torch.bfloat16:
            state[key] = value.float()
    return state


def for_any_sharding(rule: Rule, param: Tensor, state: Mapping[str, Any]) -> ParamState:
    """The state with its exponents in a grid, which can be sharded as the parameter is.

    Where blocks do not line up with the last dimension, each element gets an exponent of its own.
    """
    blocks, result = recode.blocks_of(state), dict(state)
    cuts = [
        param.device_mesh.size(axis)
        for axis, placement in enumerate(param.placements)
        if getattr(placement, "dim", None) == param.ndim - 1
    ] if sharding.is_dtensor(param) else []  # fmt: skip
    lines_up = param.ndim > 1 and param.shape[-1] % (BLOCK_SIZE * math.prod(cuts)) == 0
    lines_up &= blocks.order == sorted(blocks.order)
    if not lines_up:  # those exponents are a copy, so the codes must not go on changing
        result = {k: v.clone() if isinstance(v, Tensor) else v for k, v in state.items()}
    for key in rule.moments:
        if lines_up:
            *outer, last = sharding.local(param).shape
            grid = state[EXPONENTS.format(key)].view(*outer, last // BLOCK_SIZE)
            shape = torch.Size([*param.shape[:-1], param.shape[-1] // BLOCK_SIZE])
        else:
            grid, shape = recode.element_exponents(key, param, state).contiguous(), param.shape
        result[EXPONENTS.format(key)] = sharding.spread_like(grid, param, shape)
    result[BLOCKS_KEY] = torch.tensor([0, *range(param.ndim)], device="cpu")
    return result
