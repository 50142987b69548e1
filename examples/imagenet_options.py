"""The command line of imagenet.py."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

import imagenet_ranks as ranks
import torch
from imagenet_models import model_library
from imagenet_presets import PRESETS

# These are filled in late, because --evaluate takes them from the checkpoint if it can.
MODEL_DEFAULTS = {"model": "resnet50", "image_size": 224}
POSITIVE = (
    *("image_size", "epochs", "batch_size", "micro_batch_size", "lr", "trust_coefficient"),
    *("monitor_every", "checkpoint_minutes"),
)
NOT_NEGATIVE = ("workers", "seed", "weight_decay", "mixup", "cutmix")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Large-batch ImageNet training, under python or torchrun. See docs/imagenet.md."
    )
    add = parser.add_argument_group("the run").add_argument
    add("--preset", choices=PRESETS, help="needed for training; the larc ones are untuned")
    add("--out", type=Path, metavar="RUN", help="needed for training: for logs and the checkpoint")
    add("--resume", action="store_true", help="go on from RUN/checkpoint.pt, if it exists")
    add("--evaluate", action="store_true", help="only score --weights, or RUN/checkpoint.pt")
    add("--checkpoint-minutes", type=float, default=30, help="between saves within an epoch")
    add("--monitor-every", type=int, default=10, metavar="STEPS", help="between samples of norms")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("the data").add_argument
    add("data", nargs="?", type=Path, metavar="DATA", help="holds train/ and val/, or tar shards")
    add("--synthetic", action="store_true", help="noise in place of DATA, 4 steps an epoch")
    add("--image-size", type=int, help="224 by default")
    add("--min-crop-area", type=float, default=0.08, help="smallest random crop, as a share")
    add("--mixup", type=float, metavar="ALPHA", help="blend pairs of images; 0.2 is usual")
    add("--cutmix", type=float, metavar="ALPHA", help="paste patches between images; 1 is usual")
    add("--workers", type=int, default=min(8, os.cpu_count() or 1), help="loaders for each rank")
    add("--check-images", action="store_true", help="first decode all images, to list corrupt ones")
    add("--skip-corrupt", action="store_true", help="name corrupt images, and go on without them")

    add = parser.add_argument_group("the model").add_argument
    add("--model", help="of torchvision or timm, resnet50 by default; timm/NAME insists on timm's")
    add("--weights", type=Path, metavar="FILE", help="start from a state dict or a checkpoint")
    add("--ema", type=float, metavar="DECAY", help="also score a moving average of the weights")
    add("--precision", choices=("float32", "bfloat16", "float16"), default=default_precision())
    add("--compile", action="store_true", help="train through torch.compile")

    add = parser.add_argument_group("changes to the preset").add_argument
    add("--epochs", type=int, help="scales the warm-up too")
    add("--batch-size", type=int, help="over all ranks and accumulation; scales the rate too")
    add("--micro-batch-size", type=int, help="images in one forward pass on one rank")
    add("--lr", type=float, help="peak learning rate")
    add("--weight-decay", type=float)
    add("--trust-coefficient", type=float, help="of LARS or LARC")
    return parser


def default_precision() -> str:
    if ranks.DEVICE.type == "cpu":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(ranks.DEVICE) >= (8, 0) else "float16"


def check(args: argparse.Namespace) -> None:
    if args.synthetic == (args.data is not None):
        raise ValueError("give either DATA or --synthetic")
    if args.evaluate and not (args.weights or args.out):
        raise ValueError("--evaluate needs --weights FILE, or --out RUN with a checkpoint in it")
    if not args.evaluate and not (args.preset and args.out):
        raise ValueError("training needs both --preset and --out")
    for name in POSITIVE:
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0 and finite, not {value}")
    for name in NOT_NEGATIVE:
        if (value := getattr(args, name)) is not None and not 0 <= value < math.inf:
            raise ValueError(
                f"--{name.replace('_', '-')} must be finite and 0 or more, not {value}"
            )
    if not 0 < args.min_crop_area <= 1:
        raise ValueError(f"--min-crop-area must be above 0 and at most 1, not {args.min_crop_area}")
    if args.ema is not None and not 0 < args.ema < 1:
        raise ValueError(f"--ema must be above 0 and below 1, like 0.99, not {args.ema}")
    if args.trust_coefficient and args.preset and PRESETS[args.preset].optimizer == "lamb":
        raise ValueError("LAMB has no --trust-coefficient: its --lr does that job")
    if args.model is not None:
        model_library(args.model)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        check(args)
    except ValueError as error:
        parser.error(str(error))
    args.mixup, args.cutmix = args.mixup or None, args.cutmix or None  # 0 also means off
    if not args.evaluate:
        fill_in(args, MODEL_DEFAULTS)
    return args


def fill_in(args: argparse.Namespace, values: dict[str, object]) -> None:
    for name in MODEL_DEFAULTS:
        if getattr(args, name) is None:
            setattr(args, name, values.get(name, MODEL_DEFAULTS[name]))
