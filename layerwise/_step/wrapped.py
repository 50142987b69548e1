"""An optimizer inside LARC.

If the kernels know its rule, they take its step in its place, on its own state. If not, or if it
uses something that only its own step can do, that step is delegated to it and then limited.
"""

import inspect
import warnings
from collections.abc import Hashable
from typing import Any, get_args

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _options as options
from .._interop import is_schedule_free, is_torchs, mark_stepped, with_hooks_of
from .._options import Group, Limit, StepOptions
from .._rules import history
from .._rules.algorithms import ADAM, SGD, adam_settings, sgd_settings
from .._rules.rule import REMAINDER_KEY, Rule
from .._rules.settings import Decay, Measure, Settings, Trust, moved
from .._rules.trust import WEIGHT_FLOOR, floors_of, is_adapted, is_rowwise, split_of
from . import checks
from .buckets import Arena
from .delegate import DelegatedStep
from .optimizer import Closure, Member, Reader, Step, SteppedOptimizer, Task
from .stepper import Stepper


def _torch_adam_settings(group: Group) -> Settings:
    decay = Decay.DECOUPLED if group["decoupled_weight_decay"] else Decay.COUPLED
    return adam_settings(group, decay)


def _count_step(groups: list[Group], skipped: Tensor | None) -> None:
    counters = list(map(history.steps_of, groups))
    if skipped is not None:
        for counter in counters:
            counter += moved(~skipped, counter.device)
    elif counters:
        torch._foreach_add_(counters, 1)


def _count_unless_skipped(task: Task, counted: list[Group]) -> None:
    if counted:
        _count_step(counted, task.stepper.skipped() if task.controls.may_skip else None)


def _with_gradients(task: Task, groups: list[Group]) -> list[Group]:
    chosen, has_stepped = set(map(id, groups)), task.stepper.shards.has_stepped
    numbered = enumerate(task.groups, task.first_number)
    return [group for n, group in numbered if id(group) in chosen and has_stepped(n, group)]


_LIMITS = get_args(Limit)
# Exact classes only: a subclass may do anything in its step.
_TORCH_RULES: dict[type, tuple[Rule, Reader]] = {
    torch.optim.SGD: (SGD, sgd_settings),
    torch.optim.Adam: (ADAM, _torch_adam_settings),
    torch.optim.AdamW: (ADAM, _torch_adam_settings),
}


