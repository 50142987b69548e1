"""One optimizer inside LARC: its options, and which strategy takes each of its steps."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _options as options
from .._interop.torch_hooks import mark_stepped, step_in_place_of
from .._options import Group
from .._rules.settings import Measure, Trust
from .._rules.trust import is_adapted, split_of, weight_floor_of
from .._step import members
from .._step.optimizer import Closure, evaluate
from .._step.stepper import Stepper
from .delegated import Delegated, is_familiar
from .fused import Fused
from .strategy import Strategy, Task


def trust_of(group: Group, auto: str, *, is_forced: bool = False) -> Trust:
    """Reads LARC's options. `auto` is the measure to take for `"auto"`, or always if forced."""
    name = options.choice("measure", group["larc_measure"], ("auto", "gradient", "update"))
    name = auto if is_forced or name == "auto" else name
    measure = Measure[name.upper()] if is_adapted(group) else Measure.NONE
    return Trust(
        measure=measure,
        coefficient=options.positive("trust_coefficient", group["larc_trust_coefficient"]),
        eps=options.non_negative("eps", group["larc_eps"]),
        caps_rate=options.flag("clip", group["larc_clip"]),
        bare_at_zero=measure is Measure.GRADIENT,
        weight_floor=weight_floor_of(group),
    )


class Wrapped:
    """With `follows_apex`, it always measures the gradient, before the optimizer's own clip."""

    def __init__(self, optimizer: Optimizer, follows_apex: bool) -> None:
        self.optimizer = optimizer
        auto = "gradient" if follows_apex or isinstance(optimizer, torch.optim.SGD) else "update"
        self._trust_of = partial(trust_of, auto=auto, is_forced=follows_apex)
        self._fused = Fused.around(optimizer, self._trust_of)
        self.keeps_its_clip = follows_apex and self._fused is None
        self._delegated = Delegated(optimizer, self._trust_of, keeps_its_clip=self.keeps_its_clip)
        self._zero_grad_arguments = inspect.signature(optimizer.zero_grad).parameters
        self._handed_back: object = None  # the state that the optimizer last stepped itself on

    def check_group(self, group: Group) -> None:
        options.refuse_unread_trust_coefficient(group, self.optimizer.defaults)
        split_of(group)
        if self._trust_of(group).ratio_pass is not None:
            members.check_layers(group)
        if group.get("lr") is not None:
            options.learning_rate(group["lr"], may_sync=True)
        if isinstance(group.get("weight_decay"), float):
            options.non_negative("weight_decay", group["weight_decay"])
        if self._fused is not None:
            self._fused.read_own(group)

    def check_new_group(self, group: Group) -> None:
        for key, default in self.optimizer.defaults.items():
            if key.startswith("larc_") or key in ("adapt", "weight_floor", "split"):
                # A wrapper may not have used its `defaults`.
                group[key] = options.plain(group.get(key, default))
        self.check_group(group)

    def zero_grad(self, set_to_none: bool | None) -> None:
        if set_to_none is not None and "set_to_none" in self._zero_grad_arguments:
            self.optimizer.zero_grad(set_to_none=set_to_none)
        else:  # apex's optimizers, among others, have no such argument
            self.optimizer.zero_grad()

    def additions(self, ours: Group) -> list[Group]:
        """The keys that each group is to get from `ours`. Raises if any would be bad."""
        self._trust_of(ours)
        split_of(ours)
        theirs, additions = self.optimizer.defaults, []
        for group in self.optimizer.param_groups:
            # A value that an earlier wrapper left as its default is not the group's own choice.
            added = {
                key: value
                for key, value in ours.items()
                if key not in group or (key in theirs and group[key] == theirs[key])
            }
            self.check_group({**group, **added})
            additions.append(added)
        return additions

    def guard_checkpoints(self) -> None:
        if self._fused is not None:
            self._fused.guard_checkpoints()

    def prepare(self, task: Task) -> None:
        self._strategy(task).prepare(task)

    def step(self, task: Task, closure: Closure | None) -> Any:
        def step(optimizer: Optimizer, closure: Closure | None = None) -> Any:
            if closure is not None and type(optimizer) is torch.optim.SGD:
                loss = evaluate(closure)  # the strategy depends on whether its gradients are sparse
                closure = lambda: loss  # noqa: E731
            current = task._replace(groups=optimizer.param_groups)  # a hook may have loaded others
            return self._strategy(current).step(current, closure)

        return step_in_place_of(self.optimizer, step, *([] if closure is None else [closure]))

    def check_steps_apart(self) -> None:
        cls = type(self.optimizer)
        if not is_familiar(self.optimizer) or cls is torch.optim.LBFGS:
            raise ValueError(
                f"{cls.__name__} may keep counters or norms across parameters, so it cannot step "
                "them one at a time: wrap an optimizer from torch.optim (but LBFGS) or layerwise"
            )

    def step_part(self, task: Task) -> None:
        mark_stepped(self.optimizer)
        self._handed_back = None
        if self._fused is not None and self._fused.can_step(task.groups):
            self._fused.step(task, None)
            return
        if self._fused is not None:
            self._fused.hand_back(task.groups)
        # Copies that were kept would use up the memory that stepping in backward saves.
        temporary = Stepper(task.stepper.options)
        self._delegated.step(task._replace(stepper=temporary, is_part=True), None)
        task.stepper.record(temporary.outcomes[0])

    def _strategy(self, task: Task) -> Strategy:
        if self._fused is None:
            return self._delegated
        if self._fused.can_step(task.groups):
            self._handed_back = None
            return self._fused
        if self._handed_back is not self.optimizer.state:
            task.stepper.forget(task.key)
            self._fused.hand_back(task.groups)
            self._handed_back = self.optimizer.state
        return self._delegated
