"""Finds the steps at which a layer's gradient was far larger than before and after."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .run import Floats, Run

FACTOR = 20  # over the usual level
FIRST_SAMPLE_FACTOR = 100  # gradients often fall steeply at the start of a run
SETTLING_STEPS = 20
WINDOW_SAMPLES, WINDOW_STEPS = 10, 100  # the usual level is taken over the longer, on each side
SAME_SPIKE_STEPS = 10


class Peak(NamedTuple):
    step: int
    layer: int  # its column in the run
    norm: float
    factor: float


class Spike(NamedTuple):
    """Peaks that came within a few steps of each other."""

    highest: Peak  # by its factor
    peaks: list[Peak]  # by step


def find_spikes(run: Run) -> list[Spike]:
    """The largest comes first."""
    groups: list[list[Peak]] = []
    for peak in sorted(_outliers(run)):
        if not groups or peak.step - groups[-1][-1].step > SAME_SPIKE_STEPS:
            groups.append([])
        groups[-1].append(peak)
    spikes = [Spike(max(group, key=lambda peak: peak.factor), group) for group in groups]
    return sorted(spikes, key=lambda spike: -spike.highest.factor)


def _outliers(run: Run) -> list[Peak]:
    layers = np.flatnonzero(run.is_layer)
    norms, steps = _positive(run.peaks.values[:, layers]), run.peak_steps[:, layers]
    spacing = float(np.median(np.diff(run.steps))) if run.steps[1:] else WINDOW_STEPS
    window = max(WINDOW_SAMPLES, int(WINDOW_STEPS / spacing))
    # Once the loss is near zero, one hard batch stands far above the rest, and does no harm.
    start = _level(norms[:window])
    found = []
    for row, here in enumerate(norms):
        before, after = norms[max(row - window, 0) : row], norms[row + 1 : row + 1 + window]
        earlier = steps[row] < run.steps[row]
        # At the ends of the log, the sampled step itself shows whether the gradient fell again.
        if not (row and len(after)):
            sampled = _positive(run.per_tensor["grad_norm"].values[row, layers])
            after = np.fmax(np.where(earlier, sampled, np.nan), _level(after))[None]
        if row:
            lowest = np.fmin.reduce(before)  # far quicker than a median, and rules most out
            chosen = np.flatnonzero((here / FACTOR > lowest) & ~(here < start))
            factors = here[chosen] / np.fmax(_level(before[:, chosen]), _level(after[:, chosen]))
            is_spike = factors > FACTOR
        else:
            chosen, factors = np.arange(len(layers)), here / after[0]
            # In the first steps, only a layer that stands out from the others counts.
            common = np.where(steps[0] > SETTLING_STEPS, 1, np.fmax(_level(factors[:, None]), 1))
            is_spike = earlier & (factors / common > FIRST_SAMPLE_FACTOR)
        for at, factor in zip(chosen[is_spike], factors[is_spike].tolist(), strict=True):
            found.append(Peak(int(steps[row, at]), int(layers[at]), float(here[at]), factor))
    return found


def _positive(values: Floats) -> Floats:
    """The clip keeps quotients finite."""
    return np.where(np.isfinite(values) & (values > 0), values.clip(1e-150, 1e150), np.nan)


def _level(norms: Floats) -> Floats:
    """Each column's median. Of two middle values it takes the lower: the other may be a spike."""
    if not len(norms):
        return np.full(norms.shape[1], np.nan)
    middle = (np.isfinite(norms).sum(axis=0) - 1) // 2
    level: Floats = np.sort(norms, axis=0)[middle, np.arange(norms.shape[1])]  # NaN sorts last
    return level
