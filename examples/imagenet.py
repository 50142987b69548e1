"""Large-batch ImageNet training, under python or torchrun. See docs/imagenet.md."""

from __future__ import annotations

import argparse
import json
import math
import signal
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from recipe import data, job, models, ranks
from recipe.files import DataError
from recipe.options import (
    Recipe,
    fill_in,
    learning_rate,
    make_optimizer,
    make_recipe,
    parse_arguments,
)
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import layerwise

# A resume must repeat these options, as well as the recipe.
FIXED = ("model", "image_size", "min_crop_area", "precision", "seed", "mixup", "cutmix", "ema")
MAX_OVERFLOWS = 10  # steps in a row, after which a run has diverged
EVALUATION_BATCH_SIZE = 128


@dataclass
class Run:
    args: argparse.Namespace
    recipe: Recipe
    settings: dict[str, Any]
    parts: dict[str, Any]  # the model, the optimizer, the scaler, and perhaps the EMA
    network: nn.Module  # the model, wrapped for the ranks and compiled
    position: job.Position
    logs: job.Logs
    monitor: layerwise.NormMonitor
    watch: job.Watch
    progress: tqdm[Any]
    overflows: int = 0  # how many of the latest steps, in a row, had inf or NaN in a forward pass


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    ranks.check_launcher()
    if ranks.DEVICE.type == "cuda":
        torch.cuda.set_device(ranks.DEVICE)
        torch.backends.cudnn.benchmark = True
    if ranks.COUNT > 1:
        dist.init_process_group("nccl" if ranks.DEVICE.type == "cuda" else "gloo")
    try:
        (evaluate if args.evaluate else fit)(args)
    except DataError as error:
        # An error from a loader's worker has that worker's traceback ahead of the message.
        raise SystemExit(f"error: {str(error).rpartition('DataError: ')[2].strip()}") from None
    finally:
        ranks.settle()
    if ranks.COUNT > 1:
        dist.destroy_process_group()


def fit(args: argparse.Namespace) -> None:
    recipe = make_recipe(args)
    job.check_folder_is_free(args.out, args.resume)
    train, val = data.for_training(args, recipe.batch_size)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"error: cannot make the folder for --out: {error}") from error
    ranks.say(
        f"{recipe}\n{args.model} in {args.precision}, {ranks.COUNT} {ranks.DEVICE.type} rank(s)"
    )
    ranks.say(
        f"{len(train):,} training, {len(val):,} validation images, {len(val.classes)} classes"
    )

    run = start(args, recipe, train)
    with closing(run.logs), run.watch, run.monitor, run.progress:
        for epoch in range(run.position.epoch + 1, recipe.epochs + 1):
            run.progress.set_description(f"epoch {epoch}/{recipe.epochs}")
            finish_epoch(run, val, train_epoch(run, train))


def start(args: argparse.Namespace, recipe: Recipe, train: data.Images) -> Run:
    """Builds everything, and loads the checkpoint if there is one."""
    steps_per_epoch = len(train) // recipe.batch_size
    settings = asdict(recipe) | {name: getattr(args, name) for name in FIXED}
    settings |= {"classes": train.classes, "steps_per_epoch": steps_per_epoch}
    del settings["micro_batch_size"]  # a run may move to other hardware
    path = args.out / "checkpoint.pt"
    is_resumed = path.exists()
    if len(set(ranks.gather(is_resumed))) > 1:
        raise SystemExit(f"error: only some ranks see {path}. Put --out on a shared disk")

    torch.manual_seed(args.seed)
    model = models.make_model(args.model, len(train.classes), args.image_size)
    if args.weights and not is_resumed:
        weights = models.read_weights(args.weights)["model"]
        models.load_weights(model, weights, args.weights, new_classes=len(train.classes))
    optimizer = make_optimizer(recipe, model)
    scaler = GradScaler(ranks.DEVICE.type, enabled=args.precision == "float16")
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    if args.ema:
        parts["ema"] = models.make_ema(model, args.ema)
    passes = recipe.batch_size // recipe.micro_batch_size
    position = job.Position(passes, train.fingerprint())
    if is_resumed:
        job.load_checkpoint(path, settings, parts, position)
    for name in parts.keys() & {"model", "ema"}:
        models.reset_spoilt_statistics(parts[name])

    network: nn.Module = DistributedDataParallel(model) if ranks.COUNT > 1 else model
    if args.compile:
        network = cast(nn.Module, torch.compile(network))
    models.rehearse(network, args, recipe.micro_batch_size)

    logs = job.Logs(args.out)
    logs.open(position.epoch * steps_per_epoch, position.step)
    steps = recipe.epochs * steps_per_epoch
    ranks.say(f"{steps_per_epoch} steps an epoch; {position.step} of {steps} steps are done")
    if position.passes == ranks.COUNT:
        ranks.say("No noise scale is logged: it needs two micro-batches a step on each rank")
    monitor = layerwise.NormMonitor(
        optimizer, logs.norms, every=args.monitor_every, model=model, start_step=position.step
    )
    progress = tqdm(
        initial=position.step * recipe.batch_size,
        total=steps * recipe.batch_size,
        unit="img",
        unit_scale=True,
        smoothing=0,  # the mean since the start, so that the time left allows for validation
        disable=ranks.RANK != 0,
    )
    watch = job.Watch(args.checkpoint_minutes)
    return Run(args, recipe, settings, parts, network, position, logs, monitor, watch, progress)


