"""The order of the CUDA kernel's work items.

The kernel cannot deadlock as long as every item comes after all the items that it waits for.
"""

import numpy as np
from numpy.typing import NDArray

from .._rules.settings import Pass
from . import abi

Agenda = tuple[tuple[Pass, ...], ...]  # for each group, the passes that its layers go through
_SURVEYED_PER_ITEM = 4  # a survey reads 4 bytes an element, so one chunk would not repay its ticket


def schedule(
    table: NDArray[np.void], agenda: Agenda, guarded: bool, lags: NDArray[np.float64]
) -> NDArray[np.void]:
    """Lists the items for every chunk in `table` and pass in `agenda`.

    A layer's updates start its group's lag, in items, after its last norm: late enough that few
    blocks wait for the norms, and early enough for its data still to be in the L2 cache.
    """
    counts = table["chunk_count"]
    layer = np.repeat(np.arange(len(table)), counts)
    chunk = np.arange(len(layer)) - table["first_chunk"][layer]

    def takes_part(pass_: Pass) -> NDArray[np.bool_]:
        return np.array([pass_ in passes for passes in agenda], np.bool_).take(table["group"])

    def items(selected: NDArray[np.bool_], pass_: Pass | NDArray[np.int_]) -> NDArray[np.void]:
        listed = np.zeros(len(layer), abi.ITEM)
        listed["layer"], listed["chunk"], listed["pass"] = layer, chunk, pass_
        listed["chunk_count"], listed["is_first"] = 1, chunk == 0
        return listed[selected[layer]]

    # Everything else waits for a guarded survey. It runs backwards, to end where the rest begins.
    surveyed, measured = takes_part(Pass.SURVEY), takes_part(Pass.MEASURE)
    survey = items(surveyed & guarded, Pass.SURVEY)
    survey = survey[survey["chunk"] % _SURVEYED_PER_ITEM == 0][::-1]
    left = counts[survey["layer"]] - survey["chunk"]
    survey["chunk_count"] = np.minimum(left, _SURVEYED_PER_ITEM)
    survey["is_first"] = left <= _SURVEYED_PER_ITEM

    has_norms = measured | (surveyed & (not guarded))
    norms = items(has_norms, np.where(measured, Pass.MEASURE, Pass.SURVEY)[layer])
    starts = np.cumsum(counts * has_norms) + np.round(lags)[table["group"]] - 0.5

    updates = items(takes_part(Pass.APPLY), Pass.APPLY)
    updated = updates["layer"]
    if len(norms):  # start from the end of each layer, which was read last
        updates["chunk"] = counts[updated] - 1 - updates["chunk"]

    times = np.concatenate([np.arange(len(norms)), starts[updated]])
    rest = np.concatenate([norms, updates], dtype=abi.ITEM)[np.argsort(times, kind="stable")]
    queue = np.concatenate([survey, rest], dtype=abi.ITEM)
    runs = queue["layer"] * len(Pass) + queue["pass"]
    ends = np.flatnonzero(np.diff(runs, append=-1)) + 1
    queue["run_end"] = ends.repeat(np.diff(ends, prepend=0))
    return queue
