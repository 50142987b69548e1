"""LARC around an optimizer that takes its own step.

Under the gradient measure it is handed rescaled copies of the gradients. Under the update measure
its step is compared with a snapshot of the weights, and shrunk. torch's own optimizers go through
all that a bucket at a time, and any other needs copies of the whole model.
"""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _options as options
from .._interop import HOOK_TABLES, is_torchs, step_without_hooks, treats_each_tensor_alone
from .._layers.params import State, label, params_of
from .._options import Group, StepOptions
from .._rules.algorithms import RESCALE_GRADIENT, SURVEY
from .._rules.compact import refuse_compact
from .._rules.history import learning_rate_of
from .._rules.precision import REMAINDER_DTYPES
from .._rules.settings import Controls, Measure, Settings, Trust
from .._rules.trust import is_rowwise, split_of
from .buckets import Bucket, buckets_of, groups_in
from .optimizer import Closure, Task, evaluate, stepper_of
from .snapshot import Snapshot, copy_each, update_work, with_copies
from .stepper import Outcome
from .table import Work

if TYPE_CHECKING:
    from .wrapped import Wrapped

_FIRST_VALUES = {"step": 0, "mu_product": 1}  # of what a step on zeros changes in torch's state
_NO_DECAY = float("0")  # an object of its own, so that an edit to 0 can be told from it


class _Skip(Exception):
    """Unwinds the wrapped step from inside its closure."""


