"""What an optimizer finds out at its first step, and its watch on the steps that it skips."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._interop import is_in_distributed_checkpoint, is_in_pipeline_stage
from .._layers import dtensor, layout
from .._layers.exchange import on_any_rank
from .._layers.params import State, has_values, label, params_of
from .._layers.pieces import Shards, is_flattened
from .._options import Group
from .._rules import history
from .._rules.settings import Controls
from .stepper import Stepper

MOST_SKIPS_IN_A_ROW = 100
_MOST_UNREAD = 64  # verdicts, on a device that cannot say when a copy has arrived


def _is_readable(*tensors: Tensor) -> bool:
    shards = map(dtensor.local, tensors)
    return all(layout.is_materialized(s) and layout.is_backed(s) and not s.is_meta for s in shards)


def _is_zero(tensor: Tensor) -> bool:
    """For this rank's part. What cannot be read is left for the step to refuse."""
    values = dtensor.local(tensor).detach()
    values = values._values() if values.is_sparse else values
    if not _is_readable(values):
        return False
    is_settled = values.is_cpu and values.numel() and values[(0,) * values.ndim]  # nearly always
    return not (is_settled or values.any())


def note_zero_starts(groups: Sequence[Group], shards: Shards) -> None:
    """Finds the matrices that are all zeros, in the groups that are about to take a first step."""
    if not history.any_awaits_first_step(groups):
        return
    new = [
        (group, shards.whole_group(number, group))
        for number, group in enumerate(groups)
        if history.awaits_first_step(group)
    ]
    matrices = [
        (index, position, tensor)
        for index, (_, params) in enumerate(new)
        for position, tensor in enumerate(shards.tensors_in(params))
        if has_values(tensor.param) and len(tensor.shape) > 1 and all(tensor.shape)
    ]
    has_weights = on_any_rank(
        [not (_is_readable(t.param) and _is_zero(t.values)) for *_, t in matrices],
        [tensor.process_groups for *_, tensor in matrices],
    )
    zeros: list[list[int]] = [[] for _ in new]
    for (index, position, _), is_started in zip(matrices, has_weights, strict=True):
        zeros[index] += [] if is_started else [position]
    for (group, params), positions in zip(new, zeros, strict=True):
        if params:
            history.update(group, zero_starts=tuple(positions))


class FirstStep:
    """All ranks come here equally often, since all decide by what they have exchanged."""

    def __init__(self) -> None:
        self._is_ahead = self._must_check_clip = True

    def expect_again(self) -> None:
        self._is_ahead = True

    def is_dummy(self, optimizer: Optimizer, stepper: Stepper) -> bool:
        """Checkpointers and DeepSpeed step a new optimizer on zeros, only to make its state."""
        if not self._is_ahead:
            return False
        groups, shards = optimizer.param_groups, stepper.shards
        params = params_of(groups)
        gradients = [param.grad for param in params if param.grad is not None]
        is_real = _has_stepped(groups, optimizer.state) or not all(map(_is_zero, gradients))
        if not shards.described and any(map(is_flattened, params)):  # the other ranks are unknown
            is_real |= not is_in_distributed_checkpoint()
        ranks = [*shards.process_groups(params), *filter(None, [stepper.options.process_group])]
        has_gradients, is_real = on_any_rank([bool(gradients), is_real], [ranks] * 2)
        self._is_ahead = not (has_gradients or is_real)
        return has_gradients and not is_real

    def check_clip(self, groups: Sequence[Group], stepper: Stepper) -> None:
        """Raises unless the global clip would count each of the model's gradients once."""
        options, shards = stepper.options, stepper.shards
        if not self._must_check_clip or options.max_grad_norm is None:
            return
        if shards.deals_out_tensors:  # so no two ranks share one
            self._must_check_clip = False
        elif options.process_group is not None:
            self._must_check_clip = not _refuse_replicas(groups, options.process_group, shards)
        elif not is_in_pipeline_stage(params_of(groups)):
            self._must_check_clip = False
        else:
            raise ValueError(
                "this optimizer steps a stage of a pipeline, so max_grad_norm would clip by that "
                "stage's norm alone. Pass the pipeline's ranks as process_group on every stage, "
                "or max_grad_norm=None"
            )


