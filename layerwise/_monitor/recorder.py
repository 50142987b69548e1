"""Follows the steps of some optimizers, and decides what is read of each."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._interop import (
    innermost,
    is_dummy_step,
    is_in_pipeline_stage,
    loss_scale_of_step,
    master_weights,
    runs_step_hooks,
)
from .._layers.dtensor import local
from .._layers.params import naming, params_of
from .._layers.pieces import ModelTensor, is_flattened
from .._step.optimizer import refuse_wrapped
from .drift import Drift, row_variances
from .metrics import MicroBatch, Reporter, Sample, gathered
from .probes import Arguments, Probe, probe_for
from .record import Copy, Extras, Key, Record, joined, unique
from .sinks import Sink

# The copies that wait on the device are sent on when they reach either limit.
MAX_COPIES, MAX_COPY_BYTES = 64, 2**22


class Recorder:
    """A step ends once every optimizer has stepped, or when one steps again.

    If `is_driven`, a framework does the counting: it sets `step`, and calls `end_step`.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        sink: Sink,
        every: int,
        model: nn.Module | None,
        start_step: int | None,
        *,
        process_group: Any = None,
        is_driven: bool = False,
    ) -> None:
        self.step = start_step or 0  # how many have ended
        self._start_step, self._has_begun = start_step, False
        self._every, self._is_driven = every, is_driven
        self._next_sample = self._multiple_after(self.step)
        self._probes, self._process_group = _probes_for(optimizers, process_group)
        self._masters = [pair for each in optimizers for pair in master_weights(each)]
        prefix = f"rank{dist.get_rank()}." if self._process_group else ""
        self._namer = Namer(model, optimizers, self._masters, prefix)
        self.reporter = Reporter(sink, self._process_group)
        self._stepped: dict[Probe, list[Copy]] = {}  # in this step
        self._unfinished: list[Copy] = []  # ZeRO makes several calls for one step
        self._copies: list[tuple[int, Copy]] = []
        self._copy_bytes = 0
        self._micro_batch: MicroBatch | None = None
        self._extras: Extras = {}  # for this step's sample
        self._losses: list[Tensor] = []  # since the last sample
        self._drift = Drift()
        self._row_variances: list[Tensor] = []
        self._hooks = []
        for probe in self._probes:
            probe.stepper.monitors.add(probe)
            self._hooks += [
                probe.optimizer.register_step_pre_hook(partial(self._before_step, probe)),
                probe.optimizer.register_step_post_hook(partial(self._after_step, probe)),
            ]

    def record_loss(self, loss: Tensor | float) -> None:
        if not isinstance(loss, Tensor | Real):
            raise TypeError(f"loss must be a tensor or a number, not {type(loss).__name__}")
        loss = local(loss) if isinstance(loss, Tensor) else torch.tensor(float(loss), device="cpu")
        if loss.numel() != 1:
            raise ValueError(f"loss has shape {tuple(loss.shape)}: pass its mean")
        if self._hooks and not _is_captured():
            self._losses.append(loss.detach().to(torch.float32, copy=True))
            if len(self._losses) >= MAX_COPIES:
                self._losses = [joined(self._losses)]

    def record_micro_batch(self, size: int, batch_size: int, loss_factor: float) -> None:
        if self._masters:
            raise ValueError(
                "FP16_Optimizer steps copies of the weights, which have no gradients during "
                "accumulation, so the noise scale cannot be taken: use LossScaler in its place"
            )
        if _is_captured() or not self._hooks:
            return
        self.end_step()  # if a scaler has skipped one of the optimizers, the last is still open
        if not (self._is_sampling or (self._start_step is None and not self._has_begun)):
            return
        squares = [each for p in self._probes if (each := p.gradient_square()) is not None]
        if not squares:
            raise RuntimeError(
                "record_micro_batch() found no gradients: call it after the first backward(). "
                "Under fully_shard, leave gradient sync on, and count all ranks' examples in size"
            )
        self._micro_batch = MicroBatch(size, batch_size, loss_factor)
        self._extras["micro-batch"] = squares

    def end_step(self) -> None:
        """Does nothing unless an optimizer has stepped."""
        if not self._stepped:
            return
        is_sampled, stepped, self._stepped = self._is_sampling, self._stepped, {}
        self.step += 1
        if is_sampled:
            self._next_sample = self._multiple_after(self.step)
            self._send_sample(stepped)
        elif len(self._copies) >= MAX_COPIES or self._copy_bytes >= MAX_COPY_BYTES:
            self._send(self._tensors)
        self._micro_batch, self._extras = None, {}
        # Ranks that each hold some of the layers must all meet at the same step.
        self.reporter.drain(wait=is_sampled and self._process_group is not None)

    def flush(self) -> None:
        if self._copies and not self._stepped:  # the copies of one step must stay together
            self._send(self._tensors)
        self.reporter.drain(wait=True)
        self.reporter.outlet.flush()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.end_step()
        for probe in self._probes:
            probe.reset()
            probe.stepper.monitors.discard(probe)
        self.flush()
        self.reporter.finish(self.step)

    @property
    def _is_sampling(self) -> bool:
        return self.step + 1 >= self._next_sample  # a framework may count a step that it skips

    @property
    def _tensors(self) -> list[ModelTensor]:
        return [tensor for probe in self._probes for tensor in probe.tensors()]

    def _multiple_after(self, step: int) -> int:
        return (step // self._every + 1) * self._every

    def _begin(self) -> None:
        """Waits for the first step, since a checkpoint may be loaded until then."""
        params = [param for probe in self._probes for param in params_of(probe.groups)]
        if self._process_group is None and is_in_pipeline_stage(params):
            raise ValueError(
                "this rank holds one stage of a pipeline, and the monitor would log only rank 0's: "
                "give NormMonitor the process_group of the stages, on each of their ranks"
            )
        for probe in self._probes:
            for param in filter(is_flattened, params_of(probe.groups)):
                with naming(probe.groups, param):
                    probe.stepper.shards.check_known(param)
        is_new = self._start_step == 0
        if self._start_step is None:
            counts = [probe.steps_taken() for probe in self._probes]
            self.step = self._steps_before(counts)
            self._next_sample = self._multiple_after(self.step)
            is_new = self.step == 0 and None not in counts
        self.reporter.sees_the_start = is_new
        self._drift = Drift(tensors := self._tensors)
        self._row_variances = row_variances(tensors) if is_new else []

    def _steps_before(self, counts: list[int | None]) -> int:
        step = max(count or 0 for count in counts)
        if not step and None in counts and (file := self.reporter.outlet.file):
            # Only rank 0 reads the log. Rounded like this, all ranks still sample together.
            step = self._multiple_after(file.last_step() - 1)
        return step if self._process_group is None else max(gathered(step, self._process_group))

    def _send_sample(self, stepped: dict[Probe, list[Copy]]) -> None:
        tensors = self._tensors
        copies = (copy for each in stepped.values() for copy in each)
        keys = {key for copy in copies for key in copy.stepped_ids()}
        read = {id(tensor.param) for tensor in tensors if tensor.key in keys}
        for probe in self._probes:
            self._copies += [(self.step, copy) for copy in probe.idle_weights(read)]
        names, (drifting, drifts) = self._namer.names(tensors), self._drift.squares(tensors)
        extras = {"loss": self._losses, "drift": drifts, "rows": self._row_variances}
        self._losses, self._row_variances = [], []
        micro_batch = self._micro_batch if len(stepped) == len(self._probes) else None
        optimizers = [probe.description() for probe in self._probes]
        sample = Sample(self.step, [names[key] for key in drifting], micro_batch, optimizers)
        self._send(tensors, sample, self._extras | extras)

    def _send(
        self, tensors: list[ModelTensor], sample: Sample | None = None, extras: Extras | None = None
    ) -> None:
        if self._copies:
            record = Record(self._copies, self._namer.names(tensors), extras or {})
            self.reporter.pending.append((record, sample))
            self._copies, self._copy_bytes = [], 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(
        self, probe: Probe, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        probe.reset()  # in case the last step raised
        if _is_captured() or is_dummy_step(probe.optimizer):  # neither is taken
            return args, kwargs
        probe.stepper.look_for_zero(probe.optimizer.param_groups)
        if not self._has_begun:
            self._begin()
        if probe in self._stepped and not self._is_driven:
            self.end_step()
        if (squares := self._extras.get("micro-batch")) is not None:
            scale = loss_scale_of_step(probe.optimizer, squares[0].device)
            if scale is not None:
                self._extras["loss scale"] = [scale]
        return probe.begin((args, kwargs), self._is_sampling)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, probe: Probe, *_: object) -> None:
        if not probe.is_open:  # hooks fire twice when a subclass calls its parent's step
            return
        if probe.stepper.was_dummy:
            probe.reset()
            return
        self._has_begun = True
        self._unfinished += probe.end()
        if probe.is_mid_step:
            return
        self._stepped[probe], self._unfinished = self._unfinished, []
        for copy in self._stepped[probe]:
            self._copies.append((self.step + 1, copy))
            self._copy_bytes += copy.packed.nbytes
        if len(self._stepped) == len(self._probes) and not self._is_driven:
            self.end_step()


class Namer:
    """Asks the model, then the groups' `param_names`, and otherwise uses positions."""

    def __init__(
        self,
        model: nn.Module | None,
        optimizers: Sequence[Optimizer],
        masters: Sequence[tuple[Tensor, Tensor]],
        prefix: str,
    ) -> None:
        self._model, self._optimizers = model, optimizers
        self._masters, self._prefix = masters, prefix
        self._ids: list[int] = []
        self._names: dict[Key, str] = {}

    def names(self, tensors: Sequence[ModelTensor]) -> dict[Key, str]:
        ids = [tensor.key for tensor in tensors]
        if ids != self._ids:
            given, names, taken = self._given(), dict[Key, str](), set[str]()
            for position, (key, name, _, param, *_) in enumerate(tensors):
                name = name or given.get(id(param), f"{self._prefix}{position}")
                names[key] = unique(name, taken, position)
                taken.add(names[key])
            self._ids, self._names = ids, names
        return self._names

    def _given(self) -> dict[int, str]:
        named = () if self._model is None else self._model.named_parameters()
        given = {id(param): name for name, param in named}
        given |= {id(copy): given[id(p)] for p, copy in self._masters if id(p) in given}
        # The outermost groups: ZeroRedundancyOptimizer gives a rank some tensors, and all names.
        for group in (group for each in self._optimizers for group in each.param_groups):
            if len(names := group.get("param_names", ())) == len(group["params"]):
                given = dict(zip(map(id, group["params"]), names, strict=True)) | given
        return given


def _is_captured() -> bool:
    """Whatever a monitor did now would become part of a CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _probes_for(optimizers: Sequence[Optimizer], given: Any) -> tuple[list[Probe], Any]:
    """Also returns the process group, if each of its ranks holds only some of the layers."""
    if not optimizers:
        raise ValueError("the list of optimizers is empty")
    probes, process_groups, seen = [], [], set[int]()
    for optimizer, process_group in map(innermost, optimizers):
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                "optimizer must be a torch.optim.Optimizer or a list of them, "
                f"not {type(optimizer).__name__}"
            )
        if not runs_step_hooks(optimizer):
            raise TypeError(
                f"{type(optimizer).__name__} does not call Optimizer.__init__, so a monitor cannot "
                "see its steps: give the monitor the optimizer that it wraps"
            )
        refuse_wrapped(optimizer)
        ids = set(map(id, params_of(optimizer.param_groups)))
        if ids & seen:
            raise ValueError(
                "two of the optimizers share a parameter, which would have two rows of one name: "
                "give each optimizer a monitor and a sink of its own"
            )
        seen |= ids
        probes.append(probe_for(optimizer))
        process_groups.append(process_group or probes[-1].stepper.options.process_group or given)
    if any(each is not (given or process_groups[0]) for each in process_groups):
        raise ValueError(
            "the optimizers are spread over different process groups: give each a monitor and a "
            "sink of its own"
        )
    return probes, process_groups[0]