class _Changes:
    """Temporary changes. An interrupt may come at any line, so `undo` may safely run again."""

    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        self._undoers.append(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def turn_off_decay(self, group: Group) -> None:
        def restore(decay: object = group["weight_decay"]) -> None:
            if group["weight_decay"] is _NO_DECAY:
                group["weight_decay"] = decay

        self._undoers.append(restore)
        group["weight_decay"] = _NO_DECAY

    def undo(self) -> None:
        for undoer in reversed(self._undoers):
            undoer()
        self._undoers.clear()


class _Reading(NamedTuple):
    """A group's options, as they were before the step turned its decay off."""

    group: Group  # kept, so that no other can take its id
    trust: Trust
    for_gradients: Settings


def _settings_for_gradients(group: Group, trust: Trust) -> Settings:
    if trust.measure is not Measure.GRADIENT:
        return Settings(lr=1.0, split=split_of(group, trust.adapts))
    return Settings(
        lr=learning_rate_of(group),
        weight_decay=options.non_negative("weight_decay", group.get("weight_decay") or 0.0),
        maximize=bool(group.get("maximize", False)),
        trust=trust,
        split=split_of(group),
    )


class DelegatedStep:
    """Making one raises what can be known to be wrong. A part has only some of the parameters."""

    def __init__(self, member: Wrapped, task: Task, *, is_part: bool = False) -> None:
        self._member, self._task, self._optimizer = member, task, member.optimizer
        self._is_part = is_part
        self._for_step = _Changes()
        self._for_gradients = _Changes()  # a closure must not see these
        self._snapshot: Snapshot | None = None
        self._handed: dict[Tensor, tuple[Tensor, int]] = {}  # each rescaled gradient, its version
        self._zeros: set[Tensor] = set()  # in a trial, the parameters whose gradient was all zeros
        self._readings: dict[int, _Reading] = {}  # by the id of the group
        self._is_trial = False
        self._evaluations = 0
        self._loss: Any = None
        for group in task.groups:
            self._check(group)

    def _check(self, group: Group) -> None:
        if group.get("differentiable") and any(p.requires_grad for p in group["params"]):
            raise ValueError(
                "LARC rescales outside autograd, so a step with differentiable=True would give "
                "wrong gradients: turn that off, or use the optimizer unwrapped"
            )
        self._member.refuse_unread(group, self._task.stepper.options)
        if is_rowwise(group):
            raise ValueError(
                f"LARC around {type(self._optimizer).__name__} cannot take a ratio for each row: "
                "give rowwise groups to LARS, LAMB or AdamW, or to a LARC around SGD, Adam or AdamW"
            )
        if is_torchs(type(self._optimizer)):
            refuse_compact(group)  # it would ignore the key
        self._read(group)

    def _read(self, group: Group) -> _Reading:
        if (reading := self._readings.get(id(group))) is None:
            trust = self._member.trust_of(group)
            reading = _Reading(group, trust, _settings_for_gradients(group, trust))
            self._readings[id(group)] = reading
        return reading

    def _gradient_settings(self, group: Group) -> Settings:
        return self._read(group).for_gradients

    def _call(self, closure: Closure) -> Any:
        loss = evaluate(closure)
        self._readings.clear()  # it may have edited the groups
        return loss

    def make_state(self) -> None:
        """The optimizer has to step for that, so its weights and its counts are put back."""
        optimizer, groups = self._optimizer, self._task.groups
        for part in [groups_in(bucket, groups) for bucket in self._buckets()] or [groups]:
            self._step_and_restore(part)
        for state in optimizer.state.values() if is_torchs(type(optimizer)) else ():
            for key in state.keys() & _FIRST_VALUES:
                if isinstance(state[key], Tensor):
                    state[key].fill_(_FIRST_VALUES[key])

    def _step_and_restore(self, groups: list[Group]) -> None:
        snapshot = Snapshot.of_all(groups)
        try:
            self._set_aside_own_options()
            if groups is not self._task.groups:
                self._for_step.set(self._optimizer, "param_groups", groups)
            for group in filter(lambda group: group.get("weight_decay"), groups):
                self._for_step.turn_off_decay(group)  # or it would enter the moments
            step_without_hooks(self._optimizer)()
        finally:
            self._undo_changes()
            snapshot.restore()

    def _buckets(self) -> list[Bucket]:
        """None, unless the optimizer can step in several."""
        if not treats_each_tensor_alone(self._optimizer):
            return []
        buckets = buckets_of(self._task.groups, self._task.stepper.shards)
        return buckets if len(buckets) > 1 else []

    def run(self, closure: Closure | None, *, is_trial: bool = False) -> Any:
        """A trial can be taken back, in case the optimizer proves to make its own gradients."""
        self._is_trial, loss = is_trial, None
        if closure is not None and treats_each_tensor_alone(self._optimizer):
            loss, closure = self._call(closure), None  # as the optimizer would, before all else
        try:
            if buckets := self._buckets():
                self._step_in_buckets(buckets)
            else:
                self._step_whole(closure)
        except BaseException as error:
            self._undo_changes()
            if self._snapshot is not None:  # the weights may have moved, and by any distance
                self._snapshot.restore()
            if not isinstance(error, _Skip):
                raise
        return self._loss if loss is None else loss

    def _step_in_buckets(self, buckets: list[Bucket]) -> None:
        member, (stepper, _, groups, controls, *_) = self._member, self._task
        updates = member.weight_arena.share(stepper, self._read_update_work(), buckets)
        gradients = None
        if self._rescales_gradients():
            gradients = member.gradient_arena.share(stepper, self._gradient_work(), buckets)
        is_watched = controls.observe or controls.track
        if controls.guarded or controls.may_skip or (is_watched and not gradients):
            controls = controls._replace(gradient_total=(total := self._survey(controls)))
            if controls.may_skip and not self._cannot_branch(total) and controls.skips(total):
                return
        # A bucket pushes the interpreter out of the cache, so all that can be is done beforehand.
        rescaling = stepper.open(gradients, controls) if gradients else None
        limiting = stepper.open(updates, Controls(observe=controls.observe))
        read, step = self._gradient_settings, step_without_hooks(self._optimizer)
        undecayed = [g | {"weight_decay": _NO_DECAY} if read(g).weight_decay else g for g in groups]
        parts = [groups_in(bucket, undecayed) for bucket in buckets]
        copied = [with_copies(updates, member.weight_arena.state, s) for s in updates.sections]
        for number, (weights, copies) in enumerate(copied):
            copy_each(copies, weights)
            try:
                if rescaling is not None:
                    outcome = stepper.step_section(rescaling, number)
                    self._hand_over(parts[number], member.gradient_arena.state, outcome)
                self._for_step.set(self._optimizer, "param_groups", parts[number])
                step()
                self._undo_changes()
                stepper.step_section(limiting, number)
            except BaseException:
                copy_each(weights, copies)
                raise

    def _step_whole(self, closure: Closure | None) -> None:
        groups = self._task.groups
        # Only an unfamiliar optimizer may make gradients of its own.
        suspect = [] if self._member.is_familiar else groups
        rescaled = [g for g in suspect if self._read(g).trust.measure is Measure.GRADIENT]
        fallback = Snapshot.of_all(groups) if self._is_trial and rescaled else None
        self._step_optimizer(closure)
        if rescaled:
            self._refuse_own_gradients(rescaled, fallback)
        self._undo_changes()
        if self._snapshot is not None:
            self._snapshot.rescale(self._task.controls.observe)

    def _refuse_own_gradients(self, groups: list[Group], fallback: Snapshot | None) -> None:
        """It may work on a gradient in place, but it must not put another there."""
        for param in params_of(groups):
            handed, version = self._handed.get(param, (None, None))
            if (gradient := param.grad) is None or (
                gradient is handed and gradient._version == version
            ):
                continue
            if gradient is handed and not (param in self._zeros and gradient.any()):
                continue
            if fallback is not None:
                self._snapshot = fallback
            raise ValueError(
                f"{type(self._optimizer).__name__}.step() writes the gradient of "
                f"{label(self._task.groups, param)} itself, after LARC has measured it: pass "
                'measure="update", or wrap the optimizer that it steps'
            )

    def _undo_changes(self) -> None:
        self._for_gradients.undo()
        self._for_step.undo()

    def _step_optimizer(self, closure: Closure | None) -> None:
        optimizer, task = self._optimizer, self._task
        self._update_work = self._read_update_work()
        if closure is None or not self._member.is_familiar:
            self._take_snapshot()
        if self._is_part:
            self._for_step.set(optimizer, "param_groups", task.groups)
        self._set_aside_own_options()
        if closure is None:
            self._swap_gradients(is_first=True)
        self._turn_off_decay()
        arguments = () if closure is None else (partial(self._evaluate, closure),)
        self._loss = step_without_hooks(optimizer)(*arguments)

    def _set_aside_own_options(self) -> None:
        optimizer = self._optimizer
        for table in filter(vars(optimizer).get, HOOK_TABLES):  # LARC runs these hooks itself
            self._for_step.set(optimizer, table, OrderedDict())
        if inner := stepper_of(optimizer):  # the gradients reach it unscaled, checked and clipped
            own = StepOptions(backend=self._task.stepper.options.backend)
            if self._member.keeps_its_clip:
                own = replace(inner.options, skip_nonfinite=False, fused_unscale=False)
            self._for_step.set(inner, "options", own)

    def _read_update_work(self) -> Work:
        task = self._task
        unmeasured = Trust() if task.controls.observe else None
        readings = list(map(self._read, task.groups))
        trusts = [r.trust if r.trust.measure is Measure.UPDATE else unmeasured for r in readings]
        splits = [reading.for_gradients.split for reading in readings]
        return update_work(task.key, task.groups, trusts, splits, task.check_params)

    def _take_snapshot(self) -> None:
        work, self._snapshot = self._update_work, None
        is_ours = stepper_of(self._optimizer) is not None and not work.read_only
        if is_ours and any(
            w is not None and w.dtype in REMAINDER_DTYPES for w in work.gradients or ()
        ):
            warnings.warn(
                f"LARC measures {type(self._optimizer).__name__}'s step on the rounded 16-bit "
                "weights, so small steps are lost. Keep the weights in float32, or wrap AdamW",
                stacklevel=2,
            )
        self._snapshot = Snapshot(self._task.stepper, work)

    def _evaluate(self, closure: Closure) -> Any:
        """Runs it on the real gradients and decays. Its edits to the weights are not limited."""
        self._for_gradients.undo()
        self._evaluations += 1
        versions = _versions(self._update_work)
        self._loss = self._call(closure)
        if self._evaluations == 1:
            self._update_work = self._read_update_work()
            # An optimizer such as SAM has moved the weights by now, so keep an earlier snapshot
            # unless the closure has outdated it.
            if self._snapshot is None or versions != _versions(self._update_work):
                self._take_snapshot()
            else:
                self._snapshot.work = self._update_work
        self._swap_gradients(is_first=self._evaluations == 1)
        self._turn_off_decay()
        return self._loss

    def _turn_off_decay(self) -> None:
        """The gradient measure puts the decay in the gradient, so the optimizer must add none."""
        for group in self._task.groups:
            if self._gradient_settings(group).weight_decay:
                self._for_gradients.turn_off_decay(group)

    def _cannot_branch(self, verdict: Tensor) -> bool:
        """In a CUDA graph, the default skip hands over gradients of zero instead."""
        stepper, controls = self._task.stepper, self._task.controls
        is_default = stepper.options.skip_nonfinite is None and not controls.has_scaler
        return is_default and verdict.is_cuda and torch.cuda.is_current_stream_capturing()

    def _swap_gradients(self, is_first: bool) -> None:
        """Puts rescaled copies in the place of the gradients, if they would differ."""
        stepper, _, _, controls, *_ = self._task
        if not is_first:
            controls = controls._replace(observe=False)
        outcome = None
        if self._rescales_gradients():
            outcome = stepper.step(self._gradient_work(), controls)
            total = _verdict_total(outcome, controls)
        elif controls.may_skip or controls.observe or controls.track:
            total = self._survey(controls)
        else:
            return
        if controls.may_skip and not self._cannot_branch(total) and controls.skips(total):
            # Only the first evaluation skips the step: a line search backs away from later ones.
            if is_first:
                raise _Skip
        elif outcome is not None:
            self._hand_over(self._task.groups, outcome.table.buffers, outcome)

    def _gradient_work(self) -> Work:
        task, read = self._task, self._gradient_settings
        return Work(task.key, RESCALE_GRADIENT, task.groups, read, check_params=task.check_params)

    def _rescales_gradients(self) -> bool:
        groups, controls = self._task.groups, self._task.controls
        if controls.loss_scale is not None:
            if any(getattr(p.grad, "dtype", None) is torch.float16 for p in params_of(groups)):
                warnings.warn(_FLOAT16_WARNING, stacklevel=2)
            return True
        measures = (self._read(group).trust.measure for group in groups)
        return controls.max_grad_norm is not None or Measure.GRADIENT in measures

    def _survey(self, controls: Controls) -> Tensor:
        """Returns the squared norm of all gradients."""
        stepper, work = self._task.stepper, self._gradient_work()
        survey = stepper.survey(work._replace(rule=SURVEY, read_only=True), controls)
        return _verdict_total(stepper.record(survey), controls)

    def _hand_over(self, groups: list[Group], copies: State, outcome: Outcome) -> None:
        total, controls = _verdict_total(outcome, outcome.controls), outcome.controls
        skipped = (
            controls.skips(total) if controls.may_skip and self._cannot_branch(total) else None
        )
        for param in params_of(groups):
            if param.grad is None:
                continue
            copy = copies[param]["copy"]
            if skipped is not None:
                copy.masked_fill_(skipped, 0)
            self._for_gradients.set(param, "grad", copy)
            self._handed[param] = (copy, copy._version)
            if self._is_trial and not copy.is_sparse and not copy.any():
                self._zeros.add(param)


def _verdict_total(outcome: Outcome, controls: Controls) -> Tensor:
    """Beside other optimizers, the verdict is that of the survey of them all."""
    return outcome.gradient_total if controls.gradient_total is None else controls.gradient_total


_FLOAT16_WARNING = (
    "this optimizer steps itself, so float16 gradients are unscaled in float16, where the smallest "
    "become zero. LARC around SGD, Adam or AdamW loses none"
)


def _versions(work: Work) -> list[tuple[int, int]]:
    return [(id(weight), weight._version) for weight in work.gradients or () if weight is not None]
