"""Runs a step: measure norms, form ratios, apply."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.interface import Controls, Family, Pass, Rule, scalar_on
from .options import StepOptions
from .plan import Plan, State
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
        plan = self.prepare(work, state, options)
        process_group = options.process_group if controls.guarded else None
        if len(plan.batches) == 1 and process_group is None:
            executor = plan.batches[0].executor
            executor.run(passes, work.rules, work.gradients, controls)
            total = executor.gradient_total
        else:
            if controls.guarded:
                _run(plan, (Pass.SURVEY,), work, controls)
                passes = passes[1:]
            total = _share_total(plan, work, process_group)
            _run(plan, passes, work, controls)

        if Pass.APPLY in passes and work.family is not Family.RESCALE_GRADIENT:
            torch.autograd.graph.increment_version(work.params)  # kernels write behind its back
        return Outcome(plan, work.rules, controls, total)

    def prepare(self, work: Work, state: State, options: StepOptions) -> Plan:
        """Checks the work, and creates the state that it needs."""
        if self.plan is None or not self.plan.is_current(work, state, options.backend):
            self.forget()
            # Tensors made in inference mode could not be written by later steps outside it.
            with torch.inference_mode(False), torch.no_grad():
                self.plan = Plan(work, state, options.backend)
        return self.plan

    def forget(self) -> None:
        """Lets go of the plan and the tensors that it holds, unless a CUDA graph needs them."""
        if self.plan is not None and any(batch.executor.captured for batch in self.plan.batches):
            self._captured_plans.append(self.plan)
        self.plan = None


def _run(plan: Plan, passes: tuple[Pass, ...], work: Work, controls: Controls) -> None:
    for batch in plan.batches:
        batch.executor.run(passes, work.rules, batch.pick(work.gradients), controls)


def _share_total(plan: Plan, work: Work, process_group: dist.ProcessGroup | None) -> Tensor:
    """Gives every executor the squared norm of the gradients on all devices and ranks."""
    totals = [batch.executor.gradient_total for batch in plan.batches]
    if totals:
        total = torch.stack([scalar_on(t, totals[0].device, totals[0].dtype) for t in totals]).sum()
    else:  # a rank with no gradients still takes part
        params = (param for group in work.groups for param in group["params"])
        device = next((param.device for param in params), torch.device("cpu"))
        total = torch.zeros((), dtype=torch.float64 if process_group else None, device=device)
    if process_group is not None:
        dist.all_reduce(total, group=process_group)
    for target in totals:
        target.copy_(scalar_on(total, target.device, target.dtype))
    return total
