"""The front end of all our optimizers: it steps a list of members, on one stepper."""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar, overload
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _options as options
from .._interop import building_zero_redundancy_optimizer, left_by_grad_scaler, needs_whole_tensors
from .._layers import deepspeed
from .._layers.params import params_of, part_of
from .._layers.pieces import Shard
from .._options import Group, StepOptions
from .._rules import history
from .._rules.rule import Rule
from .._rules.settings import Controls, Settings
from .._rules.trust import split_of
from . import checks, guards
from .changes import OnEdit
from .stepper import Stepper
from .table import Work, survey_of

Loss = TypeVar("Loss")
Closure = Callable[[], Any]
Step = Callable[[Closure | None], Any]
Reader = Callable[[Group], Settings]  # it raises if an option is bad

# For each live LARC, the `defaults` of the optimizers that it wraps.
WRAPPED: WeakKeyDictionary[Optimizer, list[Group]] = WeakKeyDictionary()


class Task(NamedTuple):
    """One step of some groups of a member."""

    stepper: Stepper
    key: Hashable  # for the stepper's tables
    groups: list[Group]
    controls: Controls
    check_params: Callable[[], None] | None = None
    first_number: int = 0  # of its first group, among those of all members


class Member:
    """An optimizer whose step the kernels take. `Wrapped` is the kind that is inside a LARC."""

    def __init__(self, optimizer: Optimizer, rule: Rule | None, read: Reader, key: Hashable = None):
        self.optimizer, self.rule, self.read_own, self.key = optimizer, rule, read, key

    def read(self, group: Group) -> Settings:
        return self.read_own(group)

    def with_hooks(self, step: Step) -> Step:
        return step

    def prepare(self, task: Task) -> None:
        """Creates the state, and raises now what it can of what the step would raise."""
        task.stepper.prepare(self.work(task))

    def step(self, task: Task, closure: Closure | None = None) -> Any:
        """Only a member with no rule is given the closure. It returns the loss."""
        task.stepper.step(self.work(task), task.controls)

    def make_state(self, task: Task) -> None:
        """Takes the place of a step on gradients that are all zero, and changes nothing else."""
        self.prepare(task)

    def work(self, task: Task, on_edit: OnEdit | None = None) -> Work:
        assert self.rule is not None

        def read(group: Group) -> Settings:
            options.refuse_unread(group, self.optimizer.defaults, task.stepper.options)
            return self.read(group)

        state = self.optimizer.state
        return Work(task.key, self.rule, task.groups, read, state, task.check_params, on_edit)

    def check_steps_apart(self) -> None:
        """Raises if stepping one parameter at a time would not equal stepping them together."""

    def check_steps_on_pieces(self) -> None:
        """Raises if stepping a tensor in pieces would not equal stepping it whole."""
        if not isinstance(self.optimizer, SteppedOptimizer) and needs_whole_tensors(self.optimizer):
            raise ValueError(
                f"{type(self.optimizer).__name__} needs whole tensors, and each rank has only "
                "pieces of them: wrap an element-wise optimizer such as AdamW, or use DDP"
            )

    def step_part(self, task: Task) -> None:
        """The task's group holds only some of a real group's parameters."""
        task.stepper.step(self.work(task), task.controls)

    def open_step(self, groups: list[Group]) -> None:
        """Comes before the groups step, whole or in parts. It may come more than once."""

    def close_step(self, groups: list[Group]) -> None:
        """Comes once, after they have."""