def train_epoch(run: Run, train: data.Images) -> dict[str, float]:
    """Takes the steps that are left of the epoch."""
    recipe, position, steps = run.recipe, run.position, run.settings["steps_per_epoch"]
    done, seed = position.step - position.epoch * steps, [run.args.seed, position.epoch]
    keys = data.training_batches(
        len(train), recipe.batch_size, recipe.micro_batch_size, ranks.RANK, ranks.COUNT, seed
    )
    keys_left = islice(keys, done * position.passes // ranks.COUNT, None)
    began = time.perf_counter() - position.seconds
    run.network.train()
    with data.load(train, keys_left, run.args.workers) as loader:
        position.set_generators(run.args.seed, done)  # only now, as making a loader draws a number
        for _ in range(done, steps):
            train_step(run, loader)
            position.seconds = time.perf_counter() - began
            wait_share = position.waited / position.seconds
            run.progress.set_postfix_str(f"data wait {wait_share:.0%}", refresh=False)
            if run.overflows >= MAX_OVERFLOWS:
                diverged(run)
            if not run.overflows:  # or else the weights may be at fault, which the next step shows
                save_or_stop_if_due(run, train)
    return {
        "lr": run.parts["optimizer"].param_groups[0]["lr"],
        "train_loss": ranks.total(position.loss_sum.clone())[0] / (steps * position.passes),
        "images_per_second": steps * recipe.batch_size / position.seconds,
        "data_wait": position.waited / position.seconds,
    }


def train_step(run: Run, loader: Iterator[data.Batch]) -> None:
    recipe, position, network = run.recipe, run.position, run.network
    optimizer, scaler = run.parts["optimizer"], run.parts["scaler"]
    accumulation = position.passes // ranks.COUNT
    statistics = models.statistics_of(run.parts["model"])
    earlier_statistics, losses = [tensor.clone() for tensor in statistics], []
    for index in range(accumulation):
        asked = time.perf_counter()
        images, labels = next(loader)
        position.waited += time.perf_counter() - asked
        is_last = index == accumulation - 1
        skip_all_reduce = ranks.COUNT > 1 and not is_last
        with network.no_sync() if skip_all_reduce else nullcontext():  # type: ignore[operator]
            loss = nn.functional.cross_entropy(
                models.forward(network, images, run.args.precision),
                labels.to(ranks.DEVICE, non_blocking=True),
                label_smoothing=recipe.label_smoothing,
            )
            scaler.scale(loss / accumulation).backward()
        if index == 0 and not is_last:  # the last pass leaves only the whole batch's gradient
            run.monitor.record_micro_batch(len(images), recipe.batch_size, 1 / accumulation)
        losses.append(loss.detach())
        position.loss_sum += losses[-1]
        run.monitor.record_loss(losses[-1])
        run.progress.update(ranks.COUNT * recipe.micro_batch_size)
    (overflowed,) = ranks.highest(not models.are_finite(losses + statistics))
    run.overflows = run.overflows + 1 if overflowed else 0
    if overflowed:  # the optimizer skips such gradients, but BatchNorm would keep its NaN for good
        ranks.say(f"step {position.step + 1}: a forward pass gave inf or NaN")
        for tensor, earlier in zip(statistics, earlier_statistics, strict=True):
            tensor.copy_(earlier)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(recipe, position.step, run.settings["steps_per_epoch"])
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if "ema" in run.parts:
        run.parts["ema"].update_parameters(run.parts["model"])
    position.step += 1


def finish_epoch(run: Run, val: data.Images, metrics: dict[str, float]) -> None:
    """Validates, logs and saves. After an overflow, saves and stops wait for the next good step."""
    check_finite(run)
    scored = {"": run.parts["model"]}
    if "ema" in run.parts:  # without its count, which stays on the CPU and so out of NCCL's reach
        scored["ema_"] = run.parts["ema"].module
    watch = None if run.overflows else run.watch
    scores = models.score(scored, val, run.recipe.micro_batch_size, run.args, watch)
    epoch = run.position.epoch + 1
    is_last = epoch == run.recipe.epochs
    if not run.overflows:
        save_or_stop_if_due(run, val)  # a resume would start with this validation
    elif is_last and (run.overflows > 1 or not scores["top5"]):  # there is no next step to ask
        diverged(run)
    # The log goes first: a resume can drop a line, but cannot make up a missing one.
    log_epoch(run, {"epoch": epoch, "step": run.position.step} | metrics | scores)
    run.position = run.position.next_epoch()
    if is_last or not run.overflows:
        save(run)


def log_epoch(run: Run, metrics: dict[str, Any]) -> None:
    summary = "epoch {epoch}: loss {train_loss:.4f}, top-1 {top1:.2f}%, top-5 {top5:.2f}%"
    if "ema" in run.parts:
        summary += ", EMA top-1 {ema_top1:.2f}%"
    ranks.say(summary.format(**metrics))
    if not math.isfinite(metrics["train_loss"]):  # JSON has no such numbers
        metrics["train_loss"] = str(metrics["train_loss"])
    run.logs.add_epoch(metrics)


def save_or_stop_if_due(run: Run, images: data.Images) -> None:
    """A signal or a corrupt image stops the run, but only once it is saved."""
    received, is_due = run.watch.poll()
    complaint = None if run.args.skip_corrupt else data.corrupt_image(images)
    if received or is_due or complaint:
        run.position.keep_generators()
        save(run)
    saved = f"saved after step {run.position.step}. Add --resume to go on"
    if complaint:
        raise DataError(f"{complaint}. The run is {saved}")
    if received:
        ranks.say(f"{signal.Signals(received).name}: {saved}")
        raise SystemExit(128 + received)  # as a shell reports a signal: the run is not finished


def save(run: Run) -> None:
    run.monitor.flush()
    check_finite(run)  # never replace a good checkpoint by a useless one
    job.save_checkpoint(run.args.out / "checkpoint.pt", run.settings, run.parts, run.position)
    run.watch.restart_clock()


def check_finite(run: Run) -> None:
    states = run.parts["optimizer"].state.values()
    moments = [value for state in states for value in state.values() if torch.is_tensor(value)]
    if not all(tensor.isfinite().all() for tensor in (*run.parts["model"].parameters(), *moments)):
        diverged(run)


def diverged(run: Run) -> NoReturn:
    epoch = run.position.epoch + 1
    advice = ", or another --precision" if run.args.precision == "float16" else ""
    raise SystemExit(f"error: diverged in epoch {epoch}. Start again with a lower --lr{advice}")


def evaluate(args: argparse.Namespace) -> None:
    """Prints a line of JSON, and writes no file."""
    path = args.weights or args.out / "checkpoint.pt"
    saved = models.read_weights(path)
    settings = saved.get("settings", {})
    fill_in(args, settings)
    batch_size = args.micro_batch_size or EVALUATION_BATCH_SIZE
    val = data.for_evaluation(args, settings.get("classes"), batch_size)
    weights = {"": saved["model"]}
    if "ema" in saved:
        del saved["ema"]["n_averaged"]
        consume_prefix_in_state_dict_if_present(saved["ema"], "module.")
        weights["ema_"] = saved["ema"]
    scored = {}
    for prefix in weights:
        scored[prefix] = models.make_model(args.model, len(val.classes), args.image_size)
        models.load_weights(scored[prefix], weights[prefix], path)
    scores = models.score(scored, val, batch_size, args)
    if not args.skip_corrupt and (complaint := data.corrupt_image(val)):
        raise DataError(complaint)
    ranks.say(json.dumps(scores))


if __name__ == "__main__":
    main()
