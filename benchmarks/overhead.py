"""What a step costs beyond its arithmetic: on small tensors, in many groups, and when idle."""

from __future__ import annotations

import random
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import torch

import layerwise

from .contenders import BASELINES, FUSED, LARC_ADAMW, LARS, OURS, SGD
from .measure import Action, against_first
from .models import make_params, small_tensors
from .results_file import Row

TINY_TENSOR = (16,)


def overhead(args: Namespace) -> Iterator[Row]:
    """Small tensors, missing gradients, many groups and zero gradients, each over its baseline."""
    small = small_tensors(args.sizes(1000))
    problems = {
        "a tenth without gradients": _missing_gradients(args),
        "1,000 small tensors": _over_torch(LARC_ADAMW, small, args),
        "1,000 small tensors, SGD family": _over_torch(LARS, small, args),
        "one tiny tensor": _over_torch(LARC_ADAMW, [TINY_TENSOR], args),
        "161 tiny tensors in a group each": _over_torch(
            LARC_ADAMW, [TINY_TENSOR] * args.sizes(161), args, group_each=True
        ),
        "161 groups under a schedule": _scheduled_groups(args),
        "zero gradients": _zero_gradients(args),
        "step_in_backward": _groups_in_backward(args),
    }
    for problem, rows in problems.items():
        for row in rows:
            yield {"problem": problem, **row}


def _missing_gradients(args: Namespace) -> Iterator[Row]:
    params = make_params(small_tensors(args.sizes(1000)), args.device)
    gradients = [param.grad for param in params]
    chance = random.Random(0)

    def give_gradients(missing_count: int) -> None:
        missing = set(chance.sample(range(len(params)), missing_count))
        for index, (param, gradient) in enumerate(zip(params, gradients, strict=True)):
            param.grad = None if index in missing else gradient

    steps = {case: OURS[LARC_ADAMW].make(params).step for case in ("steady", "changing")}
    for step in steps.values():  # so that no timed step has to allocate state
        step()
    preparations = {
        "steady": partial(give_gradients, 0),
        "changing": partial(give_gradients, max(len(params) // 10, 1)),
    }
    yield from against_first(steps, args.device, args.rounds, preparations)


def _over_torch(
    name: str, shapes: list[tuple[int, ...]], args: Namespace, *, group_each: bool = False
) -> Iterator[Row]:
    params = make_params(shapes, args.device)
    baseline = OURS[name].baseline
    steps = {}
    for case, contender in {baseline: BASELINES[baseline], name: OURS[name]}.items():
        groups = [{"params": [param]} for param in params] if group_each else params
        steps[case] = contender.make(groups).step
    yield from against_first(steps, args.device, args.rounds)


def _scheduled_groups(args: Namespace) -> Iterator[Row]:
    """Every rate changes before every step, as in most real runs."""
    params = make_params([TINY_TENSOR] * args.sizes(161), args.device)
    larc = OURS[LARC_ADAMW]
    cases = {
        larc.baseline: (BASELINES[larc.baseline], 0.999),
        "falling rate": (larc, 0.999),
        "rising rate": (larc, 1.001),
    }
    steps, preparations = {}, {}
    for case, (contender, factor) in cases.items():
        optimizer = contender.make([{"params": [param]} for param in params])
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, factor)
        optimizer.step()
        steps[case], preparations[case] = optimizer.step, schedule.step
    yield from against_first(steps, args.device, args.rounds, preparations)


def _zero_gradients(args: Namespace) -> Iterator[Row]:
    """Moments that only decay end as denormals, on which many processors are slow."""
    makers = {
        LARC_ADAMW: OURS[LARC_ADAMW].make,
        # Weight decay would keep feeding the momentum.
        LARS: partial(layerwise.LARS, **{**SGD, "weight_decay": 0}, **FUSED),
    }
    for name, make in makers.items():
        steps: dict[str, Action] = {}
        for case, idle_steps in {"fresh": 0, "after 3,000 steps": args.sizes(3000)}.items():
            params = make_params(small_tensors(args.sizes(1000)), args.device)
            optimizer = make(params)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            for _ in range(idle_steps):
                optimizer.step()
            steps[f"{name}, {case}"] = optimizer.step
        yield from against_first(steps, args.device, args.rounds)


def _groups_in_backward(args: Namespace) -> Iterator[Row]:
    passes: dict[str, Action] = {}
    for count in (500, 5000):
        params = make_params([TINY_TENSOR] * args.sizes(count), args.device)
        gradients = [param.grad for param in params]
        optimizer = OURS[LARC_ADAMW].make([{"params": [param]} for param in params])
        optimizer.zero_grad()
        layerwise.step_in_backward(optimizer)
        passes[f"{count:,} groups"] = partial(torch.autograd.backward, params, gradients)
    # A pass is thousands of steps, so a few passes are enough.
    yield from against_first(passes, args.device, min(args.rounds, 5))
