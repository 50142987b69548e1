"""Runs a table's passes, stopping between them wherever sums must cross devices or ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.executor import Inputs, Phase
from .._backends.rows import RowExecutor
from .._rules.settings import Pass, Sum, moved
from . import sharding
from .table import LayerTable


def run_in_phases(
    table: LayerTable, passes: Phase, inputs: Inputs, process_group: "dist.ProcessGroup | None"
) -> Tensor:
    """Returns the squared norm of all gradients, if the step is guarded."""
    controls, executors = inputs.controls, table.executors
    guarded, total = controls.guarded, controls.gradient_total
    process_group = process_group if guarded else None
    if table.is_flattened and guarded and process_group is None:
        raise ValueError(
            "under FullyShardedDataParallel the clip and the skip would see only this rank's "
            "gradients: pass process_group, or shard the model with fully_shard instead"
        )
    if len(executors) == 1 and not table.axes and process_group is None and total is None:
        executors[0].run(passes, inputs, executors[0].prepare(inputs, (passes,)))
        return executors[0].gradient_total

    survey, rest = (passes[:1], passes[1:]) if guarded else ((), passes)
    sharded = [inputs.settings[group] for axis in table.axes for group in axis.groups]
    exchanged = [p for p in rest[:-1] if any(s.takes_part(p, False) for s in sharded)]
    norms, last = (rest[:-1], rest[-1:]) if exchanged else ((), rest)
    phases = [phase for phase in (survey, norms, last) if phase]
    # Row-wise executors go first, as they may still allocate a little when they run.
    ordered = sorted(executors, key=lambda executor: not isinstance(executor, RowExecutor))
    prepared = [executor.prepare(inputs, phases) for executor in ordered]

    def run(phase: Phase) -> None:
        for executor, ready in zip(ordered, prepared, strict=True):
            executor.run(phase, inputs, ready)

    if survey:
        run(survey)
        total = _total_of(table, inputs, process_group)
    if total is None:
        total = torch.zeros((), device="cpu")
    else:
        for executor in executors:
            executor.gradient_total.copy_(moved(total, executor.device, executor.sums.dtype))
    if norms:
        run(norms)
        _add_up_shards(table, inputs, slice(exchanged[0], exchanged[-1] + 1))
    if last:
        run(last)
        if Pass.APPLY in last and any(map(controls.keeps_applied_sums, sharded)):
            _add_up_shards(table, inputs, slice(Pass.APPLY, None))
    return total


def _add_up_shards(table: LayerTable, inputs: Inputs, passes: slice) -> Tensor:
    """Returns the squared norm of all gradients, by the first of the passes."""
    device = table.axes[0].rows.device
    nothing = torch.zeros(len(Pass), 0, len(Sum), dtype=torch.float64, device=device)
    parts = [nothing, *(executor.sums for executor in table.executors)]
    sums = torch.cat([moved(part[passes], device) for part in parts], dim=1)
    alarm = sharding.add_up_shards(table.axes, sums, inputs.addresses)
    for part, piece in zip(parts, sums.split([p.shape[1] for p in parts], dim=1), strict=True):
        part[passes] = moved(piece, part.device)
    return sums[0, :, Sum.GRADIENT].sum() + alarm


def _total_of(
    table: LayerTable, inputs: Inputs, process_group: "dist.ProcessGroup | None"
) -> Tensor:
    """The squared norm of the gradients on all devices and ranks."""
    totals = [executor.gradient_total for executor in table.executors]
    if table.axes:
        total = _add_up_shards(table, inputs, slice(Pass.SURVEY, Pass.SURVEY + 1))
    elif totals:
        total = torch.stack([moved(t, totals[0].device, totals[0].dtype) for t in totals]).sum()
    else:  # a rank with no gradients still takes part
        total = torch.zeros((), dtype=torch.float64, device="cpu")
    if process_group is not None:
        # Every rank must pick the same backend, whichever devices its own gradients are on.
        if "nccl" in dist.get_backend_config(process_group) and not total.is_cuda:
            total = moved(total, torch.device("cuda", torch.cuda.current_device()))
        dist.all_reduce(total, group=process_group)
    return total
