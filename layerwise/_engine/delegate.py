"""LARC around an optimizer that takes its own step.

Under the gradient measure it is handed rescaled copies of the gradients. Under the update measure
its step is compared with a snapshot of the weights, and shrunk.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _options as options
from .._backends.interface import Controls, Family, Measure, Rule, Trust
from .._backends.precision import REMAINDER_DTYPES
from .._options import Group, StepOptions
from .engine import Engine, Outcome
from .optimizer import EngineOptimizer, evaluate
from .reading import Reading
from .rules import is_rowwise
from .takeover import mark_stepped
from .update_meter import Copies, UpdateMeter, learning_rate_of
from .work import Work


def is_familiar(optimizer: Optimizer) -> bool:
    """Whether it is torch's or ours, and so is known to call its closure before all else."""
    return type(optimizer).__module__.startswith(("torch.optim.", "layerwise."))


class Workspace:
    """The plans and copies that delegated steps reuse."""

    def __init__(self) -> None:
        self.engine, self.rescaled, self.meter = Engine(), Copies(), UpdateMeter()


class _Skip(Exception):
    """Unwinds the wrapped step from inside its closure."""


class DelegatedStep:
    """One step. Afterwards, `gradients` and `update` hold what each measure found."""

    def __init__(
        self,
        optimizer: Optimizer,
        trust_of: Callable[[Group], Trust],
        workspace: Workspace,
        step_options: StepOptions,
        controls: Controls,
    ) -> None:
        self._optimizer, self._groups, self._trust_of = optimizer, optimizer.param_groups, trust_of
        self._workspace, self._options, self._controls = workspace, step_options, controls
        self._originals = ExitStack()  # closing it puts the real gradients back
        self._snapshot: Work | None = None
        self._evaluations = 0
        self._loss: Any = None
        self.gradients: Outcome | None = None
        self.first_gradients: Reading | None = None  # a line search overwrites `gradients`
        self.update: Outcome | None = None
        _refuse_unsupported(optimizer)
        self._read_options()
        # The gradient measure puts the decay in the gradient, so the optimizer must add none.
        self._decayed = [
            g for g, r in zip(self._groups, self._rules, strict=True) if r.weight_decay
        ]
        self._decays = [group["weight_decay"] for group in self._decayed]

    def run(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None or not is_familiar(self._optimizer):
            self._take_snapshot()
        try:
            with (
                _with_decays(self._decayed, [0.0] * len(self._decayed)),
                _without_step_options(self._optimizer, self._options),
                self._originals,
            ):
                if closure is None:
                    self._swap_gradients(may_skip=True)
                    self._loss = self._optimizer.step()
                else:
                    self._loss = self._optimizer.step(lambda: self._evaluate(closure))
        except BaseException as error:
            if self._snapshot is not None:  # it may have moved the weights already
                self._workspace.meter.restore(self._snapshot)
            if not isinstance(error, _Skip):
                raise
            mark_stepped(self._optimizer)
        if self._snapshot is not None:
            observe = self._controls.observe
            self.update = self._workspace.meter.rescale(self._snapshot, self._options, observe)
        return self._loss

    def _read_options(self) -> None:
        trusts = list(map(self._trust_of, self._groups))
        self._rules = list(map(_gradient_rule, self._groups, trusts))
        unmeasured = Trust() if self._controls.observe else None
        measured = [trust if trust.measure is Measure.UPDATE else unmeasured for trust in trusts]
        self._update_work = UpdateMeter.work_for(self._groups, measured)

    def _take_snapshot(self) -> None:
        work, self._snapshot = self._update_work, None
        ours = isinstance(self._optimizer, EngineOptimizer) and not work.read_only
        if ours and any(param.dtype in REMAINDER_DTYPES for param in work.params):
            warnings.warn(
                f"LARC measures {type(self._optimizer).__name__}'s step on the rounded 16-bit "
                "weights, so small steps are lost. Keep the weights in float32, or wrap AdamW",
                stacklevel=2,
            )
        self._workspace.meter.snapshot(work, self._options)
        self._snapshot = work

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """The closure sees the real gradients and decays, and its own edits are not a step."""
        self._originals.close()
        self._evaluations += 1
        first = self._evaluations == 1
        versions = _versions(self._update_work)
        with _with_decays(self._decayed, self._decays):
            self._loss = evaluate(closure)
            if first:
                self._read_options()
        if first:
            # An optimizer such as SAM has moved the weights by now, so keep an earlier snapshot
            # unless the closure has outdated it.
            if self._snapshot is None or versions != _versions(self._update_work):
                self._take_snapshot()
            else:
                self._snapshot.rules = self._update_work.rules
        # Later on, a line search must see an overflow in order to back away from it.
        self._swap_gradients(may_skip=first)
        return self._loss

    def _swap_gradients(self, may_skip: bool) -> None:
        """Puts rescaled copies in the place of the gradients, if they would differ."""
        controls, engine = self._controls, self._workspace.engine
        rescales = controls.max_grad_norm is not None or controls.loss_scale is not None
        rescales |= any(rule.trust.measure is Measure.GRADIENT for rule in self._rules)
        if not (rescales or controls.may_skip or controls.observe):
            return
        work = Work.of(Family.RESCALE_GRADIENT, self._groups, self._rules)
        if rescales:
            _warn_of_float16(work, controls)
            work.outputs = self._workspace.rescaled.beside(work.params, work.gradients)
            self.gradients = engine.step(work, {}, self._options, controls)
        else:
            self.gradients = engine.survey(work, self._options, controls)
        if controls.observe and self.first_gradients is None:
            self.first_gradients = Reading(self.gradients)
        if controls.may_skip and self.gradients.skipped():
            if may_skip:
                raise _Skip
        elif work.outputs:
            self._originals.callback(_assign_gradients, work.params, work.gradients)
            _assign_gradients(work.params, work.outputs)


def _versions(work: Work) -> list[tuple[int, int]]:
    return [(id(param), param._version) for param in work.params]


def _gradient_rule(group: Group, trust: Trust) -> Rule:
    if trust.measure is not Measure.GRADIENT:
        return Rule(lr=1.0)
    return Rule(
        lr=learning_rate_of(group),
        weight_decay=options.non_negative("weight_decay", group.get("weight_decay") or 0.0),
        maximize=bool(group.get("maximize", False)),
        trust=trust,
    )


def _assign_gradients(params: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient


@contextmanager
def _with_decays(groups: Sequence[Group], decays: Sequence[Any]) -> Iterator[None]:
    previous = [group["weight_decay"] for group in groups]
    try:
        for group, decay in zip(groups, decays, strict=True):
            group["weight_decay"] = decay
        yield
    finally:
        for group, decay in zip(groups, previous, strict=True):
            group["weight_decay"] = decay


@contextmanager
def _without_step_options(optimizer: Optimizer, step_options: StepOptions) -> Iterator[None]:
    """The wrapper has clipped and checked the gradients, so one of our optimizers must not."""
    if not isinstance(optimizer, EngineOptimizer):
        yield
        return
    own = optimizer._options
    optimizer._options = StepOptions(backend=step_options.backend)
    try:
        yield
    finally:
        optimizer._options = own


def _warn_of_float16(work: Work, controls: Controls) -> None:
    if controls.loss_scale is not None and any(g.dtype is torch.float16 for g in work.gradients):
        warnings.warn(
            "this optimizer steps itself, so float16 gradients are unscaled in float16, where the "
            "smallest become zero. LARC around SGD, Adam or AdamW loses none",
            stacklevel=2,
        )


def _refuse_unsupported(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("differentiable") and any(param.requires_grad for param in group["params"]):
            raise ValueError(
                "LARC rescales outside autograd, so a step with differentiable=True would give "
                "wrong gradients: turn that off, or use the optimizer unwrapped"
            )
        if is_rowwise(group):
            raise ValueError(
                f"LARC around {type(optimizer).__name__} cannot take a ratio for each row: give "
                "rowwise groups to LARS, LAMB or AdamW, or to a LARC around SGD, Adam or AdamW"
            )
