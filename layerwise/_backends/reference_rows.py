"""Row-wise steps in plain torch: gather the touched rows, step them side by side, scatter them."""

from __future__ import annotations

import torch
from torch import Tensor

from .interface import Controls, Pass, Rule, Slot
from .precision import working_dtype
from .reference import TensorStep, Verdict
from .rows import ROW_SUMS, RowExecutor


class ReferenceRowExecutor(RowExecutor):
    def visit(
        self, slot: Slot, rule: Rule, gradient: Tensor, controls: Controls, *, apply: bool
    ) -> Tensor:
        rows, values = _touched(gradient.to(working_dtype(slot.weight.dtype)))
        tables = {name: getattr(slot, name) for name in ("weight", "first", "second", "remainder")}
        parts = {name: table[rows] for name, table in tables.items() if table is not None}
        assert slot.step is not None
        touched = Slot(group=0, step=slot.step.clone(), **parts)
        verdict = Verdict(controls._replace(observe=True), self.gradient_total)
        step = TensorStep(self.family, touched, rule, verdict, values)

        def squares(vector: Tensor) -> Tensor:
            return vector.square().sum(1, keepdim=True, dtype=self.sums.dtype)

        weight, unscaled = squares(step.weight), squares(step.gradient)
        totals = self.sums.new_zeros(ROW_SUMS)
        totals[0] = unscaled.sum()
        if apply:
            measured = squares(step.measure()) if rule.trust.ratio_pass is Pass.MEASURE else weight
            sums = torch.stack([weight, unscaled, measured]).expand(len(Pass), -1, -1, -1)
            ratios, fell_back = step.trust_ratio(sums)
            *_, change = step.apply(ratios, fell_back)
            for name, part in parts.items():
                tables[name][rows] = part
            totals[1], totals[2] = squares(change).sum(), ratios.expand_as(weight).sum()
            totals[3] = len(values)
        return totals


def _touched(gradient: Tensor) -> tuple[Tensor, Tensor]:
    if not gradient.is_sparse:
        return torch.arange(len(gradient), device=gradient.device), gradient
    rows, inverse = gradient._indices()[0].unique(return_inverse=True)
    values = gradient._values()
    summed = values.new_zeros(len(rows), values.shape[1]).index_put_(
        (inverse,), values, accumulate=True
    )
    inside = (rows >= 0) & (rows < len(gradient))
    return rows[inside], summed[inside]
