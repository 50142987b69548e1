"""The base classes of the public optimizers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Protocol, TypeGuard, TypeVar, overload

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from .. import _options as options
from .._backends.interface import Controls, Family, Rule
from .._checkpoint import state_dicts
from .._options import Group, StepOptions
from .checks import check_members, check_not_flattened
from .engine import Engine, Outcome
from .reading import Reading, Readings
from .work import Work

Loss = TypeVar("Loss")


class InBackward(Protocol):
    """What an optimizer needs to know of `step_in_backward`."""

    @property
    def loss_scale(self) -> Tensor | None: ...

    def hook_new_parameters(self) -> None: ...


class EngineOptimizer(Optimizer, ABC):
    """An optimizer that has step options and an engine."""

    _options: StepOptions
    _has_one_outcome: ClassVar[bool] = True  # rather than one for each group

    def _start(self) -> None:
        """Creates everything that is not pickled."""
        self._engine = Engine()
        self._outcome: Outcome | None = None
        self._monitors: dict[object, bool] = {}  # and whether each samples the next step
        self._in_backward: InBackward | None = None
        self._identity = id(self)  # tells it from a proxy that forwards or copies its attributes
        self._scaling: tuple[Tensor | None, Tensor | None] | None = None

    @property
    def backends_in_use(self) -> tuple[str, ...]:
        """What ran the last step: any of `"cpu"`, `"cuda"` (the fused kernels) and `"torch"`."""
        batches = self._outcome.plan.batches if self._outcome else ()
        return tuple(sorted({batch.executor.name for batch in batches}))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks GradScaler for `grad_scale` and `found_inf`, instead of unscaled gradients."""
        return self._options.fused_unscale

    def _controls(self) -> Controls:
        controls = Controls(
            max_grad_norm=self._options.max_grad_norm,
            skip_nonfinite=self._options.skip_nonfinite,
            observe=any(self._monitors.values()),
        )
        if self._scaling is not None:
            loss_scale, found_inf = self._scaling
            return controls._replace(
                skip_nonfinite=True, loss_scale=loss_scale, found_inf=found_inf
            )
        if self._in_backward is not None and self._in_backward.loss_scale is not None:
            return controls._replace(skip_nonfinite=True, loss_scale=self._in_backward.loss_scale)
        controls = grad_scaler_controls(self, controls)
        if controls.found_inf is not None and self._options.process_group is not None:
            return controls._replace(skip_nonfinite=True)  # GradScaler has seen only this rank
        return controls

    @contextmanager
    def _scaled(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> Iterator[None]:
        """Steps taken inside divide the gradients by the scale, and are skipped on overflow."""
        self._scaling = (loss_scale, found_inf)
        try:
            yield
        finally:
            self._scaling = None

    def _readings(self) -> Readings:
        """The norms of the last step, which was observed."""
        return Readings(Reading(self._outcome) if self._outcome else None)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. A closure is called to make the gradients, and its loss is returned."""
        return self._opaque_step(closure)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _opaque_step(self, closure: Callable[[], Any] | None) -> Any:
        self._outcome = None  # it holds the old plan, whose memory a new one may need
        return self._step(closure)

    @abstractmethod
    def _step(self, closure: Callable[[], Any] | None) -> Any: ...

    @abstractmethod
    def _step_group(self, group: Group, engine: Engine, controls: Controls) -> Outcome:
        """Steps a part of one group, for `step_in_backward`."""

    def _check_steps_apart(self) -> None:
        """Raises if stepping one parameter at a time would not equal stepping them together."""

    def _picklable_options(self) -> StepOptions:
        return replace(self._options, process_group=None)

    def __repr__(self) -> str:
        header, _, groups = super().__repr__().partition("\n")
        return f"{header}{', '.join(self._options.changed())}\n{groups}"


def reports_its_step(optimizer: object) -> TypeGuard[EngineOptimizer]:
    """Whether a loss scaler and a monitor can leave their work to the optimizer's kernels."""
    if not isinstance(optimizer, EngineOptimizer):
        return False
    return optimizer._has_one_outcome and optimizer._identity == id(optimizer)


def is_named(optimizer: object, *class_names: str) -> bool:
    """An isinstance for the classes of libraries that we do not import."""
    return any(cls.__name__ in class_names for cls in type(optimizer).__mro__)


def behind_proxy(optimizer: Any) -> Any:
    """Lightning's wrappers pose as the class that they wrap, and always pass a step on."""
    while is_named(optimizer, "LightningOptimizer", "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def refuse_wrapped(optimizer: Optimizer) -> None:
    if "larc_measure" in optimizer.defaults and not is_named(optimizer, "LARC"):
        raise ValueError("this optimizer is wrapped in a LARC: pass that, which has the ratios")


def grad_scaler_controls(optimizer: Optimizer, controls: Controls) -> Controls:
    """Adds what GradScaler has left on an optimizer that does its own unscaling."""
    found_inf = getattr(optimizer, "found_inf", None)
    if found_inf is None:
        return controls
    return controls._replace(
        loss_scale=getattr(optimizer, "grad_scale", None),
        found_inf=found_inf if isinstance(found_inf, Tensor) else None,  # 0 with no gradients
    )


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class RuleOptimizer(EngineOptimizer):
    """An optimizer that is fully described by a family and by the rule of each group."""

    _family: ClassVar[Family]
    _algorithm: ClassVar[str]  # recorded in checkpoints
    _is_plain_rule: ClassVar[bool]  # LARC may add its ratio to the rule; not inherited

    def __init__(self, params: ParamsT, defaults: Group, step_options: StepOptions) -> None:
        self._options = step_options
        self._start()
        defaults = {
            **defaults,
            "layerwise_rule": self._algorithm,
            "layerwise_format": state_dicts.FORMAT,
        }
        self._check_group(defaults, defaults)
        super().__init__(params, defaults)
        if isinstance(defaults["lr"], Tensor):  # later groups start from it, whatever schedulers do
            defaults["lr"] = defaults["lr"].detach().clone()
        self._watch_checkpoints()

    @abstractmethod
    def _rule(self, group: Group) -> Rule:
        """Reads a group's options, and raises if any is bad."""

    def _import_group(self, saved: Group) -> None:
        """Rewrites, in place, the keys that another library saved a group with."""

    def _check_group(self, group: Group, defaults: Group) -> None:
        options.refuse_unread_trust_coefficient(group, defaults)
        options.learning_rate(group["lr"], may_sync=True)
        self._rule(group)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group, self.defaults)
            check_members([param_group])
            if self._rule(param_group).trust.ratio_pass is not None:
                check_not_flattened([param_group])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        if isinstance(param_group["lr"], Tensor):
            options.unshare_learning_rates(self.param_groups)
        if self._in_backward is not None:
            self._in_backward.hook_new_parameters()

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = evaluate(closure)
        groups = self.param_groups
        work = Work.of(self._family, groups, list(map(self._rule, groups)))
        self._outcome = self._engine.step(work, self.state, self._options, self._controls())
        return loss

    def _step_group(self, group: Group, engine: Engine, controls: Controls) -> Outcome:
        work = Work.of(self._family, [group], [self._rule(group)])
        return engine.step(work, self.state, self._options, controls)

    def _watch_checkpoints(self) -> None:
        state_dicts.export_on_save(self, self._family)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a checkpoint of this algorithm, or raises and changes nothing."""

        def import_group(saved: Group, current: Group) -> None:
            self._import_group(saved)
            state_dicts.fill_missing(saved, current, self.defaults)
            self._check_group(saved, self.defaults)

        state_dicts.load(
            self, state_dict, super().load_state_dict, self._family, self._algorithm, import_group
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_options": self._picklable_options()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        unpickling = "_engine" not in vars(self)  # load_state_dict comes through here too
        super().__setstate__(state)
        self.defaults.pop("differentiable", None)  # torch adds it, and we have no such option
        if unpickling:
            self._start()
            self._watch_checkpoints()
        self._engine.forget()
        self._outcome = None