class SteppedOptimizer(Optimizer, ABC):
    _takes_controls: ClassVar[bool] = True  # a loss scaler and a monitor may use its stepper
    _keeps_history: ClassVar[bool] = False

    def _start(self, step_options: StepOptions) -> None:
        """Creates everything that is not pickled."""
        self._stepper, self._known = Stepper(step_options), checks.KnownParams()
        self._first_step, self._skip_watch = guards.FirstStep(), guards.SkipWatch()
        if (zero := building_zero_redundancy_optimizer()) is not None:
            _join_zero_redundancy(self._stepper, zero)
        self._identity = id(self)  # tells it from a proxy that forwards or copies its attributes

    @property
    @abstractmethod
    def _members(self) -> Sequence[Member]: ...

    @abstractmethod
    def _check_group(self, group: Group) -> None: ...

    @abstractmethod
    def _adapts(self, group: Group) -> bool: ...

    def _plain_rule(self) -> tuple[Rule, Reader] | None:
        """Its rule and its reader of settings, if LARC may add a ratio to them."""
        return None

    @property
    def backends_in_use(self) -> tuple[str, ...]:
        """What ran the last step: any of `"cpu"`, `"cuda"` (the fused kernels) and `"torch"`."""
        outcomes = self._stepper.outcomes
        names = {e.name for each in outcomes for e in each.executors if each.has_gradient(e).any()}
        return tuple(sorted(names))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks GradScaler for `grad_scale` and `found_inf`, instead of unscaled gradients."""
        return self._stepper.options.fused_unscale

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Closure | None = None) -> Any:
        """Takes one step. A closure is called to make the gradients, and its loss is returned."""
        return self._step_with_hooks(closure)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_with_hooks(self, closure: Closure | None) -> Any:
        members = self._members
        step: Step = partial(self._step, members)
        for member in reversed(members):
            step = member.with_hooks(step)
        return step(closure)

    def _step(self, members: Sequence[Member], closure: Closure | None) -> Any:
        """The members share one call of the closure, one global clip and one verdict."""
        stepper, loss = self._stepper, None
        if closure is not None and (len(members) > 1 or members[0].rule is not None):
            loss, closure = evaluate(closure), None
        controls = stepper.begin(*left_by_grad_scaler(self))
        if deepspeed.is_imported() and (zero := self._zero_around(controls)):
            result = self._step_under_zero(zero, controls, closure)
        elif closure is None and self._first_step.is_dummy(self, stepper):
            self._only_make_state(controls)
            return loss
        else:
            result = self._step_members(members, controls, closure)
        return result if loss is None else loss

    def _step_members(
        self, members: Sequence[Member], controls: Controls, closure: Closure | None
    ) -> Any:
        stepper, groups = self._stepper, self.param_groups
        self._first_step.check_clip(groups, stepper)
        guards.note_zero_starts(groups, stepper.shards)
        if len(members) == 1:
            task = Task(stepper, members[0].key, groups, controls, self._check_params)
            result = members[0].step(task, closure)
        else:
            for member, task in self._tasks(self._prepare_together(controls)):
                result = member.step(task)
        self._skip_watch.note(stepper, controls)
        return result

    def _prepare_together(self, controls: Controls) -> Controls:
        """No member steps if any is refused. Returns the controls with their shared survey."""
        for member, task in self._tasks(controls):
            member.prepare(task)
        if not controls.guarded:
            return controls
        work = survey_of(self.param_groups, "members")._replace(read=_by_layer)
        survey = self._stepper.record(self._stepper.survey(work, controls))
        return controls._replace(gradient_total=survey.gradient_total)

    def _only_make_state(self, controls: Controls) -> None:
        for member, task in self._tasks(controls):
            member.make_state(task)
        self._stepper.forget()  # so that the first real step finds every group edited
        self._stepper.was_dummy = True

    def _tasks(self, controls: Controls) -> list[tuple[Member, Task]]:
        tasks, first = [], 0
        for member in self._members:
            groups = member.optimizer.param_groups
            task = Task(self._stepper, member.key, groups, controls, self._check_params, first)
            tasks.append((member, task))
            first += len(groups)
        return tasks

    def _zero_around(self, controls: Controls) -> deepspeed.Zero | None:
        """Plain AdamW with no clip needs nothing of DeepSpeed's, whichever version that is."""
        if controls.guarded or self._plain_rule() is None:
            self._stepper.look_for_zero(self.param_groups)
        return self._stepper.zero

    def _step_under_zero(
        self, zero: deepspeed.Zero, controls: Controls, closure: Closure | None
    ) -> Any:
        """ZeRO may take several calls for one step, and show other parameters in each."""
        stepper, groups, (member, *others) = self._stepper, self.param_groups, self._members
        if others:
            raise ValueError("ZeRO cannot step a list of optimizers: give LARC only one")
        member.check_steps_on_pieces()
        if controls.guarded:
            controls = controls._replace(gradient_total=zero.gradient_total(controls.max_grad_norm))
        guards.note_zero_starts(groups, stepper.shards)
        key = tuple(map(id, params_of(groups)))
        result = member.step(Task(stepper, key, groups, controls, self._check_params), closure)
        if zero.ends_step(groups):
            self._skip_watch.note(stepper, controls)
        return result

    def _adopt_shards(self, shards: list[Shard]) -> None:
        described = {id(shard.param) for shard in shards}
        for member in self._members:
            if described.intersection(map(id, params_of(member.optimizer.param_groups))):
                member.check_steps_on_pieces()
        for each in {self, *(member.optimizer for member in self._members)}:
            if isinstance(each, SteppedOptimizer):
                each._stepper.shards.describe(shards, partial(getattr, proxy(each), "param_groups"))
                each._forget()
        for group in () if self.state else self.param_groups:  # after a step that was refused
            if history.HISTORY_KEY in group:
                history.update(group, zero_starts=None)

    def _member_of(self, number: int) -> tuple[Member, Group]:
        """The group with this number, and the member that has it."""
        for member in self._members:
            groups = member.optimizer.param_groups
            if number < len(groups):
                break
            number -= len(groups)
        return member, groups[number]

    def _step_param(self, number: int, position: int) -> None:
        """Steps one parameter of a group. `close_step` is left to the caller."""
        member, group = self._member_of(number)
        guards.note_zero_starts([group], self._stepper.shards)
        member.open_step([group])
        part = part_of(group, number, slice(position, position + 1))
        member.step_part(Task(self._stepper, id(part["params"][0]), [part], self._stepper.begin()))

    def _check_params(self) -> None:
        self._known.refuse_flat_pieces(self.param_groups, self._adapts)

    def _add_group(self, group: Group, owner: Optimizer, add: Callable[[Group], None]) -> None:
        """Has `add` put it among the owner's groups, and takes it out again if it is refused."""
        # torch refuses to mix groups with and without names, which fine-tuning callbacks do.
        groups = [group, *owner.param_groups] if isinstance(group, dict) else []
        nameless = [each for each in groups if "param_names" not in each]
        try:
            for each in nameless:
                each["param_names"] = ()
            add(group)
        finally:
            for each in nameless:
                if each.get("param_names") == ():
                    del each["param_names"]
        added = owner.param_groups[-1]
        try:
            if self._keeps_history:
                added |= history.fresh()
            self._check_group(added)
            checks.check_each(
                [added] if owner.param_groups is self.param_groups else self.param_groups
            )
        except (TypeError, ValueError):
            owner.param_groups.pop()
            raise
        self._known.enrol([added])
        if isinstance(added.get("lr"), Tensor):
            options.unshare_learning_rates(self.param_groups)
        if (hooks := self._stepper.backward_hooks) is not None:
            hooks.hook([added], len(self.param_groups) - 1)

    def _forget(self) -> None:
        """For when the state is replaced."""
        self._stepper.forget()
        self._first_step.expect_again()

    def _picklable_options(self) -> StepOptions:
        return replace(self._stepper.options, process_group=None)

    def __repr__(self) -> str:
        header, _, groups = super().__repr__().partition("\n")
        return f"{header}{', '.join(self._stepper.options.changed())}\n{groups}"


