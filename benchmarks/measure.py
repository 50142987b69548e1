"""Clocks and memory gauges."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from layerwise._backends import extension

Action = Callable[[], object]


class Timing(NamedTuple):
    ms: float  # the median
    spread: float  # the interquartile range, over the median
    host_ms: float  # until the call returned; on a GPU the work may still have been running


def _clock(action: Action, device: torch.device) -> tuple[float, float]:
    if device.type != "cuda":
        start = time.perf_counter()
        action()
        return (1e3 * (time.perf_counter() - start),) * 2
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    first.record()
    start = time.perf_counter()
    action()
    host = time.perf_counter() - start
    last.record()
    last.synchronize()
    return first.elapsed_time(last), 1e3 * host


def interleave(
    actions: Mapping[str, Action],
    device: torch.device,
    rounds: int,
    prepare: Action = lambda: None,
    warm_up: int = 2,
) -> dict[str, Timing]:
    """Times each action once a round, in shuffled order, so that drift falls on all alike."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in actions}
    order = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in order.sample(list(actions), len(actions)):
            prepare()
            samples[name].append(_clock(actions[name], device))

    def summary(pairs: list[tuple[float, float]]) -> Timing:
        totals, hosts = zip(*pairs[warm_up:], strict=True)
        low, median, high = statistics.quantiles(totals, n=4)
        return Timing(median, (high - low) / median, statistics.median(hosts))

    return {name: summary(pairs) for name, pairs in samples.items()}


def cpu_host_ms(step: Action, rounds: int = 30) -> float:
    """The time of one of our CPU steps with the kernel left out."""
    with mock.patch.object(extension.native, "step", id):
        return interleave({"step": step}, torch.device("cpu"), rounds)["step"].ms


def bandwidth(device: torch.device) -> float:
    """GB/s of a copy on a GPU. A CPU copy also reads its target, so there it is of `a += b`."""
    a, b = torch.randn(2, 1 << 27 if device.type == "cuda" else 1 << 26, device=device)
    action, streams = (lambda: a.copy_(b), 2) if device.type == "cuda" else (lambda: a.add_(b), 3)
    return streams * a.nbytes / interleave({"stream": action}, device, 15)["stream"].ms / 1e6


def peak_bytes(action: Action, device: torch.device) -> int:
    """The most tensor memory that is allocated during the action, beyond what was before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        action()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate((event.nbytes() for event in events), initial=0)))
