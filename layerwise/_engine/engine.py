"""Runs a step: measure norms, form ratios, apply."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.interface import Controls, Family, Pass, Rule, Sum, moved, takes_part
from .._options import StepOptions
from . import sharding
from .plan import Plan
from .state import State
from .work import Work

ALL_PASSES = tuple(Pass)


@dataclass(slots=True)
class Outcome:
    """What a step found. It stays on the device, and is valid until the engine's next step."""

    plan: Plan
    rules: list[Rule]
    controls: Controls
    gradient_total: Tensor

    def skipped(self) -> Tensor:
        return self.controls.skips(self.gradient_total)


class Engine:
    def __init__(self) -> None:
        self.plan: Plan | None = None
        self._captured_plans: list[Plan] = []

    @torch.no_grad()
    def step(
        self,
        work: Work,
        state: State,
        options: StepOptions,
        controls: Controls,
        passes: tuple[Pass, ...] = ALL_PASSES,
    ) -> Outcome:
        work, plan = self._planned(work, state, options)
        process_group = options.process_group if controls.guarded else None
        if plan.is_flattened and controls.guarded and process_group is None:
            raise ValueError(
                "under FullyShardedDataParallel the clip and the skip would see only this rank's "
                "gradients: pass process_group, or shard the model with fully_shard instead"
            )
        if len(plan.batches) == 1 and not plan.axes and process_group is None:
            executor = plan.batches[0].executor
            executor.run(passes, work.rules, work.gradients, controls)
            total = executor.gradient_total
        else:
            total = _run_in_phases(plan, passes, work, controls, process_group)

        if Pass.APPLY in passes and work.family is not Family.RESCALE_GRADIENT:
            # The kernels write behind autograd's back.
            for written in filter(None, (work.params, work.shards, work.outputs)):
                torch.autograd.graph.increment_version(written)
        return Outcome(plan, work.rules, controls, total)

    def survey(self, work: Work, options: StepOptions, controls: Controls) -> Outcome:
        """Takes the norms of all the gradients, and writes nothing."""
        if not controls.guarded:
            controls = controls._replace(max_grad_norm=torch.inf)
        work.read_only = True
        return self.step(work, {}, options, controls, (Pass.SURVEY,))

    @torch.no_grad()
    def prepare(self, work: Work, state: State, options: StepOptions) -> None:
        """Raises now whatever a step would raise."""
        self._planned(work, state, options)

    def _planned(self, work: Work, state: State, options: StepOptions) -> tuple[Work, Plan]:
        """The work on local shards, and a plan for it."""
        if self.plan is not None and self.plan.is_current(work, state, options.backend):
            return work, self.plan
        local = sharding.localise(work)
        if (
            local is work
            or self.plan is None
            or not self.plan.is_current(local, state, options.backend)
        ):
            self.forget()
            # Tensors made in inference mode could not be written by later steps outside it.
            with torch.inference_mode(False), torch.no_grad():
                self.plan = Plan(local, state, options.backend)
        return local, self.plan

    def forget(self) -> None:
        """Lets go of the plan and the tensors that it holds, unless a CUDA graph needs them."""
        if self.plan is not None and any(batch.executor.captured for batch in self.plan.batches):
            self._captured_plans.append(self.plan)
        self.plan = None


def _run_in_phases(
    plan: Plan,
    passes: tuple[Pass, ...],
    work: Work,
    controls: Controls,
    process_group: dist.ProcessGroup | None,
) -> Tensor:
    """Stops between passes wherever sums must travel between devices or ranks."""

    def run(phase: tuple[Pass, ...]) -> None:
        for batch in plan.batches:
            batch.executor.run(phase, work.rules, batch.pick(work.gradients), controls)

    if controls.guarded:
        run(passes[:1])
        total, passes = _share_total(plan, process_group), passes[1:]
    else:
        total = torch.zeros(())

    norms = [
        pass_
        for pass_ in passes[:-1]
        if any(takes_part(work.rules[g], pass_, False) for g in plan.sharded_groups)
    ]
    if norms:
        run(passes[:-1])
        _add_up_shards(plan, slice(norms[0], norms[-1] + 1))
        passes = passes[-1:]
    if passes:
        run(passes)
        if plan.axes and controls.observe:
            _add_up_shards(plan, slice(Pass.APPLY, None))
    return total


def _add_up_shards(plan: Plan, passes: slice) -> Tensor:
    """Returns the squared norm of all gradients, by the first of the passes."""
    device = plan.axes[0].rows.device
    sums = torch.cat([moved(batch.executor.sums[passes], device) for batch in plan.batches], dim=1)
    alarm = sharding.add_up_shards(plan.axes, sums)
    pieces = sums.split([len(batch.indices) for batch in plan.batches], dim=1)
    for batch, piece in zip(plan.batches, pieces, strict=True):
        batch.executor.sums[passes] = moved(piece, batch.executor.device)
    return sums[0, :, Sum.GRADIENT].sum() + alarm


def _share_total(plan: Plan, process_group: dist.ProcessGroup | None) -> Tensor:
    """Gives every executor the squared norm of the gradients on all devices and ranks."""
    totals = [batch.executor.gradient_total for batch in plan.batches]
    if plan.axes:
        total = _add_up_shards(plan, slice(Pass.SURVEY, Pass.SURVEY + 1))
    elif totals:
        total = torch.stack([moved(t, totals[0].device, totals[0].dtype) for t in totals]).sum()
    else:  # a rank with no gradients still takes part
        total = torch.zeros((), dtype=torch.float64)
    if process_group is not None:
        # Every rank must pick the same backend, whichever devices its own gradients are on.
        if "nccl" in dist.get_backend_config(process_group) and not total.is_cuda:
            total = moved(total, torch.device("cuda", torch.cuda.current_device()))
        dist.all_reduce(total, group=process_group)
    for target in totals:
        target.copy_(moved(total, target.device, target.dtype))
    return total
