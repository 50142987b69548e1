"""The optimizers whose step the kernels can take in their place, on their own state."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._backends.interface import Decay, Family, Rule
from .._options import Group
from .optimizer import RuleOptimizer
from .rules import adam_rule, is_rowwise, momentum_rule
from .state import REMAINDER_KEY, as_torch_expects


class Takeover(NamedTuple):
    family: Family
    rule: Callable[[Group], Rule]


def _torch_adam_rule(group: Group) -> Rule:
    return adam_rule(group, Decay.DECOUPLED if group["decoupled_weight_decay"] else Decay.COUPLED)


_TORCH_OPTIMIZERS: dict[type, Takeover] = {
    torch.optim.SGD: Takeover(Family.SGD, momentum_rule),
    torch.optim.Adam: Takeover(Family.ADAM, _torch_adam_rule),
    torch.optim.AdamW: Takeover(Family.ADAM, _torch_adam_rule),
}


def find(optimizer: Optimizer) -> Takeover | None:
    """Exact classes only: a subclass may do anything in its step."""
    if isinstance(optimizer, RuleOptimizer) and vars(type(optimizer)).get("_is_plain_rule"):
        return Takeover(optimizer._family, optimizer._rule)
    return _TORCH_OPTIMIZERS.get(type(optimizer))


def needs_own_step(optimizer: Optimizer) -> bool:
    """Whether an option is on that the kernels do not implement."""
    return any(g.get("amsgrad") or g.get("differentiable") for g in optimizer.param_groups)


def has_sparse_gradients(groups: Sequence[Group]) -> bool:
    params = chain.from_iterable(group["params"] for group in groups if not is_rowwise(group))
    return any(grad is not None and grad.is_sparse for grad in map(attrgetter("grad"), params))


def step_in_place_of(optimizer: Optimizer, step: Callable[..., Any], *args: Any) -> Any:
    """Calls `step(optimizer, *args)` so that hooks and schedulers see the optimizer step."""
    mark_stepped(optimizer)
    return Optimizer.profile_hook_step(step)(optimizer, *args)


def mark_stepped(optimizer: Optimizer) -> None:
    optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns about order


def hand_back(optimizer: Optimizer, family: Family) -> None:
    """Puts state that the kernels kept, or that we loaded, in the form that torch's step needs."""
    if isinstance(optimizer, RuleOptimizer):
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            if not optimizer.state.get(param):
                continue
            state = as_torch_expects(family, optimizer.state[param])
            if state.pop(REMAINDER_KEY, None) is not None:
                warnings.warn(
                    f"{type(optimizer).__name__} now takes its own step, for sparse gradients or "
                    "amsgrad, so small updates to 16-bit weights will round away. Give tables a "
                    "group with rowwise=True, or keep the weights in float32",
                    stacklevel=2,
                )
            step = state.pop("step", None)
            state = {
                key: value.to(param.dtype) if isinstance(value, Tensor) else value
                for key, value in state.items()
            }
            if family is Family.ADAM and step is not None:
                on_device = group.get("fused") or group.get("capturable")
                state["step"] = step.to(param.device) if on_device else step
            optimizer.state[param] = state
