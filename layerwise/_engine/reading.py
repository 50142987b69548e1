"""The norms of an observed step, packed on the device and unpacked on the host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._backends.interface import Pass, Sum, moved, takes_part
from .engine import Outcome

ROW = np.dtype(
    [(name, np.float64) for name in ("weight", "gradient", "update", "ratio", "lr")]
    + [(name, np.bool_) for name in ("adapted", "clips", "has_gradient")]
)
Rows = NDArray[np.void]


class Reading:
    """A copy of an outcome's numbers. It holds no weight or state, so it is cheap to keep."""

    def __init__(self, outcome: Outcome) -> None:
        plan, rules = outcome.plan, outcome.rules
        order = [index for batch in plan.batches for index in batch.indices]
        self.param_ids = [id(plan.params[index]) for index in order]
        self._groups = np.array(plan.group_indices, np.intp)[order]
        self._trusts = [rule.trust for rule in rules]
        self._first_pass = [
            next(pass_ for pass_ in Pass if takes_part(rule, pass_, outcome.controls.guarded))
            for rule in rules
        ]
        self._rates = [None if isinstance(rule.lr, Tensor) else rule.lr for rule in rules]

        executors = [batch.executor for batch in plan.batches]
        parts = [executor.sums.transpose(0, 1) for executor in executors]
        parts += [executor.ratios for executor in executors]
        parts += [rule.lr for rule in rules if isinstance(rule.lr, Tensor)]
        parts.append(outcome.skipped())
        self.packed = torch.cat([moved(p, parts[0].device).reshape(-1) for p in parts])

    def unpack(self, packed: NDArray[np.float64]) -> tuple[Rows, bool]:
        """A `ROW` for each of `param_ids`, and whether the step was skipped."""
        count, groups = len(self.param_ids), self._groups
        end = count * len(Pass) * len(Sum)
        sums, ratios, rest = packed[:end], packed[end : end + count], packed[end + count :]
        norms = np.sqrt(sums.reshape(count, len(Pass), len(Sum)))
        first = norms[np.arange(count), np.array(self._first_pass, np.intp)[groups]]
        tensor_rates = iter(rest)
        rates = np.array([next(tensor_rates) if lr is None else lr for lr in self._rates])
        rows = np.ones(count, ROW)
        rows["weight"], rows["gradient"] = first[:, Sum.WEIGHT], first[:, Sum.GRADIENT]
        rows["update"], rows["lr"] = norms[:, Pass.APPLY, Sum.RESULT], rates[groups]
        rows["adapted"] = np.array([t.ratio_pass is not None for t in self._trusts])[groups]
        rows["clips"] = rows["adapted"] & np.array([t.clip for t in self._trusts], bool)[groups]
        rows["ratio"] = np.where(rows["adapted"], ratios, 1.0)
        return rows, bool(rest[-1])


class Readings(NamedTuple):
    """Around an optimizer that steps itself, gradients and update are read apart."""

    step: Reading | None
    update: Reading | None = None
