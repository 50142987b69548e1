"""What a plan takes for granted. It is checked before every step, so without Python loops."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import is_
from typing import Any

import numpy as np
from torch import Tensor

from .._backends import layout
from .._backends.extension import native
from . import sharding
from .state import ParamState, State
from .work import Work


class Assumptions:
    """The same tensors in the same places, and gradients laid out as before."""

    def __init__(
        self, work: Work, state: State, adopted: Sequence[ParamState], backend: str
    ) -> None:
        self._outline = _outline(work, backend)
        self._operands = _operands(work)
        self._state = state

        stateful = [pair for pair in zip(work.params, adopted, strict=True) if pair[1]]
        # A mapping, a key, and what must be there. A mapping's own are together, and in its order.
        found: list[tuple[Any, Any, Any]] = [(state, param, state[param]) for param, _ in stateful]
        for param, entries in stateful:
            own = state[param]
            found += [(own, key, entries[key]) for key in own if key in entries]
        self._lookups = [[triple[part] for triple in found] for part in range(3)]

        buffers = (tensor for entries in adopted for tensor in entries.values())
        self._held = [*work.weights, *(work.outputs or ()), *buffers]
        self._held_description = self._describe_held(work)

        # A table's gradient differs from step to step, and is checked on its own.
        is_dense = [not work.rules[group].rowwise for group in work.group_indices()]
        self._is_dense = None if all(is_dense) else is_dense
        gradients = self._dense_gradients(work)
        self._gradient_addresses, self._gradient_layouts = layout.describe(gradients)
        self._is_view = np.array(
            [layout.has_own_memory(g) and g.storage_offset() > 0 for g in gradients], bool
        )

    def hold(self, work: Work, state: State, backend: str) -> bool:
        if _outline(work, backend) != self._outline:
            return False
        pairs = zip(_operands(work), self._operands, strict=True)
        if not all(all(map(is_, now, before)) for now, before in pairs):
            return False
        if self._lookups[0] and not (state is self._state and _all_found(*self._lookups)):
            return False
        gradients = self._dense_gradients(work)
        addresses, layouts = layout.describe(gradients)
        return (
            layouts == self._gradient_layouts
            and self._still_backed(gradients, addresses)
            and self._describe_held(work) == self._held_description
        )

    def _dense_gradients(self, work: Work) -> list[Tensor]:
        if self._is_dense is None:
            return work.gradients
        return list(compress(work.gradients, self._is_dense))

    def _describe_held(self, work: Work) -> layout.Description:
        return layout.describe(sharding.locals_of(self._held) if work.shards else self._held)

    def _still_backed(self, gradients: list[Tensor], addresses: bytes) -> bool:
        """Gradients move all the time. One with no memory is at 0, or at its offset if a view."""
        if addresses == self._gradient_addresses:
            return True
        old, new = (np.frombuffer(a, np.uint64) for a in (self._gradient_addresses, addresses))
        if ((old == 0) != (new == 0)).any():
            return False
        moved_views = compress(gradients, (self._is_view & (old != new)).tolist())
        if not all(map(layout.is_backed, moved_views)):
            return False
        self._gradient_addresses = addresses
        return True


def _operands(work: Work) -> tuple[Sequence[Tensor], ...]:
    return work.params, work.shards or (), work.outputs or ()


def _outline(work: Work, backend: str) -> object:
    """The options that decide which tensors exist and which are acceptable."""
    rules = [
        (bool(r.momentum), bool(r.weight_decay), r.trust.measure, r.rowwise) for r in work.rules
    ]
    flags = (work.outputs is None, work.shards is None, work.read_only)
    return work.family, work.counts, rules, flags, backend


def _all_found(mappings: list[Any], keys: list[Any], values: list[Any]) -> bool:
    if native is not None and native.holds(mappings, keys, values):  # it reads only real dicts
        return True
    return all(m.get(k) is v for m, k, v in zip(mappings, keys, values, strict=True))
