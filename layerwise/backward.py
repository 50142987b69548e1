"""Stepping each parameter inside the backward pass."""

from __future__ import annotations

import inspect
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ._engine import checks, sharding, takeover
from ._engine.engine import Engine
from ._engine.optimizer import EngineOptimizer, behind_proxy, refuse_wrapped, reports_its_step
from ._options import Group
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
        self._hooks = _Hooks(optimizer, scaler)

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
    def __init__(self, optimizer: EngineOptimizer, scaler: LossScaler | None) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        self._handles: dict[Tensor, RemovableHandle] = {}
        self._places: dict[Tensor, tuple[int, int]] = {}  # group, and position in it
        self._engines: defaultdict[Tensor, Engine] = defaultdict(Engine)
        self._accumulating: dict[Tensor, None] = {}  # an ordered set
        self._will_sweep = False
        self._lock = threading.RLock()  # each device has a backward thread of its own
        self.pauses = 0
        self.hook_new_parameters()
        optimizer._in_backward = self

    @property
    def loss_scale(self) -> Tensor | None:
        return None if self._scaler is None else self._scaler._scale

    def hook_new_parameters(self) -> None:
        self._places = {
            param: (number, position)
            for number, group in enumerate(self._optimizer.param_groups)
            for position, param in enumerate(group["params"])
        }
        if any(map(torch.nn.parameter.is_lazy, self._places)):
            raise ValueError("a lazy parameter cannot step in backward: run the model once first")
        for param in filter(checks.has_values, self._places.keys() - self._handles.keys()):
            trainable = param.requires_grad  # a frozen one takes no hook, yet it may be thawed
            param.requires_grad_()
            self._handles[param] = param.register_post_accumulate_grad_hook(self._on_gradient)
            param.requires_grad_(trainable)

    def remove(self) -> None:
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None
        while self._handles:
            self._handles.popitem()[1].remove()
        self._engines.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, param: Tensor) -> None:
        _refuse_nested_backward()
        with self._lock:
            if self.pauses:
                self._accumulating[param] = None
                self._will_sweep = False
                return
            self._step(param)
            if self._accumulating and not self._will_sweep:
                self._will_sweep = True
                torch.autograd.Variable._execution_engine.queue_callback(self._sweep)

    def _sweep(self) -> None:
        """Steps the parameters that had a gradient only in the paused passes."""
        with self._lock:
            self._will_sweep = False
            for param in list(self._accumulating):
                self._step(param)

    def _step(self, param: Tensor) -> None:
        self._accumulating.pop(param, None)
        if param.grad is None or (group := self._group_of(param)) is None:
            return
        _refuse_unreduced(param)
        optimizer = self._optimizer
        outcome = optimizer._step_group(group, self._engines[param], optimizer._controls())
        optimizer._outcome = outcome
        if self._scaler is not None:
            self._scaler._overflows.append(outcome.skipped())
        takeover.mark_stepped(optimizer)
        param.grad = None

    def _group_of(self, param: Tensor) -> Group | None:
        """The parameter's group, narrowed to it alone."""
        groups = self._optimizer.param_groups
        number, position = self._places.get(param, (len(groups), 0))
        members = groups[number]["params"] if number < len(groups) else ()
        if position >= len(members) or members[position] is not param:  # the groups were edited
            self.hook_new_parameters()
            return self._group_of(param) if param in self._places else None
        names = groups[number].get("param_names")
        name = names[position] if names else f"{position} of group {number}"
        return {**groups[number], "params": [param], "param_names": [name]}


def _refuse_nested_backward() -> None:
    """Looks up the stack for a backward pass that was started by another's Function."""
    frame, in_a_pass = inspect.currentframe(), False
    while frame is not None:
        module = frame.f_globals.get("__name__")
        in_a_pass |= module == "torch.autograd"
        if in_a_pass and module == "torch.autograd.function":
            raise RuntimeError(
                "inside a reentrant checkpoint, a gradient may not be complete, so a shared weight "
                "would step more than once: pass use_reentrant=False"
            )
        frame = frame.f_back


def _refuse_what_needs_every_gradient(optimizer: EngineOptimizer) -> None:
    refuse_wrapped(optimizer)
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
    if optimizer._in_backward is not None:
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
