"""LARC around an optimizer that takes its own step.

Under the gradient measure it is handed rescaled copies of the gradients. Under the update measure
its step is compared with a snapshot of the weights, and shrunk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._backends import layout
from .._backends.interface import Controls, Family, Measure, Rule, Trust
from . import options, sharding
from .engine import Engine, Outcome
from .optimizer import EngineOptimizer, evaluate
from .options import Group, StepOptions
from .reading import Reading
from .rules import is_rowwise
from .takeover import mark_stepped
from .work import Work


class Copies:
    """One tensor for each parameter, reused from step to step."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._layouts: object = None

    def beside(self, params: list[Tensor], models: list[Tensor]) -> list[Tensor]:
        """Uninitialised tensors laid out like `params`, with the dtypes of `models`."""
        layouts = [layout.describe(sharding.locals_of(t)).layouts for t in (params, models)]
        if layouts != self._layouts:
            self._tensors = []  # freed first, so that there are never two sets
            with torch.inference_mode(False), torch.no_grad():
                self._tensors = [
                    torch.empty_like(model)
                    if model.is_sparse
                    else sharding.spread_like(
                        layout.empty_beside(sharding.local(param), model.dtype), param
                    )
                    for param, model in zip(params, models, strict=True)
                ]
            self._layouts = layouts
        return self._tensors


class UpdateMeter:
    """Compares the weights with a snapshot of them, and shrinks the change by the trust ratio."""

    def __init__(self) -> None:
        self._engine = Engine()
        self._snapshots = Copies()

    @torch.no_grad()
    def snapshot(self, groups: Sequence[Group], trusts: Sequence[Trust | None]) -> Work:
        """Copies the weights that may step, in the groups that have a `Trust`."""
        work = Work(Family.RESCALE_UPDATE, groups, [], [], [], [])
        for group, trust in zip(groups, trusts, strict=True):
            work.rules.append(Rule(_learning_rate(group), trust=trust or Trust()))
            # A closure may yet give any trainable parameter a gradient.
            params = [
                p for p in group["params"] if trust and (p.requires_grad or p.grad is not None)
            ]
            work.add_group(params, params)
        work.gradients = self._snapshots.beside(work.params, work.params)
        if work.params:
            torch._foreach_copy_(
                sharding.locals_of(work.gradients), sharding.locals_of(work.params)
            )
        return work

    def prepare(self, work: Work, step_options: StepOptions) -> None:
        """Raises now whatever `rescale` would raise after the weights have changed."""
        self._engine.prepare(work, {}, step_options)

    def rescale(self, work: Work, step_options: StepOptions, observe: bool) -> Outcome:
        return self._engine.step(work, {}, step_options, Controls(observe=observe))


def _learning_rate(group: Group) -> float | Tensor:
    lr = group.get("lr")
    return 1.0 if lr is None else options.learning_rate(lr)