def _has_stepped(groups: Sequence[Group], state: State) -> bool:
    if any(history.of(group)["zero_starts"] is not None for group in groups):
        return True
    # Some optimizers make their state in the constructor.
    return any(
        not isinstance(each, dict) or bool(each.get("step", each)) for each in state.values()
    )


def _refuse_replicas(
    groups: Sequence[Group], process_group: dist.ProcessGroup, shards: Shards
) -> bool:
    """Returns False if this step's gradients cannot tell.

    Replicas have equal weights and equal gradients. Two different layers do only if they are
    constant, as biases that start at zero and are added to the same sum are.
    """
    ranks, params = set(dist.get_process_group_ranks(process_group)), params_of(groups)
    for mesh_group in shards.process_groups(params):
        if len(ranks.intersection(dist.get_process_group_ranks(mesh_group))) > 1:
            raise ValueError(_COUNTED_TWICE.format("the same sharded tensor"))
    readable = [p for p in params if p.grad is not None and _is_readable(p, p.grad)]
    readable = [p for p in readable if not _is_constant(p)]
    sums = [torch.stack([_checksum(param), _checksum(param.grad)]).tolist() for param in readable]
    marks = {
        (*param.shape, *pair): param
        for param, pair in zip(readable, sums, strict=True)
        if 0 < pair[1] < torch.inf
    }
    gathered: list[Any] = [None] * len(ranks)
    dist.all_gather_object(gathered, list(marks), process_group)
    seen: set[tuple[float, ...]] = set()
    for theirs in gathered:
        if shared := seen.intersection(theirs):
            own = shared & marks.keys()
            name = label(groups, marks[min(own)]) if own else "a parameter"
            raise ValueError(_COUNTED_TWICE.format(name))
        seen.update(theirs)
    return bool(seen)


_COUNTED_TWICE = (
    "several ranks of process_group hold {}, so the clip would count it more than once. Leave "
    "process_group out under DDP and FSDP. In a pipeline, pass one rank of each stage"
)


def _is_constant(param: Tensor) -> bool:
    values = dtensor.local(param).detach()
    return not values.numel() or bool((values == values[(0,) * values.ndim]).all())


def _checksum(tensor: Any) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(dtensor.local(tensor).detach(), 1).double()
    return norm


class SkipWatch:
    """Speaks up about skipped steps. A GPU's verdicts are read once they have arrived."""

    def __init__(self) -> None:
        self._unread: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        self._in_a_row = 0
        self._has_warned = False

    def note(self, stepper: Stepper, controls: Controls) -> None:
        """Of the step that has just ended. Those that a loss scaler skips are routine."""
        if not controls.skip_nonfinite or controls.has_scaler or not stepper.outcomes:
            return
        gradient_total = stepper.outcomes[0].gradient_total
        warns = stepper.options.skip_nonfinite is None  # a user who asks for skips expects them
        if gradient_total.is_cpu:
            self._count(not gradient_total.item() <= controls.skip_above, warns)
            return
        if not gradient_total.is_cuda:
            self._unread.append((gradient_total.clone(), None))
        elif not torch.cuda.is_current_stream_capturing():
            on_host = gradient_total.to("cpu", non_blocking=True)  # into pinned memory
            arrival = torch.cuda.current_stream(gradient_total.device).record_event()
            self._unread.append((on_host, arrival))
            while self._unread and (event := self._unread[0][1]) is not None and event.query():
                self._read_one(controls, warns)
        if len(self._unread) >= _MOST_UNREAD and self._unread[0][1] is None:
            while self._unread:
                self._read_one(controls, warns)

    def _read_one(self, controls: Controls, warns: bool) -> None:
        total, _ = self._unread.popleft()
        self._count(not total.is_meta and not total.item() <= controls.skip_above, warns)

    def _count(self, was_skipped: bool, warns: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if was_skipped else 0
        if self._in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise RuntimeError(
                f"{self._in_a_row} steps in a row were skipped for inf or NaN in a gradient, so "
                "this run has stopped learning. Look for inf or NaN in the loss, the data and the "
                "weights. A NormMonitor names the layers"
            )
        if was_skipped and warns and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "a step was skipped, because a gradient held inf or NaN. Later skips get no "
                f"warning, but {MOST_SKIPS_IN_A_ROW} in a row raise an error",
                stacklevel=2,
            )