class Wrapped(Member):
    """With `follows_apex`, it always measures the gradient, before the optimizer's own clip."""

    def __init__(self, optimizer: Optimizer, key: Hashable, follows_apex: bool) -> None:
        known = _TORCH_RULES.get(type(optimizer))
        if isinstance(optimizer, SteppedOptimizer):
            known = optimizer._plain_rule()
        rule, read = known or (None, lambda _: Settings(1.0))
        super().__init__(optimizer, rule, read, key)
        self._follows_apex = follows_apex
        self.keeps_its_clip = follows_apex and rule is None
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        self._update_measures = (
            () if follows_apex else ("update",) if is_sgd else ("update", "auto")
        )
        self._zero_grad_arguments = inspect.signature(optimizer.zero_grad).parameters
        # torch's and ours are known to call their closure before all else.
        self.is_familiar = is_torchs(type(optimizer)) or isinstance(optimizer, SteppedOptimizer)
        self._needs_trial = not self.is_familiar
        self._handed_back: object = None  # the state that the optimizer last stepped itself on
        self.weight_arena, self.gradient_arena = Arena(), Arena()

    def _measure_of(self, group: Group) -> str:
        name = options.choice("measure", group["larc_measure"], ("auto", "gradient", "update"))
        return "update" if name in self._update_measures else "gradient"

    def _scheduled(self, groups: list[Group]) -> list[Group]:
        """Those that are under the scheduled limit."""
        return [
            group
            for group in groups
            if group["larc_measure"] in self._update_measures
            and group.get("limit") == "scheduled"
            and group["larc_clip"]
        ]

    def trust_of(self, group: Group, *, has_own_count: bool = False) -> Trust:
        """Reads LARC's options."""
        name, caps_rate = self._measure_of(group), options.flag("clip", group["larc_clip"])
        options.choice("limit", group.get("limit", "published"), _LIMITS)
        limits = caps_rate and name == "update"
        measure = Measure[name.upper()] if is_adapted(group, limits=limits) else Measure.NONE
        is_scheduled = measure is Measure.UPDATE and bool(self._scheduled([group]))
        # The vectors that `param_groups` leaves to the rule often start at zero.
        needs_floor = is_scheduled or group.get("adapt", True) is None
        return Trust(
            measure=measure,
            coefficient=options.positive("trust_coefficient", group["larc_trust_coefficient"]),
            eps=options.non_negative("eps", group["larc_eps"]),
            caps_rate=caps_rate,
            bare_at_zero=measure is Measure.GRADIENT,
            **floors_of(group, WEIGHT_FLOOR if needs_floor else 0.0),
            peak_lr=history.of(group)["peak_lr"] if is_scheduled else None,
            steps=history.steps_of(group) if is_scheduled and not has_own_count else None,
        )

    def read(self, group: Group) -> Settings:
        trust = self.trust_of(group, has_own_count=self.rule is not SGD)
        settings = self.read_own(group)._replace(trust=trust, split=split_of(group, trust.adapts))
        if trust.measure is Measure.GRADIENT:  # the decay moves into the gradient, whatever it was
            return settings._replace(decay=Decay.COUPLED)
        return settings

    def refuse_unread(self, group: Group, step_options: StepOptions) -> None:
        """Another library's optimizer may read any key, but `LARC`'s best-known one."""
        if not self.is_familiar:
            group = {
                key: value for key, value in group.items() if key.endswith("trust_coefficient")
            }
        options.refuse_unread(group, self.optimizer.defaults, step_options)

    def drop_unread(self) -> None:
        for group in self.optimizer.param_groups if self.is_familiar else ():
            options.drop_unread(group, self.optimizer.defaults)

    def check_group(self, group: Group, step_options: StepOptions) -> None:
        self.refuse_unread(group, step_options)
        trust = self.trust_of(group)
        split = split_of(group, trust.adapts)
        if trust.adapts:
            checks.check_layers(group, split)
        if trust.measure is Measure.UPDATE and is_schedule_free(self.optimizer):
            raise ValueError(
                f"{type(self.optimizer).__name__} keeps a second copy of the weights, which LARC "
                "cannot limit, so its eval() would extrapolate far from them. Use it unwrapped, "
                'or with measure="gradient" if it is built on SGD'
            )
        if group.get("lr") is not None:
            options.learning_rate(group["lr"], may_sync=True)
        if isinstance(group.get("weight_decay"), float):
            options.non_negative("weight_decay", group["weight_decay"])
        self.read_own(group)

    def additions(self, ours: Group, step_options: StepOptions) -> list[Group]:
        """The keys that each group is to get from LARC's. Raises if any would be bad."""
        self.trust_of(ours)
        split_of(ours)
        history.unpack_groups(self.optimizer)  # it may have loaded a checkpoint of LARC's
        theirs, additions = self.optimizer.defaults, []
        for group in self.optimizer.param_groups:
            # A value that an earlier wrapper left as its default is not the group's own choice.
            added = {
                key: value
                for key, value in ours.items()
                if key not in group or (key in theirs and group[key] == theirs[key])
            }
            if "limit" in ours and history.HISTORY_KEY not in group:
                is_from_earlier_release = self.optimizer.state and "larc_eps" in group
                added |= {"limit": "published"} if is_from_earlier_release else history.fresh()
            self.check_group(group | added, step_options)
            additions.append(added)
        return additions

    def zero_grad(self, set_to_none: bool | None) -> None:
        if set_to_none is not None and "set_to_none" in self._zero_grad_arguments:
            self.optimizer.zero_grad(set_to_none=set_to_none)
        else:  # apex's optimizers, among others, have no such argument
            self.optimizer.zero_grad()

    def with_hooks(self, step: Step) -> Step:
        return with_hooks_of(self.optimizer, step)

    def prepare(self, task: Task) -> None:
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS calls the closure again and again, so it must be wrapped alone")
        if self._choose_fused(task):
            task.stepper.prepare(self.work(task, on_edit=self._note_rates))
        else:
            DelegatedStep(self, task)

    def step(self, task: Task, closure: Closure | None = None) -> Any:
        if not self._choose_fused(task):
            return self._delegate(task, closure)
        counted = self._counted(task.groups, is_fused=True)
        task.stepper.step(self.work(task, on_edit=self._note_rates), task.controls)
        if counted:
            _count_unless_skipped(task, _with_gradients(task, counted))
        return None

    def _delegate(self, task: Task, closure: Closure | None) -> Any:
        self._note_rates(task.groups)
        counted = self._counted(task.groups, is_fused=False)
        used = _with_gradients(task, counted)  # first, since the step may clear them
        loss = DelegatedStep(self, task).run(closure, is_trial=self._needs_trial)
        self._needs_trial = False
        if closure is not None:  # it may have made them, or need none
            counted = self._counted(task.groups, is_fused=False)
            used = _with_gradients(task, counted) or counted
        _count_unless_skipped(task, used)
        return loss

    def _note_rates(self, groups: list[Group]) -> None:
        for group in self._scheduled(history.may_pass_their_peak(groups)):
            history.note_rate(group)

    def _counted(self, groups: list[Group], *, is_fused: bool) -> list[Group]:
        """Those whose limit needs a count of steps that no kernel keeps. Each is given one."""
        if is_fused and self.rule is not SGD:  # SGD's needs momentum
            return []
        for group in (counted := self._scheduled(groups)):
            history.start_count(group)
        return counted

    def make_state(self, task: Task) -> None:
        if self._choose_fused(task):
            super().prepare(task)
        else:
            DelegatedStep(self, task).make_state()

    def open_step(self, groups: list[Group]) -> None:
        self._note_rates(groups)
        self._counted(groups, is_fused=self._can_fuse(groups))

    def close_step(self, groups: list[Group]) -> None:
        counted = [g for g in groups if self._counted([g], is_fused=self._can_fuse([g]))]
        _count_step(counted, skipped=None)

    def check_steps_apart(self) -> None:
        cls = type(self.optimizer)
        if not self.is_familiar or cls is torch.optim.LBFGS:
            raise ValueError(
                f"{cls.__name__} may keep counters or norms across parameters, so it cannot step "
                "them one at a time: wrap an optimizer from torch.optim (but LBFGS) or layerwise"
            )

    def step_part(self, task: Task) -> None:
        mark_stepped(self.optimizer)
        self._handed_back = None
        if self._can_fuse(task.groups):
            super().step_part(task)
            return
        self._hand_back(task.groups)
        # Copies that were kept would use up the memory that stepping in backward saves.
        temporary = Stepper(task.stepper.options)
        DelegatedStep(self, task._replace(stepper=temporary), is_part=True).run(None)
        task.stepper.record(temporary.outcomes[0])

    def _can_fuse(self, groups: list[Group]) -> bool:
        if type(self.optimizer) not in _TORCH_RULES:
            return self.rule is not None
        for group in groups:
            if group.get("amsgrad") or group.get("differentiable"):
                return False
            for param in group["params"] if self.rule is SGD else ():
                if (grad := param.grad) is not None and grad.is_sparse and not is_rowwise(group):
                    return False
        return True

    def _choose_fused(self, task: Task) -> bool:
        if self._can_fuse(task.groups):
            self._handed_back = None
            return True
        if self.rule is not None and self._handed_back is not self.optimizer.state:
            task.stepper.forget(task.key)
            self._hand_back(task.groups)
            self._handed_back = self.optimizer.state
        return False

    def _hand_back(self, groups: list[Group]) -> None:
        """Puts state that the kernels kept, or that we loaded, in the form that torch's needs."""
        for group in groups if self.rule is not None else ():
            for param in group["params"]:
                if state := self.optimizer.state.get(param):
                    self.optimizer.state[param] = self._as_torch_keeps(state, param, group)

    def _as_torch_keeps(self, kept: dict[str, Any], param: Tensor, group: Group) -> dict[str, Any]:
        state = dict(kept)
        if state.pop(REMAINDER_KEY, None) is not None:
            warnings.warn(
                f"{type(self.optimizer).__name__} now takes its own step, for sparse gradients or "
                "amsgrad, so small updates to 16-bit weights will round away. Give tables a "
                "group with rowwise=True, or keep the weights in float32",
                stacklevel=2,
            )
        step = state.pop("step", None)
        if self.rule is SGD and step == 0:  # the momentum has not started
            state.pop("momentum_buffer", None)
        state = {k: v.to(param.dtype) if isinstance(v, Tensor) else v for k, v in state.items()}
        if self.rule is ADAM and step is not None:
            on_device = group.get("fused") or group.get("capturable")
            state["step"] = step.to(param.device if on_device else "cpu", copy=True)
        return state
