"""A step's tensors, checked and sorted onto backends once, and reused while nothing changes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from .._backends.interface import Backend, Executor, Slot
from .._backends.selection import NotFusableError, select
from . import checks, sharding
from .assumptions import Assumptions
from .state import MOMENT_KEYS, REMAINDER_KEY, ParamState, State, adopt
from .work import Work, label


@dataclass(slots=True)
class Batch:
    """The parameters that one executor steps."""

    executor: Executor
    indices: list[int]  # into the work's parameters

    def pick(self, tensors: list[Tensor]) -> list[Tensor]:
        if len(self.indices) == len(tensors):
            return tensors
        return [tensors[index] for index in self.indices]


class Plan:
    """Making one either succeeds, or raises and leaves `state` as it was."""

    def __init__(self, work: Work, state: State, backend: str) -> None:
        if not work.read_only:
            checks.check_members(work.groups)
            checks.check_disjoint(work)
        self.params = work.params
        self.group_indices = work.group_indices()
        self.is_flattened = any(getattr(p, "_fsdp_flattened", False) for p in work.params)
        self._tables = [i for i, g in enumerate(self.group_indices) if work.rules[g].rowwise]

        adopted: list[ParamState] = []
        slots: list[Slot] = []
        members: dict[tuple[Backend, torch.device, bool], list[int]] = {}
        claimed: set[int] = set()
        for index, param in enumerate(work.params):
            rowwise = work.rules[self.group_indices[index]].rowwise
            with _naming(work, param):
                slot, entries = self._prepare(work, index, state.get(param) or {}, claimed)
                operands = (slot.weight, None if rowwise else work.gradients[index], slot.output)
                chosen = select(backend, (tensor for tensor in operands if tensor is not None))
            slots.append(slot)
            adopted.append(entries)
            members.setdefault((chosen, slot.weight.device, rowwise), []).append(index)

        self.batches: list[Batch] = []
        for (chosen, _, rowwise), indices in members.items():
            own = [slots[index] for index in indices]
            if rowwise:
                executor = chosen.rowwise(work.family, own)
            else:
                executor = chosen.dense(work.family, own, [work.gradients[i] for i in indices])
            self.batches.append(Batch(executor, indices))
        self.axes = sharding.sharded_axes(work.params, [i for b in self.batches for i in b.indices])
        self.sharded_groups = {
            group
            for group, param in zip(self.group_indices, work.params, strict=True)
            if self.axes and sharding.is_dtensor(param)
        }

        for param, entries in zip(work.params, adopted, strict=True):
            if entries:
                param_state = state.setdefault(param, {})
                param_state.pop(REMAINDER_KEY, None)  # left over, if the weight is no longer 16-bit
                param_state.update(entries)
        self._assumptions = Assumptions(work, state, adopted, backend)

    def _prepare(
        self, work: Work, index: int, state: ParamState, claimed: set[int]
    ) -> tuple[Slot, ParamState]:
        param, weight, group = work.params[index], work.weights[index], self.group_indices[index]
        rule = work.rules[group]
        checks.check_weight(param, rule)
        checks.check_backed("its data", weight)
        checks.check_gradient(work.gradients[index], weight, work.family, rule)
        slot = Slot(weight, group)
        if work.outputs:
            slot.output = checks.check_output(work.outputs[index], weight)
        if work.family not in MOMENT_KEYS:
            return slot, {}
        entries = adopt(work.family, rule, param, state, claimed)
        shards = {key: sharding.local(entry) for key, entry in entries.items()}
        slot.step, slot.remainder = shards["step"], shards.get(REMAINDER_KEY)
        slot.first = shards.get(MOMENT_KEYS[work.family][0])
        slot.second = shards.get("exp_avg_sq")
        return slot, entries

    def is_current(self, work: Work, state: State, backend: str) -> bool:
        if not self._assumptions.hold(work, state, backend):
            return False
        for index in self._tables:
            with _naming(work, work.params[index]):
                rule = work.rules[self.group_indices[index]]
                checks.check_gradient(work.gradients[index], work.params[index], work.family, rule)
        return True


@contextmanager
def _naming(work: Work, param: Tensor) -> Iterator[None]:
    try:
        yield
    except checks.ParameterError as error:
        raise ValueError(f"{label(work.groups, param)} {error}") from None
    except NotFusableError as error:
        raise ValueError(
            f'backend="fused" cannot step {label(work.groups, param)}: {error}. '
            'backend="auto" steps it in plain torch'
        ) from None
