"""The table of layers, which lasts from step to step.

A parameter is admitted at its first gradient: it is checked, given its state, and described by a
slot. After that, a step only marks the missing gradients and repairs the slots that have changed.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.executor import Backend, Executor, Inputs, Slot
from .._backends.selection import select
from .._layers import dtensor, exchange, layout
from .._layers.params import PLACE_KEY, ParamState, State, naming
from .._layers.pieces import Shards, is_flattened
from .._options import Group
from .._rules.algorithms import SURVEY
from .._rules.compact import seed_of
from .._rules.rule import Rule
from .._rules.settings import Controls, Measure, Settings
from . import changes, checks
from .changes import GroupCache, OnEdit, Sources
from .state import Place, borrowed_state, make_slot


class Work(NamedTuple):
    """What a step is asked to do. `gradients` has an entry for each parameter of each group."""

    key: Hashable  # which of the stepper's tables it uses
    rule: Rule
    groups: list[Group]
    read: Callable[[Group], Settings]  # raises if an option is bad
    state: State | None = None  # the optimizer's; without one, the table keeps the rule's buffers
    check_params: Callable[[], None] | None = None  # called when the groups' members change
    on_edit: OnEdit | None = None
    gradients: list[Tensor | None] | None = None  # in place of `.grad`
    read_only: bool = False  # no weight changes, so they may share memory
    sections: Sequence[slice] = ()  # of the parameters, if they step in turns; fixed for a key


def survey_of(
    groups: list[Group], key: Hashable = "survey", gradients: list[Tensor | None] | None = None
) -> Work:
    """For when only the norms of the weights and the gradients are wanted."""
    return Work(key, SURVEY, groups, lambda _: Settings(1.0), gradients=gradients, read_only=True)


class Entry(NamedTuple):
    """An admitted parameter."""

    slot: Slot
    home: tuple[Backend, torch.device, bool]  # (backend, device, rowwise): one executor for each
    slot_options: object  # its group's, from GroupCache.slot_options, when it was admitted
    claimed: set[int]  # the addresses of its state

    def fits(self, param: Tensor, group: int, position: int, slot_options: object) -> bool:
        """A slot with compact moments must round as a new one would, or a resume is not exact."""
        seed = self.slot.seed
        is_alike = (self.slot.group, self.slot_options) == (group, slot_options)
        return is_alike and (seed is None or seed == seed_of(param, position))


class Section(NamedTuple):
    """Consecutive parameters that go through the passes together. Most tables have only one."""

    executors: list[Executor]
    axes: list[exchange.Axis]
    sharded_groups: set[int]  # the numbers of those that are on any axis


def _first_position(group: Group) -> int:
    """Where its first parameter is in the user's group, of which it may be only a part."""
    return int(group.get(PLACE_KEY, (0, 0))[1])


