"""The little that a monitor keeps of every step: one copy of its sums, left on the device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._backends.executor import Executor
from .._rules.settings import FLOAT32_MAX, Pass, Sum, moved
from .reading import Key, Outcome
from .table import LayerTable


class Layout:
    """Whose sums an executor holds. It keeps no tensor alive."""

    def __init__(self, table: LayerTable, executor: Executor) -> None:
        counts = executor.layer_counts
        ids = [id(table.params[index]) for index in executor.indices.tolist()]
        split = [(key, count) for key, count in zip(ids, counts.tolist(), strict=True) if count > 1]
        self.keys: list[Key] = [*ids, *((key, i) for key, count in split for i in range(count))]
        self.groups = np.array(table.group_numbers, np.intp)[executor.indices].repeat(counts)
        self._starts, self._is_part = np.cumsum(counts) - counts, (counts > 1).repeat(counts)

    def by_key(self, squares: NDArray[np.float64]) -> NDArray[np.float64]:
        """From a column for each layer to one for each of `keys`."""
        wholes = np.add.reduceat(squares, self._starts, axis=1)
        return np.concatenate([wholes, squares[:, self._is_part]], axis=1)


class Form(NamedTuple):
    """How to read a trace. Those of one form are stacked, and read together with a row each."""

    layouts: tuple[Layout, ...]
    gradient_passes: tuple[Pass, ...] | None  # by group; None if a survey took all the norms
    of_update: bool  # only its weight norms mean anything
    skips_nonfinite: bool
    has_found_inf: bool
    has_scaler: bool

    def skipped(self, rows: NDArray[np.float64]) -> NDArray[np.bool_]:
        """`Controls.skips`, on the host, where it costs no launch."""
        skipped = np.zeros(len(rows), bool)
        if self.skips_nonfinite:
            skipped |= ~(rows[:, -1] <= FLOAT32_MAX)
        if self.has_found_inf:
            skipped |= rows[:, -2] != 0
        return skipped

    def squares(
        self, rows: NDArray[np.float64]
    ) -> Iterator[tuple[list[Key], NDArray[np.float64], NDArray[np.float64]]]:
        """For each executor: its keys, and their squared gradient and weight norms."""
        for layout in self.layouts:
            count = len(layout.groups)
            end = len(Pass) * count * len(Sum)
            sums, rows = rows[:, :end].reshape(-1, len(Pass), count, len(Sum)), rows[:, end:]
            gradients = sums[:, Pass.SURVEY, :, Sum.GRADIENT]
            if self.gradient_passes is not None:
                passes = np.array(self.gradient_passes, np.intp)[layout.groups]
                gradients = sums[..., Sum.GRADIENT][:, passes, np.arange(count)]
            weights = sums[..., Sum.WEIGHT].max(axis=1)  # whichever pass took them
            yield layout.keys, layout.by_key(gradients), layout.by_key(weights)


class Trace(NamedTuple):
    form: Form
    packed: Tensor  # the sums, then any `found_inf` and the gradient total if the step may skip


def trace_of(outcome: Outcome) -> Trace:
    """Runs after every monitored step, when the caches are cold and each call is dear."""
    table, executors, controls = outcome.table, outcome.executors, outcome.controls
    if table.layouts is None:
        table.layouts = tuple(Layout(table, executor) for executor in executors)
    passes = None if controls.guarded else tuple(table.groups.gradient_passes)
    verdict = [] if controls.found_inf is None else [controls.found_inf]
    has_scaler = bool(verdict) or controls.loss_scale is not None
    of_update, skips_nonfinite = table.rule.measure_includes_lr, controls.skip_nonfinite
    form = Form(table.layouts, passes, of_update, skips_nonfinite, bool(verdict), has_scaler)
    if len(executors) == 1 and not controls.may_skip:
        return Trace(form, executors[0].sums.clone())
    parts = [*(executor.sums for executor in executors), *verdict, outcome.gradient_total]
    return Trace(form, torch.cat([moved(part, parts[0].device).reshape(-1) for part in parts]))
