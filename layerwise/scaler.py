"""LossScaler: dynamic loss scaling with no pass of its own and no host sync."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _options as options
from ._checkpoint import undo
from ._interop.proxies import behind_proxy
from ._rules.settings import Controls, moved
from ._step import sharding
from ._step.optimizer import stepper_of
from ._step.stepper import Stepper
from ._step.work import members_of, survey_of

Outputs = TypeVar("Outputs", bound=Tensor | Iterable[Any])

MIN_SCALE = 2.0**-14
MAX_SCALE = 2.0**126  # the reciprocal of anything larger is denormal in float32
PATIENCE = 10  # overflows in a row, at a scale that cannot fall, before a warning


class LossScaler:
    """A replacement for `torch.amp.GradScaler`, with the same methods and checkpoints.

    Our optimizers divide the scale out as they read each gradient, and see an overflow in the norms
    that they take. So `.grad` stays scaled, float16 gradients lose nothing, and the host never
    waits. Any other optimizer gets its gradients unscaled in place, at the cost of one sync.

    Args:
        dynamic: With `False` the scale stays at `init_scale`. Overflowed steps are still skipped.
        min_scale: The scale never falls below this, or below `init_scale` if that is lower.

    Example:
        >>> model = torch.nn.Linear(4, 2).half()
        >>> optimizer, scaler = layerwise.LAMB(model.parameters()), layerwise.LossScaler()
        >>> scaler.scale(model(torch.ones(4).half()).sum()).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> scaler.get_scale()  # 65,536 overflowed, so the step was skipped
        32768.0
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        *,
        dynamic: bool = True,
        min_scale: float = MIN_SCALE,
    ) -> None:
        self._dynamic = options.flag("dynamic", dynamic)
        init_scale = _valid_scale("init_scale", init_scale)
        self._floor = min(_valid_scale("min_scale", min_scale), init_scale)
        self._scale = torch.tensor(init_scale, dtype=torch.float32, device="cpu")
        self._good_steps = torch.zeros_like(self._scale, dtype=torch.int32)
        self._stuck_steps = self._stuck_steps_on_host = torch.zeros_like(self._good_steps)
        self._has_warned = False
        self._configure(growth_factor, backoff_factor, growth_interval)
        # Since the last update(), by the id of the optimizer:
        self._unscaled: dict[int, Tensor] = {}  # whether it had overflowed
        self._stepped: set[int] = set()
        self._overflows: list[Tensor] = []
        self._surveyors: WeakKeyDictionary[Optimizer, Stepper] = WeakKeyDictionary()

    def _configure(self, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        if not 1 < options.number("growth_factor", growth_factor) < torch.inf:
            raise ValueError(f"growth_factor must be greater than 1, not {growth_factor}")
        if not 0 < options.number("backoff_factor", backoff_factor) < 1:
            raise ValueError(f"backoff_factor must be between 0 and 1, not {backoff_factor}")
        self._growth_interval = options.count("growth_interval", growth_interval, least=1)
        self._growth_factor, self._backoff_factor = float(growth_factor), float(backoff_factor)

    def scale(self, outputs: Outputs) -> Outputs:
        """Multiplies a tensor, or each tensor in a list or tuple, by the scale."""
        if isinstance(outputs, Tensor):
            if self._scale.is_cpu and not outputs.is_cpu:
                self._scale = moved(self._scale, outputs.device)
                self._good_steps = moved(self._good_steps, outputs.device)
                self._stuck_steps = moved(self._stuck_steps, outputs.device)
                if outputs.is_cuda:
                    self._stuck_steps_on_host = self._stuck_steps_on_host.pin_memory()
            return cast(Outputs, outputs * moved(self._scale, outputs.device))
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise TypeError(f"outputs must be tensors, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return cast(Outputs, type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled)

    @torch.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the gradients by the scale, in place, for code that reads them before the step.

        To clip them, `max_grad_norm` is quicker.
        """
        if id(optimizer) in self._unscaled or id(optimizer) in self._stepped:
            raise RuntimeError("unscale_() comes at most once between updates, and before step()")
        groups = optimizer.param_groups
        gradients = [param.grad for param in members_of(groups) if param.grad is not None]
        if any(gradient.dtype is torch.float16 for gradient in gradients):
            warnings.warn(
                "float16 gradients are being unscaled in place, where the smallest become zero. "
                "A layerwise optimizer, with max_grad_norm in place of unscale_(), loses none",
                stacklevel=3,
            )
        inner = behind_proxy(optimizer)
        stepper = stepper_of(inner) or self._surveyors.setdefault(inner, Stepper())
        controls = Controls(skip_nonfinite=True, loss_scale=self._scale)
        overflowed = stepper.survey(survey_of(groups), controls).skipped()
        _multiply(sharding.locals_of(gradients), self._scale.reciprocal())
        self._unscaled[id(optimizer)] = overflowed
        self._overflows.append(overflowed)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Steps on the unscaled gradients, unless any holds inf or NaN."""
        if id(optimizer) in self._stepped:
            raise RuntimeError("step() has been called on this optimizer since the last update()")
        overflowed = self._unscaled.get(id(optimizer))
        if stepper := stepper_of(behind_proxy(optimizer)):
            if stepper.backward_hooks and stepper.backward_hooks.loss_scale is not self._scale:
                raise ValueError(
                    "this optimizer has stepped in backward, on gradients that were still scaled: "
                    "pass this scaler to step_in_backward()"
                )
            with stepper.scaled(self._scale if overflowed is None else None, overflowed):
                result = optimizer.step(*args, **kwargs)
            self._overflows.append(stepper.outcomes[0].skipped())
        else:
            if any(map(callable, (*args[:1], kwargs.get("closure")))):
                raise ValueError(
                    f"a closure would give {type(optimizer).__name__} scaled gradients: call "
                    "backward() before step(), or wrap the optimizer in LARC"
                )
            if overflowed is None:
                self.unscale_(optimizer)
            result = None if self._unscaled[id(optimizer)] else optimizer.step(*args, **kwargs)
        self._stepped.add(id(optimizer))
        return result

    @torch.no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Backs the scale off after an overflow, or grows it after `growth_interval` good steps."""
        if isinstance(new_scale, Tensor):
            self._scale.copy_(new_scale.reshape(())).clamp_(min=self._floor)
        elif new_scale is not None:
            self._scale.fill_(max(_valid_scale("new_scale", new_scale), self._floor))
        elif not self._overflows:
            raise RuntimeError("update() follows step(), and there has been none since the last")
        else:
            self._adapt(torch.stack([moved(o, self._scale.device) for o in self._overflows]).any())
        self._unscaled, self._stepped, self._overflows = {}, set(), []
        if self._stuck_steps.is_cuda:  # it arrives in time for some later update
            self._stuck_steps_on_host.copy_(self._stuck_steps, non_blocking=True)
        self._warn_if_stuck(int(self._stuck_steps_on_host))

    def _adapt(self, overflowed: Tensor) -> None:
        """Works in place, so that a CUDA graph can replay it."""
        is_stuck = overflowed & (self._scale <= self._floor) if self._dynamic else overflowed
        self._stuck_steps.add_(1).mul_(is_stuck)
        if self._dynamic:
            good_steps = torch.where(overflowed, 0, self._good_steps + 1)
            is_due, grown = good_steps >= self._growth_interval, self._scale * self._growth_factor
            scale = torch.where(is_due & (grown <= MAX_SCALE), grown, self._scale)
            backed_off = (scale * self._backoff_factor).clamp(min=self._floor)
            self._scale.copy_(torch.where(overflowed, backed_off, scale))
            self._good_steps.copy_(torch.where(is_due, 0, good_steps))

    def _warn_if_stuck(self, stuck_steps: int) -> None:
        had_warned, self._has_warned = self._has_warned, stuck_steps >= PATIENCE
        if self._has_warned and not had_warned:
            warn_of_stuck_scale()

    def get_scale(self) -> float:
        """The current scale. This waits for the device."""
        self._warn_if_stuck(int(self._stuck_steps_on_host.copy_(self._stuck_steps)))
        return float(self._scale)

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": int(self._good_steps),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a checkpoint of this class or of `GradScaler`."""
        settings = ("growth_factor", "backoff_factor", "growth_interval")
        if missing := {"scale", *settings, "_growth_tracker"} - state_dict.keys():
            raise ValueError(
                f"this is not a checkpoint of an enabled loss scaler: it lacks {sorted(missing)}"
            )
        scale = max(options.non_negative("scale", state_dict["scale"]), self._floor)
        good_steps = options.count("_growth_tracker", state_dict["_growth_tracker"], least=0)

        def load() -> None:
            self._configure(*(state_dict[key] for key in settings))
            self._scale.fill_(_valid_scale("scale", scale))
            self._good_steps.fill_(good_steps)

        undo.all_or_nothing(self, load, overwritten=(self._scale, self._good_steps))

    def __getstate__(self) -> dict[str, Any]:
        return {"dynamic": self._dynamic, "min_scale": self._floor, **self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        floor = state.get("min_scale", MIN_SCALE)
        LossScaler.__init__(self, floor, dynamic=state["dynamic"], min_scale=floor)
        self.load_state_dict(state)


class InBackward:
    """A scaler's part in `step_in_backward`, where each parameter has a verdict of its own."""

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler

    @property
    def loss_scale(self) -> Tensor:
        return self._scaler._scale

    def report(self, overflowed: Tensor) -> None:
        self._scaler._overflows.append(overflowed)


def warn_of_stuck_scale() -> None:
    warnings.warn(
        f"{PATIENCE} steps in a row have overflowed and been skipped, and the loss scale is at its "
        "floor. Look for inf or NaN in the loss, the data and the weights, or lower the floor",
        stacklevel=3,
    )


def _multiply(gradients: list[Tensor], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for gradient in gradients:
        values = gradient._values() if gradient.is_sparse else gradient
        if values.element_size() == 2:  # in place, a GPU would round the factor to 16 bits first
            values.copy_(values.float() * moved(factor, values.device))
        else:
            by_device.setdefault(values.device, []).append(values)
    for device, group in by_device.items():
        torch._foreach_mul_(group, moved(factor, device))


def _valid_scale(name: str, value: object) -> float:
    scale = options.positive(name, value)
    if not 1 / MAX_SCALE <= scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite and normal in float32, not {scale}")
    return scale
