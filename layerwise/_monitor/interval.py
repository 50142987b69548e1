"""What happened since the last sample: peaks, skipped steps and the first non-finite value."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from .stretch import UNMEASURED, Steps
from .table import Table

# So many overflows in a row have divided a loss scale by 10¹⁵, so the scale is not their cause.
ROUTINE_OVERFLOWS = 50


class Nonfinite(NamedTuple):
    step: int
    names: list[str]  # of the tensors with inf or NaN in the weight or the gradient
    weights: list[str]  # of those that have it in the weight

    def metrics(self) -> dict[str, float]:
        weights = set(self.weights)
        kinds = {name: "weight" if name in weights else "grad" for name in self.names}
        flags = {f"nonfinite_{kind}/{name}": 1.0 for name, kind in kinds.items()}
        return {"global/first_nonfinite_step": float(self.step), **flags}


def earliest(candidates: Iterable[Nonfinite | None]) -> Nonfinite | None:
    if not (found := [each for each in candidates if each is not None]):
        return None
    step = min(each.step for each in found)
    found = [each for each in found if each.step == step]
    names = dict.fromkeys(name for each in found for name in each.names)
    return Nonfinite(step, list(names), [name for each in found for name in each.weights])


@dataclass
class Interval:
    peaks: dict[str, tuple[float, int]] = field(default_factory=dict)  # squared, with its step
    # Each step's squared norm is kept, since ranks that share the layers must add theirs up.
    totals: dict[int, float] = field(default_factory=dict)
    skipped: set[int] = field(default_factory=set)
    nonfinite: Nonfinite | None = None

    def add(self, steps: Steps) -> None:
        self.skipped.update(compress(steps.numbers, steps.skipped))
        if not steps.names:
            return
        finite = np.where(np.isfinite(steps.squares), steps.squares, UNMEASURED)
        highest = zip(steps.names, finite.max(0).tolist(), finite.argmax(0).tolist(), strict=True)
        for name, square, row in highest:
            if square > self.peaks.get(name, (UNMEASURED,))[0]:
                self.peaks[name] = (square, steps.numbers[row])
        wholes = steps.squares[:, : steps.tensor_count]
        totals = np.where((wholes == UNMEASURED).all(1), np.nan, wholes.clip(min=0).sum(1))
        self.totals.update(zip(steps.numbers, totals.tolist(), strict=True))

    def metrics(self, table: Table | None) -> dict[str, float]:
        metrics = {"global/skipped_steps": float(len(self.skipped))}
        if totals := {step: each for step, each in self.totals.items() if math.isfinite(each)}:
            step = max(totals, key=totals.__getitem__)
            metrics["global/peak_grad_norm"] = math.sqrt(totals[step])
            metrics["global/peak_step"] = float(step)
        # The sums do not tell a missing gradient from one of zeros, but the sample does.
        stepped = set(compress(table.names, table.rows["has_gradient"].tolist()) if table else ())
        peaks = [(name, *peak) for name, peak in self.peaks.items() if peak[0] or name in stepped]
        metrics |= {f"peak_grad_norm/{name}": math.sqrt(square) for name, square, _ in peaks}
        return metrics | {f"peak_step/{name}": float(step) for name, _, step in peaks}


class NonfiniteWatch:
    """A loss scaler overflows and skips as a matter of course. That counts only if it lasts."""

    def __init__(self) -> None:
        self._overflows = 0  # in a row
        self._first_overflow: Nonfinite | None = None

    def first_in(self, steps: Steps) -> Nonfinite | None:
        bad_weights = steps.bad_weights[:, : steps.tensor_count]
        bad = bad_weights | ~np.isfinite(steps.squares[:, : steps.tensor_count])

        def at(row: int) -> Nonfinite:
            names = (list(compress(steps.names, each[row])) for each in (bad, bad_weights))
            return Nonfinite(steps.numbers[row], *names)

        counts = bad_weights.any(axis=1) | (bad.any(axis=1) & ~steps.overflowed)
        found: list[Nonfinite | None] = [at(int(counts.argmax()))] if counts.any() else []
        for row, overflowed in enumerate(steps.overflowed.tolist()):
            self._overflows = self._overflows + 1 if overflowed else 0
            if self._overflows == 1:
                self._first_overflow = at(row)
            elif self._overflows == ROUTINE_OVERFLOWS:
                found.append(self._first_overflow)
        return earliest(found)


def joined(shares: Sequence[tuple[Table, Interval]]) -> tuple[Table, Interval]:
    """From ranks that each hold some of the layers. Pipeline stages may use the same names."""
    tables, whole, taken = [], Interval(), set[str]()
    for rank, (table, interval) in enumerate(shares):
        new = {name: f"rank{rank}.{name}" for name in taken}
        tables.append(table._replace(names=tuple(new.get(name, name) for name in table.names)))
        taken.update(tables[-1].names)
        whole.peaks |= {new.get(name, name): peak for name, peak in interval.peaks.items()}
        for step, square in interval.totals.items():
            whole.totals[step] = whole.totals.get(step, 0.0) + square
        whole.skipped |= interval.skipped
        if found := interval.nonfinite:
            renamed = ([new.get(n, n) for n in names] for names in (found.names, found.weights))
            whole.nonfinite = earliest([whole.nonfinite, Nonfinite(found.step, *renamed)])
    return Table.joined(tables), whole