def _join_zero_redundancy(stepper: Stepper, zero: Any) -> None:
    """That wrapper gives each rank a share of every group, and saves the groups by itself."""
    if stepper.options.process_group is None:
        stepper.options = replace(stepper.options, process_group=zero.process_group)
    weak = proxy(zero)
    stepper.shards.whole_groups = lambda: weak.param_groups
    zero.register_load_state_dict_post_hook(_restore_histories)


def _restore_histories(zero: Any) -> None:
    """It goes on to copy the loaded keys into our groups, but removes none."""
    for saved, ours in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        history.restore(saved, ours)
        ours.pop(history.HISTORY_KEY, None)


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _by_layer(group: Group) -> Settings:
    """In a skipped step, the survey's norms are all that a monitor gets of a split tensor."""
    return Settings(1.0, split=split_of(group))


def stepper_of(optimizer: object) -> Stepper | None:
    """None unless a loss scaler and a monitor can leave their work to the optimizer's kernels."""
    is_ours = isinstance(optimizer, SteppedOptimizer) and optimizer._identity == id(optimizer)
    return optimizer._stepper if is_ours and optimizer._takes_controls else None  # type: ignore[attr-defined]


def refuse_wrapped(optimizer: Optimizer) -> None:
    def is_wrapped() -> bool:
        return any(optimizer.defaults is d for wrapped in WRAPPED.values() for d in wrapped)

    if optimizer not in WRAPPED and is_wrapped():
        gc.collect()  # a LARC that has been dropped may linger in a reference cycle
        if is_wrapped():
            raise ValueError("this optimizer is wrapped in a LARC: pass that, which has the ratios")
