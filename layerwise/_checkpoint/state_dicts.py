"""Saving and loading. docs/checkpoints.md describes the format."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .._backends.interface import Family
from .._engine import sharding
from .._engine.checks import ParameterError
from .._engine.state import MOMENT_KEYS, REMAINDER_KEY, ParamState, as_torch_expects, check_state
from .._engine.work import label
from .._options import Group, unshare_learning_rates
from . import foreign

FORMAT = 1


def export_on_save(optimizer: Optimizer, family: Family) -> None:
    """Makes the optimizer's `state_dict()` one that torch's own optimizers can continue from."""
    optimizer.register_state_dict_post_hook(partial(_export, family), prepend=True)


def _export(family: Family, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    states = {key: as_torch_expects(family, state) for key, state in state_dict["state"].items()}
    for state in states.values():
        remainder = state.get(REMAINDER_KEY)
        if sharding.is_dtensor(remainder) and remainder.dtype is torch.int16:
            state[REMAINDER_KEY] = remainder.int()  # collectives cannot gather int16
    return with_plain_options({**state_dict, "state": states})


def with_plain_options(state_dict: StateDict) -> StateDict:
    """Turns NumPy values, which `weights_only=True` refuses to load, into Python's own."""
    groups = [{key: _plain(value) for key, value in g.items()} for g in state_dict["param_groups"]]
    return {**state_dict, "param_groups": groups}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def fill_missing(saved: Group, current: Group, defaults: Mapping[str, Any]) -> None:
    for key, default in defaults.items():
        saved.setdefault(key, current.get(key, default))
    for key in ("adapt", "rowwise"):  # a group may have these although its optimizer has no default
        if key in current:
            saved.setdefault(key, current[key])


def check_type(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}")


def check_fit(groups: Sequence[Group], state_dict: StateDict, algorithm: str | None) -> None:
    """Checks a checkpoint's outline, group sizes, format version and algorithm."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "this is not an optimizer checkpoint, as it lacks 'state' or 'param_groups': "
            "pass what optimizer.state_dict() returned"
        )
    saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
    sizes = [len(group["params"]) for group in groups]
    if saved_sizes != sizes:
        raise ValueError(
            f"the checkpoint's parameter groups have sizes {saved_sizes}, and this optimizer's "
            f"have {sizes}: build it with the same groups"
        )
    for saved in state_dict["param_groups"]:
        if saved.get("layerwise_format", FORMAT) > FORMAT:
            raise ValueError(
                f"the checkpoint has layerwise_format {saved['layerwise_format']}, and this "
                f"version reads up to {FORMAT}: upgrade layerwise"
            )
        found = foreign.identify(saved)
        if found and algorithm and found != algorithm:
            raise ValueError(
                f"the checkpoint is for the {found} algorithm, and this optimizer is {algorithm}: "
                "load it into the kind of optimizer that wrote it"
            )


def check_states(
    groups: Sequence[Group], state_dict: StateDict, check: Callable[[Tensor, ParamState], None]
) -> None:
    for param, state in _saved_states(groups, state_dict):
        try:
            check(param, state)
        except ParameterError as error:
            message = f"the checkpoint does not fit: {label(groups, param)} {error}"
            raise ValueError(message) from None


def _saved_states(
    groups: Sequence[Group], state_dict: StateDict
) -> Iterator[tuple[Tensor, ParamState]]:
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            # A flattened distributed checkpoint has {} for each value that was left out.
            state = state_dict["state"].get(key) or {}
            if state := {k: v for k, v in state.items() if not (isinstance(v, dict) and not v)}:
                yield param, state


def load(
    optimizer: Optimizer,
    state_dict: StateDict,
    base_load: Callable[[StateDict], None],
    family: Family,
    algorithm: str,
    import_group: Callable[[Group, Group], None],
) -> None:
    """Checks everything, then loads. `import_group(saved, current)` completes a group or raises.

    torch's loader would cast the state to the dtype of each weight, so it is given none. The work
    is done in two hooks, placed innermost so that the user's hooks see what they would expect.
    """
    states: dict[Tensor, ParamState] = {}

    def before(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        groups = optimizer.param_groups
        check_fit(groups, state_dict, algorithm)
        identified = all(map(foreign.identify, state_dict["param_groups"]))
        state_dict = foreign.with_step_per_parameter(state_dict)
        for saved, current in zip(state_dict["param_groups"], groups, strict=True):
            original = dict(saved)
            import_group(saved, current)  # first, as it can say more of the options that it knows
            foreign.refuse_unknown_options(original, current)
        check_states(groups, state_dict, partial(_check_saved_state, family, identified))
        for param, state in _saved_states(groups, state_dict):
            states[param] = _own_copy(family, param, state)
        return {**state_dict, "state": {}}

    def after(optimizer: Optimizer) -> None:
        optimizer.state.update(states)
        unshare_learning_rates(optimizer.param_groups)

    check_type(state_dict)
    with (
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after, prepend=True),
    ):
        base_load(state_dict)


def _check_saved_state(family: Family, identified: bool, param: Tensor, state: ParamState) -> None:
    known = (*MOMENT_KEYS[family], REMAINDER_KEY, "step", "max_exp_avg_sq")
    for key, value in state.items():
        suspect = key in foreign.STATE_KEYS or not identified
        if suspect and key not in known and isinstance(value, Tensor):
            raise ParameterError(f"was saved with {key}, which belongs to another algorithm")
    check_state(family, param, state)


def _own_copy(family: Family, param: Tensor, state: ParamState) -> ParamState:
    """Kernels write state in place, so it must not alias the checkpoint."""
    result = {
        key: value.detach().to(param.device, copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for key, value in state.items()
    }
    if state.get("step") is not None:
        step = torch.as_tensor(state["step"]).detach()
        result["step"] = step.to(param.device, torch.float32, copy=True).reshape(())
        if family is Family.SGD and state.get("momentum_buffer") is not None:
            result["step"].clamp_(min=1)  # a buffer that was saved has started
    return result
