"""The backend that needs nothing but torch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .interface import Executor, Family, Slot
from .reference import ReferenceExecutor
from .reference_rows import ReferenceRowExecutor


class PlainBackend:
    name = "torch"

    def dense(self, family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> Executor:
        return ReferenceExecutor(family, slots)

    def rowwise(self, family: Family, slots: Sequence[Slot]) -> Executor:
        return ReferenceRowExecutor(family, slots, self)


PLAIN = PlainBackend()
