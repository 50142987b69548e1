"""The study's pictures. A line is the mean over the seeds, and its band is their range."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .curves import NOISE_STAGES, TITLES, Point, best, curve, noise_scales
from .plan import OPTIMIZERS, Plan, Sweep
from .runs import Runs

COLORS = dict(zip(OPTIMIZERS, ("#444444", "#0072b2", "#d55e00"), strict=True))
MARKERS = dict(zip(OPTIMIZERS, "os^", strict=True))
LOSS_LABEL = "Validation loss (lower is better)"
SHOWN_LOSS_RANGE = 1.5  # diverged runs would squeeze the differences that matter into a sliver


def draw(axes: Axes, name: str, line: dict[float, Point], label: str, style: str = "-") -> None:
    color, losses = COLORS[name], [point.losses for point in line.values()]
    means = [point.loss for point in line.values()]
    axes.plot([*line], means, style, marker=MARKERS[name], ms=4, color=color, label=label)
    axes.fill_between([*line], [*map(min, losses)], [*map(max, losses)], color=color, alpha=0.15)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks([*line], [f"{value:g}" for value in line], fontsize=8)
    axes.grid(alpha=0.3)


def by_rate(runs: Runs, sweep: Sweep, name: str) -> dict[float, Point]:
    return {point.lr: point for point in curve(runs, sweep, name)}


def learning_rates(runs: Runs, sweeps: tuple[Sweep, ...]) -> Figure:
    figure = Figure(figsize=(13, 4), layout="constrained")
    row = figure.subplots(1, len(sweeps), squeeze=False)[0]
    for sweep, axes in zip(sweeps, row, strict=True):
        for name in OPTIMIZERS:
            draw(axes, name, by_rate(runs, sweep, name), name)
        lowest = min(best(curve(runs, sweep, name)).loss for name in OPTIMIZERS)
        axes.set_ylim(lowest - 0.1, lowest + SHOWN_LOSS_RANGE)
        axes.set(title=f"{TITLES[sweep.model]}, {sweep.steps} steps", xlabel="Peak learning rate")
    row[0].set_ylabel(LOSS_LABEL)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle("Mean and range over seeds. Higher losses and diverged runs are not shown")
    return figure


def batch_sizes(runs: Runs, sweeps: tuple[Sweep, ...]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in OPTIMIZERS:
        line = {sweep.batch_size: best(curve(runs, sweep, name)) for sweep in sweeps}
        draw(axes, name, line, name)
    for stage, color in zip(NOISE_STAGES, ("#009e73", "#cc79a7"), strict=True):
        if scales := [scale for name in OPTIMIZERS for scale in noise_scales(runs, name, stage)]:
            label = f"Noise scale {stage}"
            axes.axvspan(min(scales), max(scales), color=color, alpha=0.15, label=label)
    axes.set(xlabel="Batch size (windows)", ylabel=LOSS_LABEL)
    axes.set_title("Transformer on equal data, at the best rate for each batch size")
    axes.legend()
    return figure


def warm_up(runs: Runs, with_it: Sweep, without: Sweep) -> Figure:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    row = figure.subplots(1, len(OPTIMIZERS), sharey=True)
    for name, axes in zip(OPTIMIZERS, row, strict=True):
        draw(axes, name, by_rate(runs, with_it._replace(rates=without.rates), name), "With warm-up")
        draw(axes, name, by_rate(runs, without, name), "Without", "--")
        axes.set(title=name, xlabel="Peak learning rate")
        axes.legend()
    row[0].set_ylabel(LOSS_LABEL)
    return figure


def save_plots(runs: Runs, plan: Plan, folder: Path) -> None:
    figures = {
        "loss-by-learning-rate.png": learning_rates(runs, plan.by_model),
        "loss-by-batch-size.png": batch_sizes(runs, plan.by_batch_size),
        "loss-without-warm-up.png": warm_up(runs, *plan.with_and_without_warm_up),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(folder / name, dpi=100)
