"""One run of the study."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import layerwise

from .plan import Case
from .tasks import Task

WEIGHT_DECAY, MAX_GRAD_NORM, WARM_UP_SHARE = 0.01, 1.0, 0.1
BUILDERS = {
    "AdamW": layerwise.AdamW,
    "LARCAdamW": layerwise.LARCAdamW,
    # LARCAdamW's defaults. Without the floor, tensors that start at zero would hardly move.
    "LAMB": partial(layerwise.LAMB, weight_floor=0.02, split="stacks"),
}


class Outcome(NamedTuple):
    loss: float | None  # on the validation windows; None if it is not finite
    noise_scales: list[float | None]  # in windows, after the warm-up and at the end, if measured
    cpu_seconds: float


def rate_factor(case: Case, step: int) -> float:
    """The fall is the same with and without the warm-up, so that nothing else differs."""
    rising_steps = math.ceil(WARM_UP_SHARE * case.steps)
    if step < rising_steps:
        return (step + 1) / rising_steps if case.warm_up else 1.0
    return (case.steps - step) / max(case.steps - rising_steps, 1)


def backward_in_two_parts(model: nn.Module, batch: Tensor, monitor: layerwise.NormMonitor) -> None:
    size = len(batch) // 4
    share = size / len(batch)
    (share * model(batch[:size])).backward()
    monitor.record_micro_batch(size, len(batch), share)
    ((1 - share) * model(batch[size:])).backward()


def train(task: Task, case: Case) -> Outcome:
    start = time.process_time()
    torch.manual_seed(case.seed)
    model = task.build_model()
    # No window comes twice, and a seed has the same ones at every batch size.
    order = torch.randperm(len(task.training))[: case.steps * case.batch_size]
    if len(order) < case.steps * case.batch_size:
        raise ValueError(f"the text is too short for {case.steps} batches of {case.batch_size}")
    groups = layerwise.param_groups(model, WEIGHT_DECAY, adapt_all=True)
    optimizer = BUILDERS[case.optimizer](groups, case.lr, max_grad_norm=MAX_GRAD_NORM)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rate_factor, case))
    scales: dict[int, float] = {}

    def note(step: int, metrics: dict[str, float]) -> None:
        if "global/noise_scale" in metrics:
            scales[step] = round(metrics["global/noise_scale"], 2)

    monitor = layerwise.NormMonitor(optimizer, note, every=1) if case.measure_noise else None
    for batch in task.training[order].split(case.batch_size):
        optimizer.zero_grad()
        if monitor is None:
            model(batch).backward()
        else:
            backward_in_two_parts(model, batch, monitor)
        optimizer.step()
        scheduler.step()
    if monitor is not None:
        monitor.close()
    with torch.no_grad():
        loss = model(task.validation).item()
    marks = (math.ceil(WARM_UP_SHARE * case.steps), case.steps)
    return Outcome(
        round(loss, 4) if math.isfinite(loss) else None,
        [scales.get(step) for step in marks] if case.measure_noise else [],
        round(time.process_time() - start, 2),
    )
