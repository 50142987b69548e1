"""Cuts a wrapped optimizer's step into buckets of tensors, whose copies share one block of memory.

A bucket is copied, stepped and limited while it is in the cache, and then the next takes its room.
"""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from .._layers import dtensor, layout
from .._layers.params import State, has_values, params_of, part_of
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
        self._states: list[State] = []  # for each bucket, the copies of its parameters
        self._buckets: list[Bucket] = []
        self._executors: object = None  # a table has new ones whenever a tensor has changed

    def divide(self, stepper: Stepper, work: Work, buckets: list[Bucket]) -> list[Work]:
        """One work for each bucket. Whatever any of them would refuse is refused now."""
        key = (work.key, work.rule)
        whole = stepper.prepare(work._replace(key=key, rule=SURVEY))
        if whole.executors is not self._executors or buckets != self._buckets:
            for number in range(len(self._states)):
                stepper.forget((key, number))
            self._executors, self._states = None, []  # so that two blocks never live at once
            with torch.inference_mode(False):
                self._states = _lay_out(whole, work, buckets)
            self._buckets, self._executors = buckets, whole.executors
        works, end = [], 0
        for number, (bucket, state) in enumerate(zip(buckets, self._states, strict=True)):
            groups = groups_in(bucket, work.groups)
            start, end = end, end + sum(len(group["params"]) for group in groups)
            gradients = work.gradients and work.gradients[start:end]
            works.append(
                Work(
                    (key, number),
                    work.rule,
                    groups,
                    work.read,
                    state,
                    None,
                    gradients,
                    work.read_only,
                )
            )
        return works


def _lay_out(whole: LayerTable, work: Work, buckets: list[Bucket]) -> list[State]:
    """Gives each parameter that the table has admitted a copy. Every bucket starts at byte 0."""
    slots = {
        whole.params[index]: slot
        for executor in whole.executors
        for index, slot in zip(executor.indices.tolist(), executor.slots, strict=True)
    }
    states: list[State] = [{} for _ in buckets]
    places, sizes = [], Counter[torch.device]()
    for bucket, state in zip(buckets, states, strict=True):
        used = Counter[torch.device]()
        for param in filter(slots.__contains__, params_of(groups_in(bucket, work.groups))):
            weight, dtype = slots[param].weight, slots[param].gradient_dtype
            if work.gradients is None and param.grad is not None and param.grad.is_sparse:
                continue  # its table makes a sparse copy
            if not layout.has_own_memory(weight):
                state[param] = {"copy": torch.empty_like(param, dtype=dtype)}
                continue
            size = weight.numel() * dtype.itemsize
            places.append((state, param, used[weight.device], size))
            used[weight.device] += size + -size % _ALIGNMENT
        sizes |= used
    devices = {executor.device for executor in whole.executors}
    blocks = {each: torch.empty(sizes[each], dtype=torch.uint8, device=each) for each in devices}
    for state, param, start, size in places:
        slot = slots[param]
        flat = blocks[slot.weight.device][start : start + size].view(slot.gradient_dtype)
        copy = flat.as_strided(slot.weight.shape, slot.strides)
        state[param] = {"copy": dtensor.spread_like(copy, param)}
    return states
