"""Runs steps, and owns all that they cache."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from .._backends.executor import Executor, Phase
from .._options import Group, StepOptions
from .._rules.rule import Rule
from .._rules.settings import Controls, Pass
from .phases import run_in_phases
from .reading import Outcome, Reading
from .table import LayerTable
from .trace import Trace, trace_of
from .work import Work

ALL_PASSES = tuple(Pass)
_EVERY_KEY = object()


class BackwardHooks(Protocol):
    """What a stepper needs to know of `step_in_backward`."""

    @property
    def loss_scale(self) -> Tensor | None: ...

    def hook(self, groups: Sequence[Group], first_number: int) -> None: ...


class Stepper:
    """One for each optimizer. Scalers, monitors and backward hooks all meet it here."""

    def __init__(self, options: StepOptions | None = None) -> None:
        self.options = options or StepOptions()
        self.monitors: set[object] = set()
        self.sampling: set[object] = set()  # the monitors that want the norms of the next step
        self.backward_hooks: BackwardHooks | None = None
        self.outcomes: list[Outcome] = []  # of the last step, which may have taken several runs
        self.readings: list[Reading] = []  # of those that were observed
        self.traces: dict[LayerTable, Trace] = {}  # of all, if there is a monitor
        self._scaling: tuple[Tensor | None, Tensor | None] | None = None
        self._tables: dict[tuple[Hashable, Rule, str], LayerTable] = {}
        self._captured: list[Executor] = []  # kept for the CUDA graphs that replay them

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
        self.outcomes, self.readings, self.traces = [], [], {}
        options, hooks = self.options, self.backward_hooks
        # A GradScaler has seen only this rank.
        skips = options.skip_nonfinite or not (found_inf is None or options.process_group is None)
        if self._scaling is not None:
            skips, (loss_scale, found_inf) = True, self._scaling
        elif hooks is not None and hooks.loss_scale is not None:
            skips, loss_scale = True, hooks.loss_scale
        observe, track = bool(self.sampling), bool(self.monitors)
        return Controls(options.max_grad_norm, skips, loss_scale, found_inf, observe, track)

    def step(self, work: Work, controls: Controls) -> Outcome:
        """Takes the work through all the passes, as a part of the step that has begun."""
        table, process_group = self._table_for(work), self.options.process_group
        return self.record(self._run(table, work, controls, ALL_PASSES, process_group))

    def survey(self, work: Work, controls: Controls, *, across_ranks: bool = True) -> Outcome:
        """Takes the norms of all the gradients, and writes nothing."""
        if not controls.guarded:
            controls = controls._replace(max_grad_norm=torch.inf, gradient_total=None)
        # A survey meets tensors that the step itself does not, and that no kernel may take.
        backend = "torch" if self.options.backend == "torch" else "auto"
        process_group = self.options.process_group if across_ranks else None
        return self._run(
            self._table_for(work, backend), work, controls, (Pass.SURVEY,), process_group
        )

    def record(self, outcome: Outcome) -> Outcome:
        self.outcomes.append(outcome)
        if outcome.controls.observe:
            self.readings.append(Reading(outcome))
        # Only the first gradients of a step count: a line search makes more.
        if self.monitors and outcome.table not in self.traces:
            self.traces[outcome.table] = trace_of(outcome)
        return outcome

    def prepare(self, work: Work) -> LayerTable:
        """Creates the state, and raises now whatever a step would raise."""
        table = self._table_for(work)
        with torch.no_grad():
            table.refresh(work, Controls())
        return table

    def _table_for(self, work: Work, backend: str | None = None) -> LayerTable:
        key = (work.key, work.rule, backend or self.options.backend)
        if (table := self._tables.get(key)) is None:
            table = self._tables[key] = LayerTable(work.rule, key[2], self._captured)
        return table

    def forget(self, key: Hashable = _EVERY_KEY) -> None:
        """Lets go of the tables with a key, or of all, and so of the tensors that they hold."""
        for place in [place for place in self._tables if key in (place[0], _EVERY_KEY)]:
            self._tables.pop(place).retire()
        if key is _EVERY_KEY:
            self.outcomes, self.readings, self.traces = [], [], {}

    def _run(
        self, table: LayerTable, work: Work, controls: Controls, passes: Phase, process_group: Any
    ) -> Outcome:
        with torch.set_grad_enabled(False):
            inputs, stepped = table.refresh(work, controls)
            if work.rule.writes_weights:  # the kernels write behind autograd's back
                table.bump_versions(stepped, work.outputs)
            total = run_in_phases(table, passes, inputs, process_group)
        return Outcome(table, table.executors, inputs.addresses, controls, total)
