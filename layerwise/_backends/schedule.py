"""The order of the CUDA kernel's work items.

The kernel cannot deadlock as long as every item comes after all the items that it waits for.
"""

import numpy as np
from numpy.typing import NDArray

from .._rules.settings import Pass
from . import abi

Agenda = tuple[tuple[Pass, ...], ...]  # for each group, the passes that its layers go through


def schedule(table: NDArray[np.void], agenda: Agenda, guarded: bool, lag: int) -> NDArray[np.void]:
    """Lists (layer, chunk, pass) for every chunk in `table` and pass in `agenda`.

    A layer's updates start `lag` items after its last norm: late enough for the norms to be done,
    so that no block waits, and early enough for its data still to be in the L2 cache.
    """
    counts = table["chunk_count"]
    layer = np.repeat(np.arange(len(table)), counts)
    chunk = np.arange(len(layer)) - table["first_chunk"][layer]

    def takes_part(pass_: Pass) -> NDArray[np.bool_]:
        return np.array([pass_ in passes for passes in agenda], np.bool_).take(table["group"])

    def items(selected: NDArray[np.bool_], pass_: Pass | NDArray[np.int_]) -> NDArray[np.void]:
        listed = np.empty(len(layer), abi.ITEM)
        listed["layer"], listed["chunk"], listed["pass"] = layer, chunk, pass_
        return listed[selected[layer]]

    # Everything else waits for a guarded survey. It runs backwards, to end where the rest begins.
    surveyed, measured = takes_part(Pass.SURVEY), takes_part(Pass.MEASURE)
    survey = items(surveyed & guarded, Pass.SURVEY)[::-1]

    has_norms = measured | (surveyed & (not guarded))
    norms = items(has_norms, np.where(measured, Pass.MEASURE, Pass.SURVEY)[layer])
    norms_end = np.cumsum(counts * has_norms)

    updates = items(takes_part(Pass.APPLY), Pass.APPLY)
    updated = updates["layer"]
    if len(norms):  # start from the end of each layer, which was read last
        updates["chunk"] = counts[updated] - 1 - updates["chunk"]

    times = np.concatenate([np.arange(len(norms)), norms_end[updated] + lag - 0.5])
    rest = np.concatenate([norms, updates])[np.argsort(times, kind="stable")]
    return np.concatenate([survey, rest])