class LayerTable:
    """A refresh either succeeds, or raises and leaves the optimizer's state as it was."""

    def __init__(self, rule: Rule, backend: str, shards: Shards, captured: list[Executor]) -> None:
        self.rule, self._backend, self._shards, self._captured = rule, backend, shards, captured
        self.groups = GroupCache(rule)
        self.params: list[Tensor] = []
        self.buffers: State = {}  # stands in for the optimizer's state, if the work has none
        self.sections: list[Section] = []
        self.is_sharded = self.is_flattened = False
        self._keys = rule.state_keys
        self.group_numbers: list[int] = []
        self._entries: list[Entry | None] = []
        self._fingerprints: list[object] = []
        self._overlaps: list[tuple[int, int]] | None = None
        self._losses: list[object] = []  # grows when a tensor of some slot's state is freed
        self._is_built = False

    def refresh(self, work: Work, controls: Controls) -> tuple[Inputs, list[Tensor]]:
        """Returns the inputs of this step, and the parameters that have a gradient."""
        groups = self.groups
        groups.refresh(work.groups, work.read, work.on_edit)
        if groups.is_reshaped:
            self._lay_out(work)
        if self._losses:
            self._outdate_slots_that_lost_state()
        gradients = work.gradients
        if self._shards.described and gradients is None:
            gradients = list(map(self._shards.gradient_of, self.params))
        if self.is_sharded:
            gradients = dtensor.local_gradients(work.groups, self.params, gradients)
        state = self.buffers if work.state is None else work.state
        sources = Sources(self._keys, state, self.params, gradients)
        gradients, stepped, unmatched = changes.scan(sources, self._fingerprints, self._raw)
        if unmatched and not self.is_sharded and dtensor.has_dtensors(gradients):
            self.is_sharded = True
            return self.refresh(work, controls)
        changed = self._changed(work, sources, gradients, unmatched) if unmatched else {}
        if changed:
            self._overlaps = None
        if not work.read_only and self._overlaps != []:
            self._overlaps = checks.refuse_overlaps(work.groups, self.params, gradients)
        if changed or not self._is_built:
            # Tensors made in inference mode could not be written by later steps outside it.
            with torch.inference_mode(False), torch.no_grad():
                self._repair(work, sources, changed)
        packed = (groups.settings, groups.packed, groups.tensor_settings)
        return Inputs(*packed, gradients, self._addresses, controls), stepped

    def open(self, work: Work, controls: Controls) -> Inputs:
        """Refreshes, and tells autograd that the kernels are about to write behind its back."""
        inputs, stepped = self.refresh(work, controls)
        if self.rule.writes_weights:
            if self.is_sharded:
                stepped = stepped + dtensor.locals_of(stepped)
            torch.autograd.graph.increment_version(stepped)
        return inputs

    def retire(self) -> None:
        """Hands over the executors that a CUDA graph will go on using."""
        for section in self.sections:
            self._captured += [executor for executor in section.executors if executor.captured]

    def _lay_out(self, work: Work) -> None:
        """Keeps the slots of the parameters that are still in a group that is laid out alike."""
        for params, settings in zip(self.groups.params, self.groups.settings, strict=True):
            for param in params if settings.trust.measure is not Measure.NONE else ():
                with naming(work.groups, param):
                    self._shards.check_known(param)
        if work.check_params is not None and not self._shards.described:
            work.check_params()
        if not work.read_only:
            checks.check_each(work.groups)
        old = zip(self.params, self._entries, self._fingerprints, strict=True)
        known = {id(param): (entry, taken) for param, entry, taken in old}
        params, numbers, entries, fingerprints = [], [], [], []
        for number, group in enumerate(self.groups.params):
            slot_options = self.groups.slot_options[number]
            for position, param in enumerate(group, _first_position(work.groups[number])):
                entry, taken = known.get(id(param), (None, None))
                if entry is not None and not entry.fits(param, number, position, slot_options):
                    entry = taken = None
                params.append(param)
                numbers.append(number)
                entries.append(entry)
                fingerprints.append(taken)
        self._is_built, self._overlaps, self.group_numbers = False, None, numbers
        self.buffers = {param: self.buffers[param] for param in params if param in self.buffers}
        self.params, self._entries, self._fingerprints = params, entries, fingerprints
        self._raw = bytearray(8 * len(params))
        self._addresses = np.frombuffer(self._raw, np.uint64)
        self.is_sharded = dtensor.has_dtensors(params)
        self.is_flattened = not self._shards.described and any(map(is_flattened, params))
        self.groups.is_reshaped = False

    def _outdate_slots_that_lost_state(self) -> None:
        """A new tensor may have the id and the address of a freed one, and so its fingerprint."""
        for index, entry in enumerate(self._entries):
            if entry is not None and entry.slot.has_lost_state:
                self._fingerprints[index] = "outdated"
        self._losses.clear()

    def _changed(
        self, work: Work, sources: Sources, gradients: list[Tensor | None], unmatched: list[int]
    ) -> dict[int, Tensor | None]:
        """Compares those that the scan left to Python. Returns the gradients of the changed."""
        changed = {}
        for index in unmatched:
            gradient, param = gradients[index], self.params[index]
            settings = self.groups.settings[self.group_numbers[index]]
            compared = None if settings.rowwise else gradient  # its size differs at every step
            if not changes.matches(sources, index, compared, self._fingerprints[index]):
                changed[index] = gradient
            elif settings.rowwise and gradient is not None:
                with naming(work.groups, param):
                    checks.check_gradient(gradient, param, self.rule, settings)
            if gradient is not None:
                has_address = layout.has_own_memory(gradient)
                self._addresses[index] = gradient.data_ptr() if has_address else 0
        return changed

    def _repair(self, work: Work, sources: Sources, changed: dict[int, Tensor | None]) -> None:
        """A changed parameter with no gradient only loses its slot, which frees what that held."""
        entries = [None if i in changed else entry for i, entry in enumerate(self._entries)]
        admitted = {index: gradient for index, gradient in changed.items() if gradient is not None}
        claimed = set().union(*(entry.claimed for entry in entries if entry is not None))
        adopted: dict[int, ParamState] = {}
        positions = self._shards.positions()
        for index, gradient in admitted.items():
            param, number = self.params[index], self.group_numbers[index]
            position = _first_position(work.groups[number]) + index
            position -= bisect_left(self.group_numbers, number)
            with naming(work.groups, param):
                pieces = self._shards.pieces_of(param, self.groups.settings[number].split)
                place = Place(number, position, pieces, positions)
                state = sources.state.get(param) or borrowed_state(param, sources.state)
                taken = set() if work.sections else claimed  # sections take turns in one memory
                entries[index], adopted[index] = self._admit(param, place, gradient, state, taken)
        spans = work.sections or [slice(None)]
        sections = [self._section_of(work, entries, range(len(entries))[each]) for each in spans]

        # Nothing can fail from here on. If an interrupt comes, the next step repairs these again.
        self._is_built = False
        for index in changed:
            self._fingerprints[index] = None
            if buffers := adopted.get(index):
                state = sources.state.setdefault(self.params[index], {})
                state.update(buffers)
                for key in [key for key, value in buffers.items() if value is None]:
                    del state[key]
        self.retire()
        self._entries, self.sections, self._is_built = entries, sections, True
        for entry in filter(None, entries):
            entry.slot.let_go(self._losses.append)
        for index, gradient in admitted.items():
            rowwise = self.groups.settings[self.group_numbers[index]].rowwise
            self._fingerprints[index] = changes.take(sources, index, None if rowwise else gradient)

    def _admit(
        self, param: Tensor, place: Place, gradient: Tensor, state: ParamState, claimed: set[int]
    ) -> tuple[Entry, ParamState]:
        settings, weight = self.groups.settings[place.group], dtensor.local(param)
        checks.check_weight(param, settings)
        if id(param) in self._shards.described:
            checks.check_described(settings)
        checks.check_gradient(gradient, weight, self.rule, settings)
        backend = select(self._backend, [weight] if settings.rowwise else [weight, gradient])
        slot, buffers, own = make_slot(self.rule, settings, place, param, gradient, state, claimed)
        home = (backend, weight.device, settings.rowwise)
        return Entry(slot, home, self.groups.slot_options[place.group], own), buffers

    def _section_of(self, work: Work, entries: list[Entry | None], span: range) -> Section:
        homes: dict[tuple[Backend, torch.device, bool], dict[int, Slot]] = {}
        for index in span:
            if (entry := entries[index]) is not None:
                homes.setdefault(entry.home, {})[index] = entry.slot
        executors = [
            (backend.rowwise if rowwise else backend.dense)(self.rule, [*slots.values()], [*slots])
            for (backend, _, rowwise), slots in homes.items()
        ]
        may_be_sharded = self.is_sharded or self._shards.described
        axes = self._axes_for(work, executors, span) if may_be_sharded else []
        return Section(executors, axes, {self.group_numbers[i] for a in axes for i in a.params})

    def _axes_for(self, work: Work, executors: list[Executor], span: range) -> list[exchange.Axis]:
        pieces = {}
        for index in span:
            param, settings = self.params[index], self.groups.settings[self.group_numbers[index]]
            if self._shards.sharding_groups(param):
                with naming(work.groups, param):
                    pieces[index] = self._shards.pieces_of(param, settings.split)
        indices = (index for executor in executors for index in executor.indices.tolist())
        counts = (count for executor in executors for count in executor.layer_counts.tolist())
        first_rows = dict(zip(indices, accumulate(counts, initial=0), strict=False))
        return exchange.axes_of(self.params, pieces, first_rows)
