"""NormMonitor: every layer's norms and trust ratio."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from . import _options as options
from ._interop.callers import is_dummy_step
from ._interop.proxies import innermost, master_weights
from ._monitor.probes import Arguments, OwnProbe, Probe, StockProbe
from ._monitor.sample import Sample
from ._monitor.sinks import Sink, as_callable
from ._monitor.table import Table
from ._step.members import check_not_flattened
from ._step.optimizer import refuse_wrapped, stepper_of
from ._step.work import members_of

_logger = logging.getLogger("layerwise")


class NormMonitor:
    """Logs each tensor's weight, gradient and update norm, trust ratio and learning rate.

    Our optimizers take these inside their kernels. Any other pays for a copy of the weights on
    sampled steps, and has a ratio of 1. Training is bit-identical with and without a monitor. In a
    distributed run, make one on every rank: rank 0 writes.

    Args:
        sink: A function of `(step, metrics)`, a path to append JSON Lines to, or an object with
            `add_scalar`. From a GPU, a sample may arrive some steps late, to avoid a sync.
        every: Sample when `start_step` plus the number of steps taken is a multiple of this.
        model: Gives the names. Otherwise they are the groups' `param_names`, or positions.

    Attributes:
        first_nonfinite: The first sampled step with inf or NaN in a weight or a gradient, and the
            names of those tensors. None until then.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = layerwise.LAMB(model.parameters())
        >>> def show(step, metrics):
        ...     print(step, round(metrics["grad_norm/bias"], 3))
        >>> with layerwise.NormMonitor(optimizer, show, every=1, model=model):
        ...     model(torch.ones(4)).sum().backward()
        ...     optimizer.step()
        1 1.414
    """

    def __init__(
        self,
        optimizer: Optimizer,
        sink: Sink,
        *,
        every: int = 100,
        model: nn.Module | None = None,
        start_step: int = 0,
    ) -> None:
        self._every = options.count("every", every, least=1)
        self._step = options.count("start_step", start_step, least=0)
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._copies = master_weights(optimizer)
        self._optimizer, self._process_group = innermost(optimizer)
        if not isinstance(self._optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, not {type(self._optimizer).__name__}"
            )
        refuse_wrapped(self._optimizer)
        check_not_flattened(self._optimizer.param_groups)
        self._writes = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        self._sink = sink
        self._deliver = as_callable(sink, self._writes)
        stepper = stepper_of(self._optimizer)
        self._probe: Probe = OwnProbe(stepper) if stepper else StockProbe(self._optimizer)
        self._process_group = self._process_group or self._probe.stepper.options.process_group
        self._known_names: tuple[list[int], dict[int, str]] = ([], {})
        self._pending: deque[Sample] = deque()
        self._in_step = self._sampling = False
        self.first_nonfinite: tuple[int, list[str]] | None = None
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._before_step),
            self._optimizer.register_step_post_hook(self._after_step),
        ]

    def flush(self) -> None:
        """Waits for the samples that are still on a device, and delivers them."""
        self._drain(wait=True)
        if self._writes and callable(flush := getattr(self._sink, "flush", None)):
            flush()

    def close(self) -> None:
        """Flushes, and stops monitoring. A sink that was passed in stays open."""
        for hook in self._hooks:
            hook.remove()
        self._probe.close()
        self.flush()

    def __enter__(self) -> NormMonitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        self._probe.disarm()  # in case the last step raised
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        self._in_step = not (is_captured or is_dummy_step(self._optimizer))  # neither is taken
        self._sampling = self._in_step and (self._step + 1) % self._every == 0
        return self._probe.arm((args, kwargs)) if self._sampling else (args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, *_: object) -> None:
        if not self._in_step:  # hooks fire twice when a subclass's step calls its parent's
            return
        self._in_step = False
        self._step += 1
        if self._sampling:
            self._take_sample()
        # Ranks that each hold some of the layers must all meet at the same step.
        self._drain(wait=self._process_group is not None)

    def _take_sample(self) -> None:
        groups = self._optimizer.param_groups
        readings = self._probe.read()
        self._probe.disarm()
        idle = self._probe.read_idle(groups, readings)
        self._pending.append(Sample(self._step, self._names(members_of(groups)), readings, idle))

    def _names(self, params: list[torch.Tensor]) -> dict[int, str]:
        ids = list(map(id, params))
        if ids != self._known_names[0]:
            rank = f"rank{dist.get_rank()}." if self._process_group else ""
            given = (
                {id(p): n for n, p in self._model.named_parameters()}
                if self._model is not None
                else {}
            )
            given |= {id(copy): given[id(p)] for p, copy in self._copies if id(p) in given}
            names: dict[int, str] = {}
            for group in self._optimizer.param_groups:
                for param, name in zip(group["params"], group.get("param_names", ()), strict=False):
                    given.setdefault(id(param), name)
            taken = set()
            for position, param_id in enumerate(ids):
                name = given.get(param_id, f"{rank}{position}")
                names[param_id] = f"{name}#{position}" if name in taken else name
                taken.add(name)
            self._known_names = (ids, names)
        return self._known_names[1]

    def _drain(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0].has_arrived()):
            sample = self._pending.popleft()
            table = sample.table()
            if self._process_group is not None:
                shares = [table] * dist.get_world_size(self._process_group)
                dist.all_gather_object(shares, table, group=self._process_group)
                table = Table.joined(shares)
            self._note_nonfinite(sample.step, table)
            metrics = table.metrics()
            try:
                self._deliver(sample.step, metrics)
            except Exception as error:  # a logger's bad day must not end a run
                message = f"NormMonitor's sink failed, and a sample is lost: {error!r}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _note_nonfinite(self, step: int, table: Table) -> None:
        if self.first_nonfinite is None and (names := table.nonfinite()):
            self.first_nonfinite = (step, names)
            if self._writes:
                more = f" and {len(names) - 5} more" if len(names) > 5 else ""
                _logger.warning("step %d has inf or NaN in %s%s", step, names[:5], more)
