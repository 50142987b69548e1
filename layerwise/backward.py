"""Stepping each parameter inside the backward pass."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ._interop import behind_proxy, is_in_nested_backward, mark_stepped
from ._layers import dtensor
from ._layers.params import has_values, params_of
from ._options import Group
from ._scale import loss_scale_of
from ._step.optimizer import SteppedOptimizer, refuse_wrapped, stepper_of
from ._step.stepper import Stepper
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
    optimizer = behind_proxy(optimizer)
    if (stepper := stepper_of(optimizer)) is None:
        raise TypeError(
            f"optimizer must be LARC, LARS, LAMB or our AdamW, not {type(optimizer).__name__}"
        )
    if scaler is not None and not isinstance(scaler, LossScaler):
        raise TypeError(
            f"scaler must be a layerwise.LossScaler, not {type(scaler).__name__}, which decides on "
            "a skip only once it has seen every gradient"
        )
    _refuse_what_needs_every_gradient(optimizer, stepper)
    return BackwardHandle(_Hooks(cast(SteppedOptimizer, optimizer), scaler))


class BackwardHandle:
    """What `step_in_backward` returns. The hooks stay until `remove()`, even if this is dropped."""

    def __init__(self, hooks: _Hooks) -> None:
        self._hooks = hooks

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Backward passes in here only accumulate. The next one outside steps on the sum."""
        self._hooks.pauses += 1
        try:
            yield
        finally:
            self._hooks.pauses -= 1

    def remove(self) -> None:
        """Goes back to ordinary steps."""
        self._hooks.remove()


class _Hooks:
    def __init__(self, optimizer: SteppedOptimizer, scaler: LossScaler | None) -> None:
        for member in optimizer._members:
            member.check_steps_apart()
        self._optimizer, self._stepper = optimizer, optimizer._stepper
        self._scale = loss_scale_of(scaler)
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._places: dict[Tensor, tuple[int, int]] = {}  # group, and position in it
        self._accumulating: dict[Tensor, None] = {}  # an ordered set
        self._stepped_groups: set[int] = set()
        self._swept_pass: int | None = None
        self._lock = threading.RLock()  # each device has a backward thread of its own
        self.pauses = 0
        self.hook(optimizer.param_groups, 0)
        self._stepper.backward_hooks = self

    @property
    def loss_scale(self) -> Tensor | None:
        return None if self._scale is None else self._scale.value

    def hook(self, groups: Sequence[Group], first_number: int) -> None:
        places = {
            param: (number, position)
            for number, group in enumerate(groups, first_number)
            for position, param in enumerate(group["params"])
        }
        if any(map(torch.nn.parameter.is_lazy, places)):
            raise ValueError("a lazy parameter cannot step in backward: run the model once first")
        self._places.update(places)
        for param in [p for p in places if p not in self._handles and has_values(p)]:
            trainable = param.requires_grad  # a frozen one takes no hook, yet it may be thawed
            param.requires_grad_()
            self._handles[param] = param.register_post_accumulate_grad_hook(self._on_gradient)
            param.requires_grad_(trainable)

    def remove(self) -> None:
        if self._stepper.backward_hooks is self:
            self._stepper.backward_hooks = None
        while self._handles:
            self._handles.popitem()[1].remove()
        self._stepper.forget()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, param: Tensor) -> None:
        if is_in_nested_backward():
            raise RuntimeError(
                "inside a reentrant checkpoint, a gradient may not be complete, so a shared weight "
                "would step more than once: pass use_reentrant=False"
            )
        with self._lock:
            if self.pauses:
                self._accumulating[param] = None
                return
            self._step(param)
            if (this_pass := torch._C._current_graph_task_id()) != self._swept_pass:
                self._swept_pass = this_pass
                torch.autograd.Variable._execution_engine.queue_callback(self._sweep)

    def _sweep(self) -> None:
        """Ends a pass: steps the parameters that had a gradient only in the paused ones."""
        with self._lock:
            for param in list(self._accumulating):
                self._step(param)
            while self._stepped_groups:
                member, group = self._optimizer._member_of(self._stepped_groups.pop())
                member.close_step([group])

    def _step(self, param: Tensor) -> None:
        self._accumulating.pop(param, None)
        if param.grad is None or (place := self._place_of(param)) is None:
            return
        _refuse_unreduced(param)
        _wait_for_offload(param)
        self._optimizer._step_param(*place)
        self._stepped_groups.add(place[0])
        if self._scale is not None:
            self._scale.report_overflow(self._stepper.skipped())
            self._scale.report_gradients([param], self._stepper.options.process_group)
        mark_stepped(self._optimizer)
        param.grad = None

    def _place_of(self, param: Tensor) -> tuple[int, int] | None:
        groups = self._optimizer.param_groups
        number, position = self._places.get(param, (len(groups), 0))
        params = groups[number]["params"] if number < len(groups) else ()
        if position >= len(params) or params[position] is not param:  # the groups were edited
            self._places = {}
            self.hook(groups, 0)
        return self._places.get(param)


def _wait_for_offload(param: Tensor) -> None:
    """Up to torch 2.11, FSDP2 calls the hook while its stream is still copying the gradient."""
    is_offloaded = dtensor.is_dtensor(param) and param.device.type != param.device_mesh.device_type
    if is_offloaded and torch.accelerator.is_available():
        torch.accelerator.current_stream().synchronize()


def _refuse_what_needs_every_gradient(optimizer: Optimizer, stepper: Stepper) -> None:
    refuse_wrapped(optimizer)
    options = stepper.options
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
    if stepper.backward_hooks is not None:
        raise ValueError("this optimizer steps in backward already: remove() that handle first")
    if stepper.monitors:
        raise ValueError(
            "a NormMonitor samples step(), which has nothing left to do: close it first"
        )
    for param in params_of(optimizer.param_groups):
        _refuse_unreduced(param)


def _refuse_unreduced(param: Tensor) -> None:
    several_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if several_ranks and not dtensor.is_dtensor(param):
        raise ValueError(
            "in backward, gradients are not yet reduced across ranks, so replicas would drift "
            "apart. Take ordinary steps, or shard the whole model with fully_shard"
        )
