"""In place of `apex.fp16_utils.FP16_Optimizer`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _options as options
from .._checkpoint import undo
from .._checkpoint.state_dicts import with_plain_options
from .._interop import mark_stepped, master_weights
from .._options import Group
from .._rules import algorithms
from .._rules.precision import REMAINDER_DTYPES, join_weight
from .._rules.rule import REMAINDER_KEY
from .._rules.settings import Controls
from .._scale import MAX_SCALE, MIN_SCALE, LossScale
from .._step import changes
from .._step.snapshot import copy_each
from .._step.stepper import Stepper
from .._step.table import survey_of

_DYNAMIC_LOSS_ARGS: dict[str, Any] = {
    "init_scale": 2.0**16,
    "scale_factor": 2.0,
    "scale_window": 2000,
    "min_loss_scale": None,
    "max_loss_scale": 2.0**24,
}


# Version 0.2.0 pickled this class with its stepper, which names these modules by their paths then.
sys.modules["layerwise._rules.rescale"] = algorithms
sys.modules["layerwise._step.group_cache"] = changes


class _Scale(LossScale):
    """The loss scale under apex's names. It stays on the host, as `overflow` does."""

    def __init__(self, value: float = 1.0, good_steps: int = 0, **dynamic_loss_args: Any) -> None:
        self.args = args = _DYNAMIC_LOSS_ARGS | dynamic_loss_args
        self.first_value = min(args["init_scale"], args["max_loss_scale"])
        floor = args["min_loss_scale"] or min(MIN_SCALE, self.first_value)
        super().__init__(value, floor, dynamic=True, dtype=torch.float64)
        self.good_steps.fill_(good_steps)
        self.growth_factor, self.backoff_factor = args["scale_factor"], 1 / args["scale_factor"]
        self.growth_interval = args["scale_window"]
        self.growth_limit = min(args["max_loss_scale"], MAX_SCALE)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.args, "value": float(self.value), "good_steps": int(self.good_steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Scale.__init__(self, **state)

    @classmethod
    def from_checkpoint(cls, saved: Any) -> _Scale:
        if isinstance(saved, Mapping):
            return cls(**saved)
        found = _DYNAMIC_LOSS_ARGS | vars(saved)  # apex pickled its scaler, of either generation
        return cls(
            value=found.get("_loss_scale", found.get("cur_scale")),
            good_steps=found.get("_unskipped", 0),
            scale_factor=found["scale_factor"],
            scale_window=found.get("_scale_seq_len", found["scale_window"]),
            min_loss_scale=found.get("_min_loss_scale"),
            max_loss_scale=found.get("_max_loss_scale", float("inf")),
        )


class FP16_Optimizer:
    """Steps an optimizer on float32 copies of its 16-bit weights, with loss scaling.

    Call `optimizer.backward(loss)` in place of `loss.backward()`, and give schedulers
    `optimizer.optimizer`. New code needs none of this: see `layerwise.LossScaler`.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(init_optimizer, Optimizer):
            raise TypeError(f"init_optimizer must be an Optimizer, not {init_optimizer!r}")
        known = list(_DYNAMIC_LOSS_ARGS)
        if unknown := set(dynamic_loss_args or ()) - set(known):
            raise ValueError(f"dynamic_loss_args takes {known}, not {sorted(unknown)}")
        self.optimizer = init_optimizer
        self.dynamic_loss_scale = bool(dynamic_loss_scale)
        self.verbose = verbose
        self.overflow = False
        self._scale = _Scale(**options.plain(dynamic_loss_args or {}))
        self.loss_scale = self._scale.first_value if dynamic_loss_scale else static_loss_scale
        self._stepper = Stepper()
        # The scales that the gradients of the 16-bit and of the other weights carry now.
        self._carried: tuple[float, float] | None = None
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        self._adopt_new_groups()

    def __getstate__(self) -> dict[str, Any]:
        """The stepper is only a cache, and holds addresses."""
        return {key: value for key, value in vars(self).items() if key != "_stepper"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stepper=Stepper())

    def _adopt_new_groups(self) -> None:
        for group in self.param_groups[len(self.fp16_groups) :]:
            self._make_masters(group["params"])

    def _make_masters(self, params: list[Tensor]) -> None:
        halves, masters, others = [], [], []
        for position, param in enumerate(params):
            if param.requires_grad and param.dtype in REMAINDER_DTYPES:
                params[position] = self._master_of(param)
                halves.append(param)
                masters.append(params[position])
            else:
                others.append(param)
        self.fp16_groups.append(halves)
        self.fp32_from_fp16_groups.append(masters)
        self.fp32_from_fp32_groups.append(others)

    def _master_of(self, param: Tensor) -> Tensor:
        state = self.state.pop(param, {})
        remainder = state.pop(REMAINDER_KEY, None)
        master = join_weight(param.detach(), remainder).requires_grad_()
        if state:
            self.state[master] = {
                key: value.float() if getattr(value, "dtype", None) in REMAINDER_DTYPES else value
                for key, value in state.items()
            }
        return master

    @property
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[Group]) -> None:
        self.optimizer.param_groups = value

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def loss_scale(self) -> float:
        return float(self._scale.value)

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._scale.value.fill_(options.positive("loss_scale", value))

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        stepped = (param for group in self.param_groups for param in group["params"])
        for param in (*stepped, *(half for half, _ in master_weights(self))):
            if set_grads_to_None:
                param.grad = None
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()
        self._carried = None

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        self._adopt_new_groups()
        if self._carried is not None:  # gradients that are still there must match the new ones
            for groups, carried in zip(
                (self.fp16_groups, self.fp32_from_fp32_groups), self._carried, strict=True
            ):
                _multiply_gradients(groups, self.loss_scale / carried)
        self._carried = (self.loss_scale, self.loss_scale)
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    @torch.no_grad()
    def update_master_grads(self) -> None:
        """Gives the masters unscaled gradients, sets `overflow`, and adapts a dynamic scale."""
        half_scale, other_scale = self._carried or (self.loss_scale, self.loss_scale)
        for half, master in master_weights(self):
            master.grad = None if half.grad is None else half.grad.to(torch.float32, copy=True)
        _multiply_gradients(self.fp32_from_fp16_groups, 1 / half_scale)
        _multiply_gradients(self.fp32_from_fp32_groups, 1 / other_scale)
        self._carried = (half_scale, 1.0)
        work, controls = survey_of(self.param_groups), Controls(skip_nonfinite=True)
        self.overflow = bool(self._stepper.survey(work, controls).skipped())
        self._scale.dynamic = self.dynamic_loss_scale
        self._scale.report_overflow(torch.tensor(self.overflow, device="cpu"))
        self._scale.adapt()
        self._scale.warn_if_stuck()

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients of each group, or `None` after an overflow."""
        if self.overflow:
            self.maybe_print("Gradient overflow: there are no valid gradients to inspect")
            return None
        gradients = ([param.grad for param in group["params"]] for group in self.param_groups)
        return [[None if grad is None else grad.detach() for grad in group] for group in gradients]

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    def clip_master_grads(self, max_norm: float, norm_type: float | str = 2) -> Tensor | int:
        """Returns the norm before clipping, or −1 after an overflow."""
        if self.overflow:
            return -1
        params = [param for group in self.param_groups for param in group["params"]]
        return torch.nn.utils.clip_grad_norm_(params, max_norm, float(norm_type))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps, unless the gradients overflowed. A closure must call this object's `backward`."""
        if closure is not None:
            try:
                return self.optimizer.step(lambda: self._evaluate(closure))
            finally:
                self._copy_masters_to_model()
        if self.overflow:
            mark_stepped(self.optimizer)
            self.maybe_print(
                f"Gradient overflow: skipping the step. The loss scale is {self.loss_scale}"
            )
            return None
        result = self.optimizer.step()
        self._copy_masters_to_model()
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """Repeats the closure at ever smaller scales, until its gradients are finite."""
        self._copy_masters_to_model()  # a line search has moved them
        while True:
            scale, loss = self.loss_scale, closure()
            if not self.overflow:
                return loss
            if self.loss_scale >= scale:
                raise FloatingPointError(
                    f"the closure's gradients hold inf or NaN at loss scale {scale}, which cannot "
                    "be lowered further"
                )

    def _copy_masters_to_model(self) -> None:
        pairs = master_weights(self)
        copy_each([half for half, _ in pairs], [master for _, master in pairs])

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": options.plain(self._scale.__getstate__()),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": with_plain_options(self.optimizer.state_dict()),
            "fp32_from_fp16": [[m.detach() for m in group] for group in self.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._adopt_new_groups()
        if missing := self.state_dict().keys() - state_dict.keys():
            raise ValueError(
                f"this is not an FP16_Optimizer checkpoint: it lacks {sorted(missing)}"
            )
        saved = [master for group in state_dict["fp32_from_fp16"] for master in group]
        masters = [master for _, master in master_weights(self)]
        if [master.shape for master in saved] != [master.shape for master in masters]:
            raise ValueError(
                "the checkpoint's master weights do not fit this model's 16-bit weights"
            )
        scale = _Scale.from_checkpoint(state_dict["loss_scaler"])
        if state_dict["dynamic_loss_scale"]:
            scale.value.clamp_(min=scale.floor)

        def load() -> None:
            self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
            self._scale, self.overflow = scale, state_dict["overflow"]
            self.dynamic_loss_scale = state_dict["dynamic_loss_scale"]
            for master, value in zip(masters, saved, strict=True):
                master.detach().copy_(value.detach())
            self._copy_masters_to_model()

        weights = [weight for pair in master_weights(self) for weight in pair]
        undo.all_or_nothing(self, load, [*weights, *undo.at_risk(self.optimizer)])


@torch.no_grad()
def _multiply_gradients(groups: list[list[Tensor]], factor: float) -> None:
    gradients = [param.grad for group in groups for param in group if param.grad is not None]
    if gradients and factor != 1:
        torch._foreach_mul_(gradients, factor)