class _Skip(Exception):
    """Unwinds the wrapped step from inside its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


@dataclass(slots=True)
class DelegatedOutcome:
    gradients: Outcome | None = None
    update: Outcome | None = None
    first_gradients: Reading | None = None  # for a monitor; a line search overwrites the outcome


class Delegate:
    def __init__(self) -> None:
        self._engine = Engine()
        self._rescaled = Copies()
        self._meter = UpdateMeter()

    def step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any] | None,
        trusts: Sequence[Trust],
        step_options: StepOptions,
        controls: Controls,
    ) -> tuple[Any, DelegatedOutcome]:
        groups = optimizer.param_groups
        _refuse_differentiable(groups)
        if any(map(is_rowwise, groups)):
            raise ValueError(
                f"LARC around {type(optimizer).__name__} cannot take a ratio for each row: give "
                "rowwise groups to LARS, LAMB or AdamW, or to a LARC around SGD, Adam or AdamW"
            )
        outcome = DelegatedOutcome()
        rules = [_gradient_rule(group, trust) for group, trust in zip(groups, trusts, strict=True)]
        unmeasured = Trust() if controls.observe else None
        update = self._meter.snapshot(
            groups, [trust if trust.measure is Measure.UPDATE else unmeasured for trust in trusts]
        )
        self._meter.prepare(update, step_options)

        # The gradient measure puts the decay in the gradient. Only the wrapped step sees it off.
        decayed = [group for group, rule in zip(groups, rules, strict=True) if rule.weight_decay]
        if closure is not None and decayed:
            closure = _seeing_decays(closure, decayed)
        originals = ExitStack()

        def swap_gradients() -> bool:
            """Returns whether the step may go ahead."""
            outcome.gradients = self._rescale(groups, rules, step_options, controls, originals)
            if controls.observe and outcome.first_gradients is None:
                outcome.first_gradients = Reading(outcome.gradients)
            return not (controls.may_skip and outcome.gradients.skipped())

        with (
            _with_decays(decayed, [0.0] * len(decayed)),
            _without_step_options(optimizer, step_options),
            originals,
        ):
            if controls.may_skip or controls.observe or _changes_gradients(rules, controls):
                loss = _step_on_swapped(optimizer, closure, swap_gradients, originals.close)
            else:
                loss = optimizer.step() if closure is None else optimizer.step(closure)
        outcome.update = self._meter.rescale(update, step_options, controls.observe)
        return loss, outcome

    def _rescale(
        self,
        groups: Sequence[Group],
        rules: list[Rule],
        step_options: StepOptions,
        controls: Controls,
        originals: ExitStack,
    ) -> Outcome:
        """Puts rescaled copies in the place of the gradients, until `originals` is closed."""
        work = Work.of(Family.RESCALE_GRADIENT, groups, rules)
        if not _changes_gradients(rules, controls):
            return self._engine.survey(work, step_options, controls)
        work.outputs = self._rescaled.beside(work.params, work.gradients)
        outcome = self._engine.step(work, {}, step_options, controls)
        originals.callback(_assign_gradients, work.params, work.gradients)
        _assign_gradients(work.params, work.outputs)
        return outcome


def _step_on_swapped(
    optimizer: Optimizer,
    closure: Callable[[], Any] | None,
    swap_gradients: Callable[[], bool],
    restore_gradients: Callable[[], None],
) -> Any:
    """Steps the optimizer, swapping the gradients whenever new ones have been made."""
    if closure is None:
        if swap_gradients():
            return optimizer.step()
        mark_stepped(optimizer)
        return None

    evaluations = 0

    def swapping_closure() -> Any:
        nonlocal evaluations
        restore_gradients()
        loss = evaluate(closure)
        evaluations += 1
        if swap_gradients():
            return loss
        if evaluations == 1:
            raise _Skip(loss)
        # A line search has moved the weights already. It must see the overflow to back away.
        restore_gradients()
        return loss

    try:
        return optimizer.step(swapping_closure)
    except _Skip as skip:
        return skip.loss


def _gradient_rule(group: Group, trust: Trust) -> Rule:
    if trust.measure is not Measure.GRADIENT:
        return Rule(lr=1.0)
    return Rule(
        lr=_learning_rate(group),
        weight_decay=options.non_negative("weight_decay", group.get("weight_decay") or 0.0),
        maximize=bool(group.get("maximize", False)),
        trust=trust,
    )


def _changes_gradients(rules: Sequence[Rule], controls: Controls) -> bool:
    if controls.max_grad_norm is not None or controls.loss_scale is not None:
        return True
    return any(rule.trust.measure is Measure.GRADIENT for rule in rules)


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


def _seeing_decays(closure: Callable[[], Any], groups: Sequence[Group]) -> Callable[[], Any]:
    decays = [group["weight_decay"] for group in groups]

    def call() -> Any:
        with _with_decays(groups, decays):
            return closure()

    return call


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


def _refuse_differentiable(groups: Sequence[Group]) -> None:
    for group in groups:
        if group.get("differentiable") and any(param.requires_grad for param in group["params"]):
            raise ValueError(
                "LARC rescales outside autograd, so a step with differentiable=True would give "
                "wrong gradients: turn that off, or use the optimizer unwrapped"
            )
