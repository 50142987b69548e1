"""LARC: a layer-wise limit on the step of any optimizer."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from . import _options as options
from ._backends.interface import Controls, Decay, Measure, Rule, Trust
from ._checkpoint import state_dicts, wrapped
from ._checkpoint.torch_optimizers import guard_checkpoints
from ._engine import takeover
from ._engine.checks import check_members, check_not_flattened
from ._engine.delegate import DelegatedStep, Workspace, is_familiar
from ._engine.engine import Engine, Outcome
from ._engine.optimizer import EngineOptimizer, evaluate
from ._engine.reading import Reading, Readings
from ._engine.rules import is_adapted
from ._engine.work import Work
from ._options import Backend, Group, StepOptions

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LARC(EngineOptimizer):
    """Layer-wise adaptive rate control, around any optimizer.

    Each tensor gets a local rate, trust_coefficient · ‖w‖ / (D + eps). Its learning rate becomes
    the smaller of that and `lr` or, with `clip=False`, their product. `measure` chooses D:

    - `"gradient"`: D = ‖g‖ + λ‖w‖, and the optimizer steps on the rescaled g + λw with its own
      decay off. This is apex's rule. It cannot limit Adam, which divides the factor out again.
    - `"update"`: D is the norm of the optimizer's own step, divided by `lr`. In clip mode no step
      moves a tensor by more than trust_coefficient · ‖w‖.
    - `"auto"`: the first for `torch.optim.SGD`, and the second for all others.

    Groups may override these as `larc_trust_coefficient`, `larc_clip`, `larc_eps` and
    `larc_measure`, and those with `adapt=False` step as they would unwrapped. Around exactly `SGD`,
    `Adam`, `AdamW` or `layerwise.AdamW`, norms and step are one kernel. Step only the wrapper.

    The remaining options apply to all groups. Left as `None`, each takes its value from a wrapped
    layerwise optimizer, if that is what `optimizer` is.

    Args:
        max_grad_norm: Clip by the norm of all gradients. `inf` turns off an inherited clip.
        skip_nonfinite: If any gradient holds inf or NaN, change nothing.
        fused_unscale: Take over unscaling from `torch.amp.GradScaler`.
        process_group: The ranks that hold the rest of the model's gradients, for the clip and the
            skip. It is not pickled.
        backend: `"fused"` for the kernels or an error, `"torch"` for plain torch, or `"auto"`.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = layerwise.LARC(torch.optim.AdamW(model.parameters(), lr=0.1))
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
        *,
        measure: Literal["auto", "gradient", "update"] = "auto",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool | None = None,
        fused_unscale: bool | None = None,
        process_group: ProcessGroup | None = None,
        backend: Backend | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}: "
                "wrap one, as in LARC(torch.optim.AdamW(model.parameters()))"
            )
        if isinstance(optimizer, LARC):
            raise ValueError("optimizer is a LARC already: wrap it only once")
        if isinstance(optimizer, EngineOptimizer) and (
            optimizer._monitors or optimizer._in_backward
        ):
            raise ValueError("wrap the optimizer first, and then monitor it or step it in backward")
        self.optim = optimizer
        given: dict[str, Any] = {
            "max_grad_norm": max_grad_norm,
            "skip_nonfinite": skip_nonfinite,
            "fused_unscale": fused_unscale,
            "process_group": process_group,
            "backend": backend,
        }
        inherited = optimizer._options if isinstance(optimizer, EngineOptimizer) else StepOptions()
        self._options = replace(inherited, **{k: v for k, v in given.items() if v is not None})
        self._add_options(
            {
                "larc_trust_coefficient": trust_coefficient,
                "larc_clip": clip,
                "larc_eps": eps,
                "larc_measure": measure,
                "adapt": self.defaults.get("adapt", True),
            }
        )
        self._start()

    def _add_options(self, defaults: Group) -> None:
        """Puts our keys in the wrapped optimizer's groups, once all are known to be good."""
        self._trust(defaults)
        check_members(self.param_groups)
        additions = []
        for group in self.param_groups:
            # A value that an earlier wrapper left as its default is not the group's own choice.
            added = {
                key: value
                for key, value in defaults.items()
                if key not in group or (key in self.defaults and group[key] == self.defaults[key])
            }
            self._check_group({**group, **added})
            additions.append(added)
        for group, added in zip(self.param_groups, additions, strict=True):
            group.update(added)
        self.defaults.update(defaults)
        options.unshare_learning_rates(self.param_groups)

    def _start(self) -> None:
        super()._start()
        Optimizer.__setstate__(self, {})  # the hook tables; __init__ would reset the groups
        self._takeover = takeover.find(self.optim)
        self._zero_grad_arguments = inspect.signature(self.optim.zero_grad).parameters
        self._workspace = Workspace()
        self._delegated: tuple[Reading | None, Outcome | None] | None = None  # gradients, update
        self._handed_back: object = None  # the state that the optimizer last stepped itself on
        if self._takeover and not isinstance(self.optim, EngineOptimizer):
            guard_checkpoints(self.optim, *self._takeover)

    # Loading replaces these objects, so the wrapper must not keep references of its own.

    @property
    def param_groups(self) -> list[Group]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, value: list[Group]) -> None:
        self.optim.param_groups = value

    @property
    def state(self) -> Any:
        return self.optim.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optim.state = value

    @property
    def defaults(self) -> Group:
        return self.optim.defaults

    @defaults.setter
    def defaults(self, value: Group) -> None:
        self.optim.defaults = value

    def _trust(self, group: Group) -> Trust:
        name = options.choice("measure", group["larc_measure"], ("auto", "gradient", "update"))
        if name == "auto":
            name = "gradient" if isinstance(self.optim, torch.optim.SGD) else "update"
        measure = Measure[name.upper()] if is_adapted(group) else Measure.NONE
        return Trust(
            measure=measure,
            coefficient=options.positive("trust_coefficient", group["larc_trust_coefficient"]),
            eps=options.non_negative("eps", group["larc_eps"]),
            clip=options.flag("clip", group["larc_clip"]),
            bare_at_zero=measure is Measure.GRADIENT,
        )

    def _check_group(self, group: Group) -> None:
        options.refuse_unread_trust_coefficient(group, self.defaults)
        if self._trust(group).ratio_pass is not None:
            check_not_flattened([group])
        if group.get("lr") is not None:
            options.learning_rate(group["lr"], may_sync=True)
        if isinstance(group.get("weight_decay"), float):
            options.non_negative("weight_decay", group["weight_decay"])
        if known := takeover.find(self.optim):
            known.rule(group)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        self._delegated = None
        if self._takeover is None or takeover.needs_own_step(self.optim):
            return self._delegate_step(closure)
        if isinstance(self.optim, torch.optim.SGD):
            # Only its own step takes sparse gradients, and those may not have been made yet.
            if closure is not None:
                loss = evaluate(closure)
                closure = lambda: loss  # noqa: E731
            if takeover.has_sparse_gradients(self.param_groups):
                return self._delegate_step(closure)
        arguments = () if closure is None else (closure,)
        return takeover.step_in_place_of(self.optim, self._fused_step, *arguments)

    def _fused_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        self._outcome = self._step_groups(optimizer.param_groups, self._engine, self._controls())
        return loss

    def _step_groups(self, groups: list[Group], engine: Engine, controls: Controls) -> Outcome:
        assert self._takeover is not None
        rules = [_with_trust(self._takeover.rule(group), self._trust(group)) for group in groups]
        self._handed_back = None
        work = Work.of(self._takeover.family, groups, rules)
        return engine.step(work, self.state, self._options, controls)

    def _delegate_step(self, closure: Callable[[], Any] | None) -> Any:
        step = self._delegation(self._workspace, self._controls())
        loss = step.run(closure)
        self._outcome = step.gradients or step.update
        self._delegated = (step.first_gradients, step.update)
        return loss

    def _delegation(self, workspace: Workspace, controls: Controls) -> DelegatedStep:
        if self._takeover and self._handed_back is not self.state:
            self._engine.forget()
            takeover.hand_back(self.optim, self._takeover.family)
            self._handed_back = self.state
        return DelegatedStep(self.optim, self._trust, workspace, self._options, controls)

    def _step_group(self, group: Group, engine: Engine, controls: Controls) -> Outcome:
        takeover.mark_stepped(self.optim)
        sparse = isinstance(self.optim, torch.optim.SGD) and takeover.has_sparse_gradients([group])
        if self._takeover and not (sparse or takeover.needs_own_step(self.optim)):
            return self._step_groups([group], engine, controls)
        groups, self.param_groups = self.param_groups, [group]
        self._handed_back = None
        try:  # a new workspace, since kept copies would use up the memory that backward saves
            step = self._delegation(Workspace(), controls)
            step.run(None)
        finally:
            self.param_groups, self._handed_back = groups, None
        outcome = step.gradients or step.update
        assert outcome is not None
        return outcome

    def _check_steps_apart(self) -> None:
        cls = type(self.optim)
        if not is_familiar(self.optim) or cls is torch.optim.LBFGS:
            raise ValueError(
                f"{cls.__name__} may keep counters or norms across parameters, so it cannot step "
                "them one at a time: wrap an optimizer from torch.optim (but LBFGS) or layerwise"
            )

    def _readings(self) -> Readings:
        if self._delegated is None:
            return super()._readings()
        gradients, update = self._delegated
        return Readings(gradients, Reading(update) if update else None)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """By default, does whatever the wrapped optimizer does by default."""
        if set_to_none is not None and "set_to_none" in self._zero_grad_arguments:
            self.optim.zero_grad(set_to_none=set_to_none)
        else:  # apex's optimizers, among others, have no such argument
            self.optim.zero_grad()

    def add_param_group(self, param_group: Group) -> None:
        self.optim.add_param_group(param_group)
        added = self.param_groups[-1]
        try:
            for key in ("adapt", *(key for key in self.defaults if key.startswith("larc_"))):
                added.setdefault(key, self.defaults[key])  # a wrapper may not have used `defaults`
            self._check_group(added)
            check_members([added])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        options.unshare_learning_rates(self.param_groups)
        if self._in_backward is not None:
            self._in_backward.hook_new_parameters()

    def state_dict(self) -> StateDict:
        """The wrapped optimizer's checkpoint, with the options of LARC in its groups."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict = wrapped.save(self.optim)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a checkpoint of the optimizer, wrapped or bare, or raises and changes nothing."""
        state_dicts.check_type(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = pre_hook(self, state_dict) or state_dict
        wrapped.load(self.optim, state_dict, self._check_group)
        self._engine.forget()
        self._outcome = None
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"optim": self.optim, "_options": self._picklable_options()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __repr__(self) -> str:
        ours = [f"{k[5:]}={v!r}" for k, v in self.defaults.items() if k.startswith("larc_")]
        header = f"{type(self).__name__} ({', '.join(ours + self._options.changed())}"
        return f"{header}\n{textwrap.indent(repr(self.optim), '    ')}\n)"


def _with_trust(rule: Rule, trust: Trust) -> Rule:
    if trust.measure is Measure.GRADIENT:  # the decay moves into the gradient, whatever it was
        return rule._replace(trust=trust, decay=Decay.COUPLED)
    return rule._replace(trust=trust)
