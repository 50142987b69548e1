"""The host code that both kernels share: tables of pointers, and staging of awkward layouts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import abi, layout
from .abi import address
from .interface import Controls, Executor, Family, Pass, Rule, Slot, Sum, scalar_on, takes_part

FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Agenda = tuple[tuple[Pass, ...], ...]  # for each group, the passes that its tensors go through


class FusedExecutor(Executor):
    """Describes its slots to a kernel once, and their gradients and rules at every step."""

    def __init__(
        self, family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor], chunk_size: int
    ) -> None:
        super().__init__(family, slots)
        # A kernel walks all the tensors of a slot in one order. The others go through a copy.
        self._staged_gradients: dict[int, Tensor] = {}
        self._staged_targets: list[tuple[Tensor, Tensor]] = []
        self._scalars: list[Tensor] = []  # alive until the next step, as the kernel points at them

        rows = [
            self._row(index, *pair) for index, pair in enumerate(zip(slots, gradients, strict=True))
        ]
        self.table = np.array(rows, abi.TENSOR)
        chunk_counts = np.maximum(-(-self.table["size"] // chunk_size), 1)
        self.table["chunk_count"] = chunk_counts
        self.table["first_chunk"] = np.cumsum(chunk_counts) - chunk_counts
        self._partials = self.sums.new_empty(int(chunk_counts.sum()), len(Sum))
        self._device_table = self.to_device(self.table)
        self._buffers = tuple(
            map(
                address,
                (self._device_table, self._partials, self.sums, self.ratios, self.gradient_total),
            )
        )

    def _row(self, index: int, slot: Slot, gradient: Tensor) -> tuple[Any, ...]:
        weight = slot.weight
        strides = layout.working_strides(weight)
        if not layout.is_laid_out(gradient, strides):
            self._staged_gradients[index] = layout.empty_beside(weight, gradient.dtype)

        def in_place_or_staged(target: Tensor | None) -> Tensor | None:
            if target is None or layout.is_laid_out(target, strides):
                return target
            copy = layout.empty_beside(weight, target.dtype)
            self._staged_targets.append((target, copy))
            return copy

        streams = (
            in_place_or_staged(weight),
            slot.remainder,
            gradient,
            slot.first,
            slot.second,
            in_place_or_staged(slot.output),
        )
        return abi.tensor_fields(streams, slot.step, weight.numel(), slot.group)

    def run(
        self,
        passes: tuple[Pass, ...],
        rules: Sequence[Rule],
        gradients: list[Tensor],
        controls: Controls,
    ) -> None:
        self._scalars = []
        scalars = map(self._scalar_address, (controls.loss_scale, controls.found_inf))
        step = abi.step_fields((*self._buffers, *scalars), len(self.slots), passes, controls)
        rule_table = np.array(
            [abi.rule_fields(rule, self._scalar_address(rule.lr)) for rule in rules], abi.RULE
        )
        if self._staged_gradients:
            gradients = gradients.copy()
            for index, copy in self._staged_gradients.items():
                gradients[index] = copy.copy_(gradients[index])
        for target, copy in self._staged_targets:
            copy.copy_(target)

        addresses = np.frombuffer(layout.addresses(gradients), np.uint64)
        agenda = tuple(
            tuple(pass_ for pass_ in passes if takes_part(rule, pass_, controls.guarded))
            for rule in rules
        )
        self.launch(step, rule_table, addresses, agenda)

        if Pass.APPLY in passes:
            for target, copy in self._staged_targets:
                target.copy_(copy)

    def _scalar_address(self, scalar: Tensor | float | None) -> int:
        if not isinstance(scalar, Tensor):
            return 0
        if scalar.device != self.device or scalar.dtype is not torch.float32:
            scalar = self.move_scalar(scalar)
        self._scalars.append(scalar)
        return scalar.data_ptr()

    def move_scalar(self, scalar: Tensor) -> Tensor:
        return scalar_on(scalar, self.device)

    def to_device(self, table: NDArray[Any]) -> Tensor:
        return torch.from_numpy(table.view(np.uint8))

    @abstractmethod
    def launch(
        self,
        step: tuple[Any, ...],
        rules: NDArray[np.void],
        gradients: NDArray[np.uint64],
        agenda: Agenda,
    ) -> None:
        """Runs the kernel. `step` is a row of `abi.STEP`, and `gradients` are addresses."""
