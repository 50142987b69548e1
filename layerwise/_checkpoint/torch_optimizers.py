"""Checkpoints of torch's own SGD, Adam and AdamW, once the kernels keep their state."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .._options import Group
from .._rules.rule import Rule
from .._rules.sgd import SGD
from . import foreign, state_dicts

CheckGroup = Callable[[Group], object]


def guard_checkpoints(optimizer: Optimizer, rule: Rule, check_group: CheckGroup) -> None:
    """Makes a torch optimizer save and load the kernels' state without loss."""
    if "load_state_dict" in vars(optimizer):
        return
    state_dicts.export_on_save(optimizer, rule)
    # A weak reference, because a cycle would keep the state alive until a garbage collection.
    vars(optimizer)["load_state_dict"] = partial(_load, weakref.ref(optimizer), rule, check_group)


def _load(
    reference: weakref.ref[Optimizer],
    rule: Rule,
    check_group: CheckGroup,
    state_dict: StateDict,
) -> None:
    optimizer = reference()
    assert optimizer is not None

    def import_group(saved: Group, current: Group) -> None:
        foreign.refuse_unsupported(saved, supported=optimizer.defaults)
        if rule is not SGD:
            _import_variant(saved, type(optimizer))
        state_dicts.fill_missing(saved, current, optimizer.defaults)
        check_group(saved)

    algorithm = "sgd" if rule is SGD else "adamw"
    base_load = partial(type(optimizer).load_state_dict, optimizer)
    state_dicts.load(optimizer, state_dict, base_load, rule, algorithm, import_group)


def _import_variant(saved: Group, cls: type[Optimizer]) -> None:
    foreign.import_adam_variant(saved)
    foreign.require_bias_correction(saved)
    if variant := saved.pop("variant", None):
        if variant != "torch" and (variant != "l2" or cls is torch.optim.AdamW):
            raise ValueError(
                f"the checkpoint was trained with variant={variant!r}, which {cls.__name__} lacks: "
                "load it into the optimizer that wrote it"
            )
        saved["decoupled_weight_decay"] = variant == "torch"
