"""Row-wise steps: each row that a gradient touches is a tensor of its own."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import abi
from .abi import address
from .fused import FUSED_DTYPES
from .interface import (
    Backend,
    Controls,
    Executor,
    Family,
    Pass,
    Rule,
    Slot,
    Sum,
    scalar_on,
)

ROW_SUMS = 4  # over the touched rows: squared gradient, squared change, trust ratio, and 1


class RowExecutor(Executor):
    """Steps tables whose state is contiguous. Their gradients may change in size and layout."""

    def __init__(self, family: Family, slots: Sequence[Slot], backend: Backend) -> None:
        super().__init__(family, slots)
        self.name = backend.name
        self._backend = backend
        self._weight_survey: Executor | None = None

    def run(
        self,
        passes: tuple[Pass, ...],
        rules: Sequence[Rule],
        gradients: list[Tensor],
        controls: Controls,
    ) -> None:
        tables = [(s, rules[s.group], g) for s, g in zip(self.slots, gradients, strict=True)]
        if Pass.SURVEY in passes and controls.observe:
            self._survey_weights()
        if Pass.SURVEY in passes and controls.guarded:
            for index, table in enumerate(tables):
                self.sums[:, index, Sum.GRADIENT] = self.visit(*table, controls, apply=False)[0]
            self.gradient_total.copy_(self.sums[Pass.SURVEY, :, Sum.GRADIENT].sum())
        if Pass.APPLY not in passes:
            return
        for index, table in enumerate(tables):
            sums = self.visit(*table, controls, apply=True)
            if controls.observe:
                gradient, change, ratios, rows = sums
                if not controls.guarded:
                    self.sums[:, index, Sum.GRADIENT] = gradient
                self.sums[Pass.APPLY, index, Sum.RESULT] = change
                self.ratios[index] = torch.where(rows > 0, ratios / rows, 1)
        stepped = ~controls.skips(self.gradient_total) if controls.may_skip else 1
        for slot in self.slots:
            if slot.first is not None and slot.step is not None:
                slot.step.add_(stepped)

    @abstractmethod
    def visit(
        self, slot: Slot, rule: Rule, gradient: Tensor, controls: Controls, *, apply: bool
    ) -> Tensor:
        """Surveys or steps one table, but does not count the step.

        Returns the `ROW_SUMS`. A step that is not observed may leave them out.
        """

    def _survey_weights(self) -> None:
        """A monitor reports the norm of the whole table, which a step has no need to read."""
        weights = [slot.weight for slot in self.slots]
        if self._weight_survey is None:
            slots = [Slot(slot.weight, 0, remainder=slot.remainder) for slot in self.slots]
            self._weight_survey = self._backend.dense(Family.RESCALE_GRADIENT, slots, weights)
        controls = Controls(max_grad_norm=torch.inf, observe=True)
        self._weight_survey.run((Pass.SURVEY,), [Rule(1.0)], weights, controls)
        self.sums[..., Sum.WEIGHT] = self._weight_survey.sums[Pass.SURVEY, :, Sum.WEIGHT]


class FusedRowExecutor(RowExecutor):
    """Sorts a gradient's indices, which needs no sync, and leaves the rest to one launch."""

    def __init__(self, family: Family, slots: Sequence[Slot], backend: Backend) -> None:
        super().__init__(family, slots, backend)
        self._merged = torch.empty(0, dtype=torch.float32, device=self.device)

    def visit(
        self, slot: Slot, rule: Rule, gradient: Tensor, controls: Controls, *, apply: bool
    ) -> Tensor:
        rows = order = None
        values = gradient
        if gradient.is_sparse:
            rows, order = gradient._indices()[0].sort(stable=True)
            values = gradient._values()
            if len(self._merged) < values.numel():
                self._merged = self._merged.new_empty(values.numel())
        values = (
            (values if values.dtype in FUSED_DTYPES else values.float()).resolve_neg().contiguous()
        )
        table = replace(slot, weight=slot.weight.contiguous())
        keeps_sums = controls.observe or not apply
        sums = self.sums.new_empty(len(values) * keeps_sums, ROW_SUMS)
        lr, loss_scale, found_inf = (
            scalar_on(scalar, self.device) if isinstance(scalar, Tensor) else None
            for scalar in (rule.lr, controls.loss_scale, controls.found_inf)
        )

        step = abi.step_fields(
            (0, 0, 0, 0, address(self.gradient_total), address(loss_scale), address(found_inf)),
            1,
            (Pass.APPLY if apply else Pass.SURVEY,),
            controls,
        )
        streams = (table.weight, slot.remainder, values, slot.first, slot.second, None)
        fields = (
            step,
            abi.rule_fields(rule, address(lr)),
            abi.tensor_fields(streams, slot.step, values.shape[1], 0),
            *map(address, (rows, order, self._merged, sums if keeps_sums else None)),
            len(values),
            len(table.weight),
        )
        if values.numel():
            self.launch(fields, len(values))
        else:
            sums.zero_()
        if apply and table.weight is not slot.weight:
            slot.weight.copy_(table.weight)
        return self.add_rows(sums) if keeps_sums else sums

    @abstractmethod
    def launch(self, fields: tuple[Any, ...], count: int) -> None:
        """Runs the kernel on a row of `abi.ROW_LAUNCH`, which has `count` gradient entries."""

    def add_rows(self, sums: Tensor) -> Tensor:
        return sums.sum(0)
