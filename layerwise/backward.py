"""Stepping each parameter inside the backward pass."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ._engine import sharding, takeover
from ._engine.engine import Engine
from ._engine.optimizer import EngineOptimizer, reports_its_step
from .scaler import LossScaler


def step_in_backward(optimizer: Optimizer, *, scaler: LossScaler | None = None) -> BackwardHandle:
    """Steps each parameter as soon as its gradient is complete, and frees that gradient.

    The weights are those of an ordinary step, but the gradients never all exist at once.
    `optimizer.step()` then has nothing to do, and may be left out. Anything that needs every
    gradient first is refused: `max_grad_norm`, `skip_nonfinite`, and data-parallel averaging.

    Args:
        scaler: Its scale is divided out. A tensor that overflows is skipped, the others step, and
            `scaler.update()` backs the scale off.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> handle = layerwise.step_in_backward(layerwise.LAMB(model.parameters()))
        >>> with handle.paused():  # accumulate
        ...     model(torch.ones(4)).sum().backward()
        >>> model(torch.ones(4)).sum().backward()
        >>> model.weight.grad is None
        True
        >>> handle.remove()
    """
    if not reports_its_step(optimizer):
        raise TypeError(
            f"optimizer must be LARC, LARS, LAMB or our AdamW, not {type(optimizer).__name__}"
        )
    if scaler is not None and not isinstance(scaler, LossScaler):
        raise TypeError(
            f"scaler must be a layerwise.LossScaler, not {type(scaler).__name__}, which decides on "
            "a skip only once it has seen every gradient"
        )
    _refuse_what_needs_every_gradient(optimizer)
    return BackwardHandle(optimizer, scaler)


class BackwardHandle:
    """What `step_in_backward` returns. The hooks stay until `remove()`, even if this is dropped."""

    def __init__(self, optimizer: EngineOptimizer, scaler: LossScaler | None) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        self._hooks: dict[Tensor, torch.utils.hooks.RemovableHandle] = {}
        self._engines: dict[Tensor, Engine] = {}
        self._accumulating: dict[Tensor, tuple[int, int]] = {}
        self._pauses = 0
        self._will_sweep = False
        self._lock = threading.RLock()  # each device has a backward thread of its own
        self._hook_new_parameters()
        optimizer._on_new_group = self._hook_new_parameters

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Backward passes in here only accumulate. The next one outside steps on the sum."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def remove(self) -> None:
        """Goes back to ordinary steps."""
        if self._optimizer._on_new_group == self._hook_new_parameters:
            self._optimizer._on_new_group = None
        for hook in self._hooks.values():
            hook.remove()
        self._hooks, self._engines, self._accumulating = {}, {}, {}

    def _hook_new_parameters(self) -> None:
        for number, group in enumerate(self._optimizer.param_groups):
            for position, param in enumerate(group["params"]):
                if param in self._hooks or not (param.is_floating_point() or param.is_complex()):
                    continue
                # A frozen parameter takes no hook, yet it may be thawed later.
                trainable = param.requires_grad
                hook = partial(self._on_gradient, (number, position))
                self._hooks[param] = param.requires_grad_().register_post_accumulate_grad_hook(hook)
                param.requires_grad_(trainable)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, place: tuple[int, int], param: Tensor) -> None:
        with self._lock:
            if self._pauses:
                self._accumulating[param] = place
                self._will_sweep = False
                return
            self._step(place, param)
            if self._accumulating and not self._will_sweep and not _in_nested_backward():
                self._will_sweep = True
                torch.autograd.Variable._execution_engine.queue_callback(self._sweep)

    def _sweep(self) -> None:
        """Steps the parameters that had a gradient only in the paused passes."""
        with self._lock:
            self._will_sweep = False
            for param, place in list(self._accumulating.items()):
                self._step(place, param)

    def _step(self, place: tuple[int, int], param: Tensor) -> None:
        self._accumulating.pop(param, None)
        if param.grad is None:
            return
        _refuse_unreduced(param)
        optimizer, (number, position) = self._optimizer, place
        whole = optimizer.param_groups[number]
        names = whole.get("param_names")
        name = names[position] if names else f"{position} of group {number}"
        group = {**whole, "params": [param], "param_names": [name]}
        controls = optimizer._controls()
        if self._scaler is not None:
            controls = controls._replace(skip_nonfinite=True, loss_scale=self._scaler._scale)
        if param not in self._engines:
            self._engines[param] = Engine()
        outcome = optimizer._outcome = optimizer._step_group(group, self._engines[param], controls)
        if self._scaler is not None:
            self._scaler._overflows.append(outcome.skipped())
        takeover.mark_stepped(optimizer)
        param.grad = None


def _in_nested_backward() -> bool:
    """Reentrant checkpointing runs passes of its own, which end before ours does."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.autograd.function":
        frame = frame.f_back
    return frame is not None


def _refuse_what_needs_every_gradient(optimizer: EngineOptimizer) -> None:
    options = optimizer._options
    for name, is_on, reason in [
        ("max_grad_norm", options.max_grad_norm, "the clip needs the norm of all gradients"),
        ("skip_nonfinite", options.skip_nonfinite, "earlier tensors cannot be stepped back"),
        ("fused_unscale", options.fused_unscale, "GradScaler needs to see all gradients"),
    ]:
        if is_on:
            raise ValueError(
                f"{name} cannot work in backward: {reason}. Leave it out (a LossScaler skips each "
                "tensor that overflows), or take ordinary steps"
            )
    if optimizer._on_new_group is not None:
        raise ValueError("this optimizer steps in backward already: remove() that handle first")
    if optimizer._monitors:
        raise ValueError(
            "a NormMonitor samples step(), which has nothing left to do: close it first"
        )
    optimizer._check_steps_apart()
    for group in optimizer.param_groups:
        for param in group["params"]:
            _refuse_unreduced(param)


def _refuse_unreduced(param: Tensor) -> None:
    several_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if several_ranks and not sharding.is_dtensor(param):
        raise ValueError(
            "in backward, gradients are not yet reduced across ranks, so replicas would drift "
            "apart. Take ordinary steps, or shard the whole model with fully_shard"
        )
