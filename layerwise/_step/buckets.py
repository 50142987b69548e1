"""Cuts a wrapped optimizer's step into buckets of tensors, whose copies share one block of memory.

A bucket is copied, stepped and limited while it is in the cache, and then the next takes its room.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor

from .._layers import dtensor, layout
from .._layers.params import State, has_values, part_of
from .._layers.pieces import Shards
from .._options import Group
from .._rules.algorithms import SURVEY
from .stepper import Stepper
from .table import LayerTable, Work

CACHED_BYTES = 2**23  # with its copy, its gradients and its state, a bucket fits in a CPU's cache
LARGEST_BYTES = 30 * 10**6  # where each bucket costs launches, or an exchange between ranks
_ALIGNMENT = 256

Bucket = dict[int, slice]  # consecutive parameters: for the number of a group, which of its own


def buckets_of(groups: Sequence[Group], shards: Shards) -> list[Bucket]:
    """Ranks that share a layer cut at the same places, since only whole shapes count."""
    buckets, filled = [Bucket()], 0.0
    for number, group in enumerate(groups):
        start = 0
        for position, param in enumerate(group["params"]):
            share = _share_of_a_bucket(param, shards)
            if share and filled and filled + share > 1:
                if position:
                    buckets[-1][number] = slice(start, position)
                buckets.append({})
                start, filled = position, 0.0
            filled += share
        buckets[-1][number] = slice(start, len(group["params"]))
    return buckets


def _share_of_a_bucket(param: Tensor, shards: Shards) -> float:
    if type(param) in (Tensor, torch.nn.Parameter) and id(param) not in shards.described:
        return (
            param.numel() * param.element_size() / (CACHED_BYTES if param.is_cpu else LARGEST_BYTES)
        )
    if not has_values(param):
        return 0.0
    elements = sum(
        math.prod(tensor.shape) / math.prod(group.size() for group in tensor.process_groups)
        for tensor in shards.tensors_in([param])
    )
    return elements * param.element_size() / LARGEST_BYTES


def groups_in(bucket: Bucket, groups: Sequence[Group]) -> list[Group]:
    return [part_of(groups[number], number, part) for number, part in bucket.items()]


class Arena:
    """The memory for one kind of copy, of the weights or of the gradients."""

    def __init__(self) -> None:
        self.state: State = {}  # each parameter's copy
        self._sections: list[slice] = []
        self._basis: object = None  # a table has new sections whenever a tensor has changed

    def share(self, stepper: Stepper, work: Work, buckets: list[Bucket]) -> Work:
        """The work with a section for each bucket, and with its copies in this memory."""
        sizes = (sum(part.stop - part.start for part in bucket.values()) for bucket in buckets)
        sections = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
        survey = stepper.prepare(work._replace(key=(work.key, work.rule), rule=SURVEY))
        key = (work.key, work.rule, Arena)
        if survey.sections is not self._basis or sections != self._sections:
            stepper.forget(key)
            self._basis, self.state = None, {}  # so that two blocks never live at once
            with torch.inference_mode(False):
                self.state = _lay_out(survey, work, sections)
            self._sections, self._basis = sections, survey.sections
        return work._replace(key=key, state=self.state, sections=sections)


def _lay_out(survey: LayerTable, work: Work, sections: list[slice]) -> State:
    """Gives each parameter that the survey has admitted a copy. Every section starts at byte 0."""
    executors = survey.sections[0].executors
    slots = {
        index: slot
        for executor in executors
        for index, slot in zip(executor.indices.tolist(), executor.slots, strict=True)
    }
    state: State = {}
    places, sizes = [], Counter[torch.device]()
    for section in sections:
        used = Counter[torch.device]()
        for index in filter(slots.__contains__, range(section.start, section.stop)):
            param, slot = survey.params[index], slots[index]
            if work.gradients is None and param.grad is not None and param.grad.is_sparse:
                continue  # its table makes a sparse copy
            if not layout.has_own_memory(slot.weight):
                state[param] = {"copy": torch.empty_like(param, dtype=slot.gradient_dtype)}
                continue
            size = slot.weight.numel() * slot.gradient_dtype.itemsize
            places.append((param, slot, used[slot.weight.device], size))
            used[slot.weight.device] += size + -size % _ALIGNMENT
        sizes |= used
    devices = {executor.device for executor in executors}
    blocks = {each: torch.empty(sizes[each], dtype=torch.uint8, device=each) for each in devices}
    for param, slot, start, size in places:
        flat = blocks[slot.weight.device][start : start + size].view(slot.gradient_dtype)
        copy = flat.as_strided(slot.weight.shape, slot.strides)
        state[param] = {"copy": dtensor.spread_like(copy, param)}
    return state
