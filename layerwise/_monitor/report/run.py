"""A training run as tables, and the quantities derived from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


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


@dataclass(frozen=True)
class Run:
    steps: list[int]  # increasing
    names: list[str]
    per_tensor: dict[str, Series]
    overall: dict[str, Series]  # the `global/` keys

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
