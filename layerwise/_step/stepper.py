"""Runs steps, and owns all that they cache."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from .._backends.abi import NO_GRADIENT
from .._backends.executor import Executor, Inputs, Phase
from .._backends.rows import RowExecutor
from .._layers import deepspeed, exchange
from .._layers.pieces import Shards
from .._options import Group, StepOptions
from .._rules.rule import Rule
from .._rules.settings import FLOAT32_MAX, Controls, Pass, Sum, moved
from .table import LayerTable, Section, Work

ALL_PASSES = tuple(Pass)
_EVERY_KEY = object()


class Outcome(NamedTuple):
    """What one run found, on the device. It is valid until its table's next step."""

    table: LayerTable
    section: int
    executors: list[Executor]
    addresses: NDArray[np.uint64]
    controls: Controls
    gradient_total: Tensor

    def skipped(self) -> Tensor:
        return self.controls.skips(self.gradient_total)

    def has_gradient(self, executor: Executor) -> NDArray[np.bool_]:
        """For each of its slots."""
        return np.not_equal(self.addresses[executor.indices], NO_GRADIENT)


class OpenWork(NamedTuple):
    table: LayerTable
    inputs: Inputs


class Watcher(Protocol):
    """What a stepper needs to know of a monitor."""

    is_sampling: bool  # it wants all the norms of the next step

    def note(self, outcome: Outcome) -> None: ...


class BackwardHooks(Protocol):
    """What a stepper needs to know of `step_in_backward`."""

    @property
    def loss_scale(self) -> Tensor | None: ...

    def hook(self, groups: Sequence[Group], first_number: int) -> None: ...


