"""The study's tables, in Markdown."""

from __future__ import annotations

import math
from statistics import mean

from .curves import NOISE_STAGES, TITLES, Point, best, curve, noise_scales
from .plan import OPTIMIZERS, Plan, Sweep
from .runs import Runs


def markdown(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def describe_mean(point: Point) -> str:
    return f"{point.loss:.2f}" if math.isfinite(point.loss) else "diverged"


def describe_loss(point: Point) -> str:
    if not math.isfinite(point.loss):
        return describe_mean(point)
    return f"{describe_mean(point)} ± {(max(point.losses) - min(point.losses)) / 2:.2f}"


def describe_best(points: list[Point]) -> str:
    point = best(points)
    edge = ", end of grid" if point in (points[0], points[-1]) else ""
    return f"{describe_loss(point)} (lr {point.lr:g}{edge})"


def best_losses(runs: Runs, heading: str, sweeps: dict[str, Sweep]) -> str:
    rows = [
        [label, *(describe_best(curve(runs, sweep, name)) for name in OPTIMIZERS)]
        for label, sweep in sweeps.items()
    ]
    return markdown([heading, *OPTIMIZERS], rows)


def all_losses(runs: Runs, sweeps: tuple[Sweep, ...]) -> str:
    rows = [
        [TITLES[sweep.model], name, *map(describe_mean, curve(runs, sweep, name))]
        for sweep in sweeps
        for name in OPTIMIZERS
    ]
    return markdown(["Model", "Optimizer", *(f"{lr:g}" for lr in sweeps[0].rates)], rows)


def warm_up_losses(runs: Runs, with_it: Sweep, without: Sweep) -> str:
    rows = [
        [name, label, *map(describe_loss, curve(runs, sweep._replace(rates=without.rates), name))]
        for name in OPTIMIZERS
        for label, sweep in (("yes", with_it), ("no", without))
    ]
    return markdown(["Optimizer", "Warm-up", *(f"lr {lr:g}" for lr in without.rates)], rows)


def describe_noise(scales: list[float]) -> str:
    return f"{mean(scales):.0f} ({min(scales):.0f} to {max(scales):.0f})" if scales else "unknown"


def tables(runs: Runs, plan: Plan) -> dict[str, str]:
    """By title."""
    models = {TITLES[sweep.model]: sweep for sweep in plan.by_model}
    batches = {f"{sweep.batch_size} ({sweep.steps:,} steps)": sweep for sweep in plan.by_batch_size}
    noise = [
        [
            stage.capitalize(),
            *(describe_noise(noise_scales(runs, name, stage)) for name in OPTIMIZERS),
        ]
        for stage in NOISE_STAGES
    ]
    return {
        "Loss at the best rate": best_losses(runs, "Model", models),
        "Loss at every rate": all_losses(runs, plan.by_model),
        "Loss by batch size": best_losses(runs, "Batch size", batches),
        "Noise scale": markdown(["Noise scale", *OPTIMIZERS], noise),
        "Loss with and without warm-up": warm_up_losses(runs, *plan.with_and_without_warm_up),
    }
