"""A step's tensors, checked and sorted onto backends once, and reused while nothing changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends import layout
from .._backends.extension import native
from .._backends.interface import Backend, Executor, Slot
from .._backends.selection import NotFusableError, select
from . import checks, sharding
from .state import MOMENT_KEYS, REMAINDER_KEY, ParamState, adopt
from .work import Work, label

State = MutableMapping[Tensor, Any]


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
        self._outline = _outline(work, backend)
        self._outputs = work.outputs or []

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
            gradients = [work.gradients[index] for index in indices]
            executor = (
                chosen.rowwise(work.family, own)
                if rowwise
                else chosen.dense(work.family, own, gradients)
            )
            self.batches.append(Batch(executor, indices))
        self._is_dense = [not work.rules[group].rowwise for group in self.group_indices]
        self._tables = [index for index, dense in enumerate(self._is_dense) if not dense]
        self.axes = sharding.sharded_axes(work.params, [i for b in self.batches for i in b.indices])
        self.sharded_groups = {
            group
            for group, param in zip(self.group_indices, work.params, strict=True)
            if self.axes and sharding.is_dtensor(param)
        }
        self._commit(work, state, adopted)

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

    def _commit(self, work: Work, state: State, adopted: Sequence[ParamState]) -> None:
        """Stores the adopted state, and notes what `is_current` compares."""
        self._state = state
        found: list[tuple[Mapping[Any, Any], object, Any]] = []
        if work.family in MOMENT_KEYS:
            for param, entries in zip(work.params, adopted, strict=True):
                param_state = state.setdefault(param, {})
                param_state.pop(REMAINDER_KEY, None)  # left over, if the weight is no longer 16-bit
                param_state.update(entries)
                found.append((state, param, param_state))
                found += [(param_state, key, tensor) for key, tensor in entries.items()]
        self._lookups = [[triple[part] for triple in found] for part in range(3)]
        self._shards = work.shards or []
        self._held = [
            *work.weights,
            *self._outputs,
            *(t for entries in adopted for t in entries.values()),
        ]
        self._held_description = self._describe_held()
        gradients = layout.describe(self._dense(work))
        self._gradient_layouts = gradients.layouts
        self._gradient_addresses = gradients.addresses
        self._view_gradients = np.array(
            [layout.has_own_memory(g) and g.storage_offset() > 0 for g in self._dense(work)], bool
        )

    def is_current(self, work: Work, state: State, backend: str) -> bool:
        """Whether every assumption still holds. At each step, so Python loops are avoided."""
        if _outline(work, backend) != self._outline:
            return False
        if not (
            all(map(is_, work.params, self.params))
            and all(map(is_, work.shards or (), self._shards))
            and all(map(is_, work.outputs or (), self._outputs))
            and (state is self._state or work.family not in MOMENT_KEYS)
            and _holds(*self._lookups)
        ):
            return False
        for index in self._tables:  # their gradients differ from step to step
            with _naming(work, work.params[index]):
                rule = work.rules[self.group_indices[index]]
                checks.check_gradient(work.gradients[index], work.params[index], work.family, rule)
        gradients = layout.describe(self._dense(work))
        return (
            gradients.layouts == self._gradient_layouts
            and self._still_backed(work, gradients.addresses)
            and self._describe_held() == self._held_description
        )

    def _still_backed(self, work: Work, addresses: bytes) -> bool:
        """Gradients move all the time. One with no memory is at 0, or at its offset if a view."""
        if addresses == self._gradient_addresses:
            return True
        old, new = (np.frombuffer(a, np.uint64) for a in (self._gradient_addresses, addresses))
        if ((old == 0) != (new == 0)).any():
            return False
        moved_views = compress(self._dense(work), (self._view_gradients & (old != new)).tolist())
        if not all(map(layout.is_backed, moved_views)):
            return False
        self._gradient_addresses = addresses
        return True

    def _dense(self, work: Work) -> list[Tensor]:
        return list(compress(work.gradients, self._is_dense)) if self._tables else work.gradients

    def _describe_held(self) -> layout.Description:
        return layout.describe(sharding.locals_of(self._held) if self._shards else self._held)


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


def _holds(mappings: list[Any], keys: list[Any], values: list[Any]) -> bool:
    """Whether each mapping still has that very value under that key."""
    if native is not None and native.holds(mappings, keys, values):  # it reads only real dicts
        return True
    return all(map(is_, map(_get, mappings, keys), values))


def _get(mapping: Mapping[Any, Any], key: object) -> object:
    return mapping.get(key)


def _outline(work: Work, backend: str) -> object:
    """The options that decide which tensors exist and which are acceptable."""
    rules = [
        (bool(r.momentum), bool(r.weight_decay), r.trust.measure, r.rowwise) for r in work.rules
    ]
    return (
        work.family,
        work.counts,
        rules,
        work.outputs is None,
        work.shards is None,
        work.read_only,
        backend,
    )
