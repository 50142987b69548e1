"""Large-batch ImageNet training, under python or torchrun. See docs/imagenet.md."""

from __future__ import annotations

import argparse
import copy
import json
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import imagenet_data as data
import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from tqdm import tqdm

import layerwise

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    batch_size: int
    lr: float
    epochs: int
    warmup_epochs: float
    decay: str
    weight_decay: float
    momentum: float = 0.9  # β₁ in LAMB and AdamW
    final_lr: float = 0.0
    label_smoothing: float = 0.1
    micro_batch_size: int = 128  # what BatchNorm sees


PRESETS = {
    # MLPerf's reference settings for ResNet-50.
    "lars-8k": Recipe("lars", 8192, 17.0, 44, 5, "quadratic", 2e-4, 0.9, 1e-4, micro_batch_size=64),
    "lars-32k": Recipe("lars", 32768, 21.2, 58, 16, "quadratic", 2.5e-5, 0.94, 1e-4),
    # From fastalgo/imagenet_resnet50_lamb.
    "lamb-32k": Recipe("lamb", 32768, 0.04, 90, 20, "linear", 1.5),
    # Untuned starting points, with no published result behind them.
    "larc-sgd": Recipe("larc-sgd", 8192, 3.2, 90, 5, "cosine", 1e-4),
    "larc-adamw": Recipe("larc-adamw", 8192, 0.008, 90, 5, "cosine", 0.05),
}
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "quadratic": lambda done: (1 - done) ** 2,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", nargs="?", type=Path, metavar="DATA", help="holds train/CLASS/ and val/CLASS/")
    add("--synthetic", action="store_true", help="noise in place of DATA, 4 steps an epoch")
    add("--preset", choices=PRESETS, required=True, help="the larc ones are untuned")
    add("--out", type=Path, required=True, metavar="RUN", help="for the logs and the checkpoint")
    add("--resume", action="store_true", help="go on from RUN/checkpoint.pt, if it exists")
    add("--model", default="resnet50", help="a classifier of torchvision")
    add("--image-size", type=int, default=224)
    add("--epochs", type=int, help="scales the warm-up too")
    add("--batch-size", type=int, help="over all ranks and accumulation; scales the rate too")
    add("--micro-batch-size", type=int, help="images in one forward pass on one rank")
    add("--lr", type=float, help="peak learning rate")
    add("--min-crop-area", type=float, default=0.08, help="smallest random crop, as a share")
    add("--workers", type=int, default=min(8, os.cpu_count() or 1), help="loaders for each rank")
    add("--precision", choices=("float32", "bfloat16", "float16"), default=default_precision())
    add("--compile", action="store_true", help="train through torch.compile")
    add("--check-images", action="store_true", help="first decode all images, to list corrupt ones")
    add("--monitor-every", type=int, default=10, metavar="STEPS", help="between samples of norms")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    if args.synthetic == (args.data is not None):
        parser.error("give either DATA or --synthetic")
    if args.model not in torchvision.models.list_models(torchvision.models):
        parser.error(f"--model {args.model} is not one of torchvision's classifiers, like resnet50")
    for name in ("image_size", "epochs", "batch_size", "micro_batch_size", "lr", "monitor_every"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be above 0 and finite, not {value}")
    if min(args.workers, args.seed) < 0:
        parser.error("--workers and --seed must not be negative")
    if not 0 < args.min_crop_area <= 1:
        parser.error(f"--min-crop-area must be above 0 and at most 1, not {args.min_crop_area}")
    return args


def default_precision() -> str:
    if DEVICE.type == "cpu":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(DEVICE) >= (8, 0) else "float16"


def make_recipe(args: argparse.Namespace) -> Recipe:
    preset = PRESETS[args.preset]
    epochs, batch_size = args.epochs or preset.epochs, args.batch_size or preset.batch_size
    if batch_size % RANKS:
        raise SystemExit(f"error: make --batch-size a multiple of {RANKS} ranks, not {batch_size}")
    share = batch_size // RANKS
    micro_batch_size = args.micro_batch_size or min(preset.micro_batch_size, share)
    if share % micro_batch_size:
        fitting = max(size for size in range(1, micro_batch_size) if share % size == 0)
        raise SystemExit(
            f"error: the batch of {batch_size} is not a multiple of {RANKS} rank(s) times the "
            f"micro-batch of {micro_batch_size}. Use --micro-batch-size {fitting}, or a "
            f"--batch-size that {RANKS * micro_batch_size} divides"
        )
    # The usual rules of thumb: linear for momentum, and the square root for Adam's relatives.
    exponent = 1.0 if preset.optimizer in ("lars", "larc-sgd") else 0.5
    return replace(
        preset,
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        lr=args.lr or preset.lr * (batch_size / preset.batch_size) ** exponent,
        epochs=epochs,
        warmup_epochs=preset.warmup_epochs * epochs / preset.epochs,
    )


def learning_rate(recipe: Recipe, step: int, steps_per_epoch: int) -> float:
    warmup = round(recipe.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return recipe.lr * (step + 1) / warmup
    done = (step - warmup) / (recipe.epochs * steps_per_epoch - warmup)
    final_lr = min(recipe.final_lr, recipe.lr)
    return final_lr + (recipe.lr - final_lr) * DECAYS[recipe.decay](done)


def make_optimizer(recipe: Recipe, model: nn.Module) -> Optimizer:
    groups = layerwise.param_groups(model, recipe.weight_decay)
    lr, momentum, betas = recipe.lr, recipe.momentum, (recipe.momentum, 0.999)
    # With fused_unscale, step() is called even on overflow, so the monitor keeps our step count.
    if recipe.optimizer == "lars":
        return layerwise.LARS(groups, lr, momentum, eps=0, lr_in_momentum=True, fused_unscale=True)
    if recipe.optimizer == "lamb":
        return layerwise.LAMB(
            groups, lr, betas, bias_correction=False, max_grad_norm=1.0, fused_unscale=True
        )
    if recipe.optimizer == "larc-sgd":
        return layerwise.LARC(torch.optim.SGD(groups, lr, momentum), fused_unscale=True)
    return layerwise.LARC(torch.optim.AdamW(groups, lr, betas), fused_unscale=True)


def load_data(args: argparse.Namespace, batch_size: int) -> tuple[data.Images, data.Images]:
    if args.synthetic:
        noise, size = data.SyntheticImages, args.image_size
        return noise(4 * batch_size, size), noise(batch_size, size)
    train, val = data.load_folders(args.data, args.image_size, args.min_crop_area)
    if len(train) < batch_size:
        raise SystemExit(
            f"error: {len(train)} training images do not fill one batch of {batch_size}. "
            "Lower --batch-size"
        )
    if args.check_images:
        data.check_images(train, val)
    return train, val


def make_model(name: str, classes: int, image_size: int) -> nn.Module:
    options: dict[str, Any] = {"num_classes": classes}
    if name.startswith("vit_"):
        options.update(image_size=image_size)
    if name in ("googlenet", "inception_v3"):
        options.update(aux_logits=False, init_weights=True)
    try:
        model = torchvision.models.get_model(name, **options)
    except AssertionError as error:
        raise SystemExit(f"error: {name} refuses --image-size {image_size}: {error}") from error
    return cast(nn.Module, model.to(DEVICE, memory_format=torch.channels_last))


def make_loader(
    images: data.Images, batches: Iterable[list[data.Key]], workers: int
) -> DataLoader[data.Sample]:
    pinned = DEVICE.type == "cuda"
    return DataLoader(images, batch_sampler=batches, num_workers=workers, pin_memory=pinned)


def forward(network: nn.Module, images: Tensor, precision: str) -> Tensor:
    images = images.to(DEVICE, memory_format=torch.channels_last, non_blocking=True)
    with torch.autocast(DEVICE.type, getattr(torch, precision), enabled=precision != "float32"):
        logits: Tensor = network(images)
    return logits.float()


def rehearse(network: nn.Module, args: argparse.Namespace, micro_batch_size: int) -> None:
    """A pass that leaves no trace, and shows at once whether the micro-batch fits.

    DistributedDataParallel regroups its buckets after the first pass, which changes the order of
    its sums. Without this one, the first step after a resume would round differently.
    """
    buffers = copy.deepcopy(list(network.buffers()))
    images = torch.randn(micro_batch_size, 3, args.image_size, args.image_size)
    try:
        forward(network, images, args.precision).mean().backward()
    except (AssertionError, RuntimeError, ValueError) as error:
        raise SystemExit(
            f"error: {args.model} cannot train with --micro-batch-size {micro_batch_size} at "
            f"--image-size {args.image_size}: {error}"
        ) from error
    network.zero_grad()
    for buffer, saved in zip(network.buffers(), buffers, strict=True):
        buffer.copy_(saved)


def sum_over_ranks(values: Tensor) -> list[float]:
    if RANKS > 1:
        dist.all_reduce(values)
    return values.tolist()


def train_epoch(
    network: nn.Module,
    optimizer: Optimizer,
    scaler: GradScaler,
    train: data.Images,
    recipe: Recipe,
    epoch: int,
    args: argparse.Namespace,
    progress: tqdm[Any],
) -> dict[str, float]:
    steps_per_epoch = len(train) // recipe.batch_size
    accumulation = recipe.batch_size // (RANKS * recipe.micro_batch_size)
    batches = data.training_batches(
        len(train), recipe.batch_size, recipe.micro_batch_size, RANK, RANKS, [args.seed, epoch]
    )
    start, waited = time.perf_counter(), 0.0
    loader = iter(make_loader(train, batches, args.workers))
    # Dropout then depends on no earlier epoch, so a checkpoint needs no generator states.
    torch.manual_seed(hash((args.seed, epoch, RANK)) % 2**32)
    loss_sum = torch.zeros(1, device=DEVICE)
    network.train()
    for step in range(epoch * steps_per_epoch, (epoch + 1) * steps_per_epoch):
        for index in range(accumulation):
            asked = time.perf_counter()
            images, labels = next(loader)
            waited += time.perf_counter() - asked
            skip_all_reduce = RANKS > 1 and index < accumulation - 1
            with network.no_sync() if skip_all_reduce else nullcontext():  # type: ignore[operator]
                loss = nn.functional.cross_entropy(
                    forward(network, images, args.precision),
                    labels.to(DEVICE, non_blocking=True),
                    label_smoothing=recipe.label_smoothing,
                )
                scaler.scale(loss / accumulation).backward()
            loss_sum += loss.detach()
            wait_share = waited / (time.perf_counter() - start)
            progress.set_postfix_str(f"data wait {wait_share:.0%}", refresh=False)
            progress.update(RANKS * recipe.micro_batch_size)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(recipe, step, steps_per_epoch)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    mean_loss = sum_over_ranks(loss_sum)[0] / (steps_per_epoch * accumulation * RANKS)
    seconds = time.perf_counter() - start
    return {
        "lr": optimizer.param_groups[0]["lr"],
        "train_loss": mean_loss,
        "images_per_second": steps_per_epoch * recipe.batch_size / seconds,
        "data_wait": waited / seconds,
    }


@torch.no_grad()
def evaluate(
    model: nn.Module, val: data.Images, batch_size: int, args: argparse.Namespace
) -> dict[str, float]:
    """Takes the bare model: the ranks run unequal numbers of batches, and must not sync in them."""
    if RANKS > 1:
        for buffer in model.buffers():  # all ranks score the statistics that the checkpoint gets
            dist.broadcast(buffer, src=0)
    model.eval()
    counts = torch.zeros(3, dtype=torch.int64, device=DEVICE)
    batches = data.validation_batches(len(val), batch_size, RANK, RANKS)
    for images, labels in make_loader(val, batches, args.workers):
        guesses = forward(model, images, args.precision).topk(min(5, len(val.classes))).indices
        hits = guesses == labels.to(DEVICE, non_blocking=True)[:, None]
        counts[0] += hits[:, 0].sum()
        counts[1] += hits.sum()
        counts[2] += len(labels)
    top1, top5, seen = sum_over_ranks(counts)
    return {"top1": 100 * top1 / seen, "top5": 100 * top5 / seen, "val_images": seen}


def save_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load_checkpoint(path: Path, settings: dict[str, Any], parts: dict[str, Any]) -> int:
    """Returns the number of finished epochs."""
    try:
        checkpoint = torch.load(path, map_location="cpu")
        saved = checkpoint["settings"]
    except Exception as error:  # a damaged pickle raises many kinds
        raise SystemExit(f"error: {path} is not a checkpoint of this script: {error!r}") from error
    if changed := [name for name in settings if saved.get(name) != settings[name]]:
        changes = (f"{name} was {saved.get(name)!s:.60}" for name in changed)
        raise SystemExit(
            f"error: {path} is from a run with other settings: {', '.join(changes)}. "
            "Repeat that run's options, or choose another --out"
        )
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    return int(checkpoint["epoch"])


def rewind_log(path: Path, step: int) -> None:
    """Drops what a killed run logged after its last checkpoint."""
    with path.open("a+b") as file:
        file.seek(0)
        kept = (line for line in file if line.endswith(b"\n") and json.loads(line)["step"] <= step)
        file.truncate(sum(map(len, kept)))


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(message)


def run(args: argparse.Namespace) -> None:
    recipe = make_recipe(args)
    checkpoint_path = args.out / "checkpoint.pt"
    metrics_path, norms_path = args.out / "metrics.jsonl", args.out / "norms.jsonl"
    if checkpoint_path.exists() and not args.resume:
        raise SystemExit(f"error: {checkpoint_path} exists. Add --resume, or choose another --out")
    train, val = load_data(args, recipe.batch_size)
    steps_per_epoch = len(train) // recipe.batch_size
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"error: cannot make the folder for --out: {error}") from error

    torch.manual_seed(args.seed)
    model = make_model(args.model, len(train.classes), args.image_size)
    optimizer = make_optimizer(recipe, model)
    scaler = GradScaler(DEVICE.type, enabled=args.precision == "float16")
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scaler": scaler}
    settings = asdict(recipe) | {"classes": train.classes}
    for name in ("model", "image_size", "min_crop_area", "precision", "seed"):
        settings[name] = getattr(args, name)
    del settings["micro_batch_size"]  # a run may move to other hardware
    settings["steps_per_epoch"] = steps_per_epoch
    first_epoch = 0
    if checkpoint_path.exists():
        first_epoch = load_checkpoint(checkpoint_path, settings, parts)
    if sum_over_ranks(torch.tensor([int(first_epoch > 0)], device=DEVICE))[0] not in (0, RANKS):
        raise SystemExit(
            f"error: only some ranks see {checkpoint_path}. Put --out on a shared disk"
        )

    network: nn.Module = DistributedDataParallel(model) if RANKS > 1 else model
    if args.compile:
        network = cast(nn.Module, torch.compile(network))
    rehearse(network, args, recipe.micro_batch_size)

    first_step, epoch_images = first_epoch * steps_per_epoch, steps_per_epoch * recipe.batch_size
    if RANK == 0:
        rewind_log(metrics_path, first_step)
        rewind_log(norms_path, first_step)
    say(f"{recipe}\n{args.model} in {args.precision} on {RANKS} {DEVICE.type} rank(s)")
    say(f"{len(train):,} training and {len(val):,} validation images, {len(val.classes)} classes")
    say(f"{steps_per_epoch} steps an epoch; {first_epoch} of {recipe.epochs} epochs are done")
    monitor = layerwise.NormMonitor(
        optimizer, norms_path, every=args.monitor_every, model=model, start_step=first_step
    )
    progress = tqdm(
        initial=first_epoch * epoch_images,
        total=recipe.epochs * epoch_images,
        unit="img",
        unit_scale=True,
        smoothing=0,  # the mean since the start, so that the time left allows for validation
        disable=RANK != 0,
    )
    with monitor, progress:
        for epoch in range(first_epoch, recipe.epochs):
            progress.set_description(f"epoch {epoch + 1}/{recipe.epochs}")
            metrics: dict[str, Any] = {"epoch": epoch + 1, "step": (epoch + 1) * steps_per_epoch}
            metrics |= train_epoch(network, optimizer, scaler, train, recipe, epoch, args, progress)
            monitor.flush()
            if not all(param.isfinite().all() for param in model.parameters()):
                raise SystemExit(
                    f"error: diverged in epoch {epoch + 1}. Start again at a lower --lr"
                )
            metrics |= evaluate(model, val, recipe.micro_batch_size, args)
            summary = "epoch {epoch}: loss {train_loss:.4f}, top-1 {top1:.2f}%, top-5 {top5:.2f}%"
            say(summary.format(**metrics))
            if not math.isfinite(metrics["train_loss"]):  # JSON has no such numbers
                metrics["train_loss"] = str(metrics["train_loss"])
            if RANK == 0:
                # The log goes first: a resume can drop a line, but cannot make up a missing one.
                with metrics_path.open("a") as file:
                    print(json.dumps(metrics), file=file)
                states = {name: part.state_dict() for name, part in parts.items()}
                save_checkpoint(
                    {"epoch": epoch + 1, "settings": settings, **states}, checkpoint_path
                )


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
        torch.backends.cudnn.benchmark = True
    if RANKS > 1:
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    try:
        run(args)
    except data.DataError as error:
        # An error from a loader's worker has that worker's traceback ahead of the message.
        raise SystemExit(f"error: {str(error).rpartition('DataError: ')[2].strip()}") from None
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
