"""A training run as tables, and the quantities derived from them."""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

PART = re.compile(r"(.*)\[\d+\]", re.DOTALL)


class Series(NamedTuple):
    """One metric, with a row for each sample. A per-tensor one has a column for each tensor."""

    values: Floats  # NaN where absent
    present: Flags  # tells a logged NaN from an absent key

    @property
    def finite(self) -> Flags:
        return np.isfinite(self.values)

    @property
    def nonfinite(self) -> Flags:
        return self.present & ~self.finite

    def only(self, columns: Flags) -> Series:
        return Series(self.values[:, columns], self.present[:, columns])


@dataclass(frozen=True)
class Run:
    steps: list[int]  # increasing
    names: list[str]
    per_tensor: dict[str, Series]
    overall: dict[str, Series]  # the `global/` keys

    def only(self, columns: Flags) -> Run:
        if columns.all():
            return self
        per_tensor = {metric: series.only(columns) for metric, series in self.per_tensor.items()}
        return Run(self.steps, list(compress(self.names, columns)), per_tensor, self.overall)

    @cached_property
    def _wholes(self) -> list[str | None]:
        names = set(self.names)
        return [whole_of(name, names) for name in self.names]

    @cached_property
    def is_part(self) -> Flags:
        """Without these names, every weight is counted once, in its tensor."""
        return np.array([whole is not None for whole in self._wholes], bool)

    @cached_property
    def is_layer(self) -> Flags:
        """With only these names, every weight is counted once, in its layer."""
        split = set(self._wholes)
        return np.array([name not in split for name in self.names], bool)

    @cached_property
    def is_frozen(self) -> Flags:
        """The tensors that have no gradient anywhere in the log."""
        return np.logical_not(self.peaks.present.any(axis=0)) & ~self.is_part

    @cached_property
    def peaks(self) -> Series:
        """The largest gradient norms since the last sample. Older logs have the sampled ones."""
        peak, sampled = self.per_tensor["peak_grad_norm"], self.per_tensor["grad_norm"]
        values = np.where(peak.present, peak.values, sampled.values)
        return Series(values, peak.present | sampled.present)

    @property
    def peak_steps(self) -> Floats:
        logged = self.per_tensor["peak_step"]
        return np.where(logged.finite, logged.values, np.array(self.steps)[:, None])

    def weight_norm_of(self, tensors: Flags) -> Series:
        """Over some tensors together."""
        values, present = self.per_tensor["weight_norm"].only(tensors)
        with np.errstate(over="ignore"):
            norms = np.sqrt(np.square(values).sum(axis=1, where=present))
        logged = np.any(present, axis=1)
        return Series(np.where(logged, norms, np.nan), logged)

    @property
    def skipped(self) -> Flags:
        return self.overall["skipped"].values > 0

    @property
    def nonfinite(self) -> Flags:
        """Which samples hold an inf or a NaN."""
        found = self.overall["nonfinite_tensors"].values > 0
        for series in self.overall.values():
            found |= series.nonfinite
        for series in self.per_tensor.values():
            found |= series.nonfinite.any(axis=1)
        return found

    @property
    def update_to_weight(self) -> Series:
        """Absent on skipped samples, whose update of 0 says nothing, and for all-zero weights."""
        update, weight = self.per_tensor["update_norm"], self.per_tensor["weight_norm"]
        present = update.present & weight.present & (weight.values != 0) & ~self.skipped[:, None]
        with np.errstate(all="ignore"):
            return Series(
                np.where(present & weight.finite, update.values / weight.values, np.nan), present
            )


def whole_of(name: str, names: Container[str]) -> str | None:
    """The split tensor of which this is a layer, if it is one."""
    match = PART.fullmatch(name)
    return match[1] if match and match[1] in names else None


def spread(values: Floats, axis: int) -> Floats:
    """The lowest, median and highest finite value along an axis, stacked. NaN if there is none."""
    lines = np.moveaxis(values, axis, -1)
    if not lines.size:
        return np.full((3, len(lines)), np.nan)
    # np.nanmedian would warn about lines with no value, and loops over lines in Python.
    finite = np.isfinite(lines)
    ordered = np.sort(np.where(finite, lines, np.nan))  # NaN sorts last
    counts, each = finite.sum(axis=1), np.arange(len(lines))
    below, above = ordered[each, (counts - 1) // 2], ordered[each, counts // 2]
    return np.stack([ordered[:, 0], below + (above - below) / 2, ordered[each, counts - 1]])
