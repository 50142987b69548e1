"""The order of the CUDA kernel's work items.

The kernel cannot deadlock as long as every item comes after all the items that it waits for.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from . import abi
from .fused import Agenda
from .interface import Pass


def schedule(table: NDArray[np.void], agenda: Agenda, guarded: bool, lag: int) -> NDArray[np.void]:
    """Lists (tensor, chunk, pass) for every chunk in `table` and pass in `agenda`.

    A tensor's updates start `lag` items after its last norm: late enough for the norms to be done,
    so that no block waits, and early enough for its data still to be in the L2 cache.
    """
    counts = table["chunk_count"]
    tensor = np.repeat(np.arange(len(table)), counts)
    chunk = np.arange(len(tensor)) - table["first_chunk"][tensor]

    def takes_part(pass_: Pass) -> NDArray[np.bool_]:
        return np.array([pass_ in passes for passes in agenda], np.bool_).take(table["group"])

    def items(selected: NDArray[np.bool_], pass_: Pass | NDArray[np.int_]) -> NDArray[np.void]:
        listed = np.empty(len(tensor), abi.ITEM)
        listed["tensor"], listed["chunk"], listed["pass"] = tensor, chunk, pass_
        return listed[selected[tensor]]

    # Everything else waits for a guarded survey. It runs backwards, to end where the rest begins.
    surveyed, measured = takes_part(Pass.SURVEY), takes_part(Pass.MEASURE)
    survey = items(surveyed & guarded, Pass.SURVEY)[::-1]

    has_norms = measured | (surveyed & (not guarded))
    norms = items(has_norms, np.where(measured, Pass.MEASURE, Pass.SURVEY)[tensor])
    norms_end = np.cumsum(counts * has_norms)

    updates = items(takes_part(Pass.APPLY), Pass.APPLY)
    updated = updates["tensor"]
    if len(norms):  # start from the end of each tensor, which was read last
        updates["chunk"] = counts[updated] - 1 - updates["chunk"]

    times = np.concatenate([np.arange(len(norms)), norms_end[updated] + lag - 0.5])
    rest = np.concatenate([norms, updates])[np.argsort(times, kind="stable")]
    return np.concatenate([survey, rest])