class Stepper:
    """One for each optimizer. Scalers, monitors and backward hooks all meet it here."""

    def __init__(self, options: StepOptions | None = None, shards: Shards | None = None) -> None:
        self.options = options or StepOptions()
        self.monitors: set[Watcher] = set()
        self.backward_hooks: BackwardHooks | None = None
        self.shards = shards or Shards()
        self.zero: deepspeed.Zero | None = None
        self.was_dummy = False  # the last step only made the state
        self.outcomes: list[Outcome] = []  # of the last step, which may have taken several runs
        self._scaling: tuple[Tensor | None, Tensor | None] | None = None
        self._tables: dict[tuple[Hashable, Rule, str], LayerTable] = {}
        self._captured: list[Executor] = []  # kept for the CUDA graphs that replay them

    def look_for_zero(self, groups: Sequence[Group]) -> None:
        if self.zero is not None or not deepspeed.may_hold_partitions(groups):
            return
        if (wrapper := deepspeed.calling_wrapper()) is not None:
            self.zero = zero = deepspeed.Zero(wrapper)
            self.shards.describe(zero.shards, lambda: zero.groups)
            self.forget()

    @contextmanager
    def scaled(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> Iterator[None]:
        """Steps taken inside divide the gradients by the scale, and are skipped on overflow."""
        self._scaling = (loss_scale, found_inf)
        try:
            yield
        finally:
            self._scaling = None

    def begin(self, loss_scale: Tensor | None = None, found_inf: Tensor | None = None) -> Controls:
        """Starts a step, and returns its controls. The arguments are a GradScaler's."""
        self.outcomes, self.was_dummy = [], False
        options, hooks = self.options, self.backward_hooks
        # A GradScaler has seen only this rank.
        skips = options.skip_nonfinite or not (found_inf is None or options.process_group is None)
        if self._scaling is not None:
            skips, (loss_scale, found_inf) = True, self._scaling
        elif hooks is not None and hooks.loss_scale is not None:
            skips, loss_scale = True, hooks.loss_scale
        track = bool(self.monitors)
        observe = track and any(monitor.is_sampling for monitor in self.monitors)
        clip, largest = options.max_grad_norm, FLOAT32_MAX
        if not skips and options.skip_nonfinite is None and clip is not None:
            # One NaN would reach every layer through the clip. What is only large, it deals with.
            skips, largest = True, sys.float_info.max
        return Controls(clip, bool(skips), loss_scale, found_inf, observe, track, largest)

    def skipped(self) -> Tensor:
        """Whether the last step was."""
        return self.outcomes[0].skipped() if self.outcomes else torch.tensor(False, device="cpu")

    def step(self, work: Work, controls: Controls) -> Outcome:
        """Takes the work through all the passes, as a part of the step that has begun."""
        table, process_group = self._table_for(work), self.options.process_group
        with torch.set_grad_enabled(False):
            outcome = _run(table, 0, ALL_PASSES, table.open(work, controls), process_group)
        return self.record(outcome)

    def open(self, work: Work, controls: Controls) -> OpenWork:
        """Checks the whole work, so that its sections can then step in turns."""
        table = self._table_for(work)
        with torch.set_grad_enabled(False):
            return OpenWork(table, table.open(work, controls))

    def step_section(self, work: OpenWork, number: int) -> Outcome:
        with torch.set_grad_enabled(False):
            outcome = _run(work.table, number, ALL_PASSES, work.inputs, self.options.process_group)
        return self.record(outcome)

    def survey(self, work: Work, controls: Controls, *, across_ranks: bool = True) -> Outcome:
        """Takes the norms of all the gradients, and writes nothing."""
        if not controls.guarded:
            controls = controls._replace(max_grad_norm=torch.inf, gradient_total=None)
        # A survey meets tensors that the step itself does not, and that no kernel may take.
        backend = "torch" if self.options.backend == "torch" else "auto"
        process_group = self.options.process_group if across_ranks else None
        table = self._table_for(work, backend)
        with torch.set_grad_enabled(False):
            return _run(table, 0, (Pass.SURVEY,), table.open(work, controls), process_group)

    def record(self, outcome: Outcome) -> Outcome:
        self.outcomes.append(outcome)
        for monitor in self.monitors:
            monitor.note(outcome)
        return outcome

    def prepare(self, work: Work) -> LayerTable:
        """Creates the state, and raises now whatever a step would raise."""
        table = self._table_for(work)
        with torch.set_grad_enabled(False):
            table.refresh(work, Controls())
        return table

    def _table_for(self, work: Work, backend: str | None = None) -> LayerTable:
        key = (work.key, work.rule, backend or self.options.backend)
        if (table := self._tables.get(key)) is None:
            table = self._tables[key] = LayerTable(work.rule, key[2], self.shards, self._captured)
        return table

    def forget(self, key: Hashable = _EVERY_KEY) -> None:
        """Lets go of the tables with a key, or of all, and so of the tensors that they hold."""
        for place in [place for place in self._tables if key in (place[0], _EVERY_KEY)]:
            self._tables.pop(place).retire()
        if key is _EVERY_KEY:
            self.outcomes = []


def _run(
    table: LayerTable,
    number: int,
    passes: Phase,
    inputs: Inputs,
    process_group: "dist.ProcessGroup | None",
) -> Outcome:
    """Takes one section through the passes: in a single launch, unless sums must travel."""
    section, controls = table.sections[number], inputs.controls
    executors, guarded = section.executors, controls.guarded
    process_group = process_group if guarded else None
    if table.is_flattened and guarded and process_group is None:
        raise ValueError(
            "under FullyShardedDataParallel the clip and the skip would see only this rank's "
            "gradients: call layerwise.find_shards(optimizer, model) once the model is wrapped"
        )
    is_alone = len(executors) == 1 and not section.axes and process_group is None
    if is_alone and controls.gradient_total is None:
        executors[0].run(passes, inputs, executors[0].prepare(inputs, (passes,)))
        total = executors[0].gradient_total
    else:
        total = _run_in_phases(section, passes, inputs, process_group)
    return Outcome(table, number, executors, inputs.addresses, controls, total)


def _run_in_phases(
    section: Section, passes: Phase, inputs: Inputs, process_group: "dist.ProcessGroup | None"
) -> Tensor:
    """Stops between the passes wherever sums must cross devices or ranks.

    Returns the squared norm of all gradients, if the step is guarded.
    """
    controls, executors = inputs.controls, section.executors
    guarded, total = controls.guarded, controls.gradient_total
    survey, rest = (passes[:1], passes[1:]) if guarded else ((), passes)
    sharded = [inputs.settings[group] for group in section.sharded_groups]
    exchanged = [p for p in rest[:-1] if any(s.takes_part(p, False) for s in sharded)]
    norms, last = (rest[:-1], rest[-1:]) if exchanged else ((), rest)
    phases = [phase for phase in (survey, norms, last) if phase]
    # Row-wise executors go first, as they may still allocate a little when they run.
    ordered = sorted(executors, key=lambda executor: not isinstance(executor, RowExecutor))
    prepared = [executor.prepare(inputs, phases) for executor in ordered]

    def run(phase: Phase) -> None:
        for executor, ready in zip(ordered, prepared, strict=True):
            executor.run(phase, inputs, ready)

    if survey:
        run(survey)
        total = _total_of(section, inputs, process_group)
    if total is None:
        total = torch.zeros((), device="cpu")
    else:
        for executor in executors:
            executor.gradient_total.copy_(moved(total, executor.device, executor.sums.dtype))
    if norms:
        run(norms)
        _add_up_shards(section, inputs, slice(exchanged[0], exchanged[-1] + 1))
    if last:
        run(last)
        if Pass.APPLY in last and any(map(controls.keeps_applied_sums, sharded)):
            _add_up_shards(section, inputs, slice(Pass.APPLY, None))
    return total


def _add_up_shards(section: Section, inputs: Inputs, passes: slice) -> Tensor:
    """Returns the squared norm of all gradients, by the first of the passes."""
    device = section.axes[0].rows.device
    nothing = torch.zeros(len(Pass), 0, len(Sum), dtype=torch.float64, device=device)
    parts = [nothing, *(executor.sums for executor in section.executors)]
    sums = torch.cat([moved(part[passes], device) for part in parts], dim=1)
    alarm = exchange.add_up_shards(section.axes, sums, inputs.addresses != NO_GRADIENT)
    for part, piece in zip(parts, sums.split([p.shape[1] for p in parts], dim=1), strict=True):
        part[passes] = moved(piece, part.device)
    return sums[0, :, Sum.GRADIENT].sum() + alarm


def _total_of(
    section: Section, inputs: Inputs, process_group: "dist.ProcessGroup | None"
) -> Tensor:
    """The squared norm of the gradients on all devices and ranks."""
    totals = [executor.gradient_total for executor in section.executors]
    if section.axes:
        total = _add_up_shards(section, inputs, slice(Pass.SURVEY, Pass.SURVEY + 1))
    elif totals:
        total = torch.stack([moved(t, totals[0].device, totals[0].dtype) for t in totals]).sum()
    else:  # a rank with no gradients still takes part
        total = torch.zeros((), dtype=torch.float64, device="cpu")
    return total if process_group is None else exchange.reduced(total, process_group)
