"""Runs an example as it is, and fails unless it trains and the CUDA kernel takes all our steps."""

import contextlib
import importlib
import json
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.processes import ROOT

from .rehearsal import IS_REHEARSAL

IMAGENET_STEPS_PER_EPOCH = 4  # with --synthetic


@contextlib.contextmanager
def steps_on_the_cuda_kernel(count):
    used = []

    def note(optimizer, *_):
        if hasattr(optimizer, "backends_in_use"):
            used.append(optimizer.backends_in_use)

    with register_optimizer_step_post_hook(note):
        yield
    assert set(used) == {("cuda",)}, f"the steps were taken by {set(used)}"
    assert len(used) == count, f"{len(used)} steps were taken, and not {count}"
    print(f"The CUDA kernel took all {count} steps")


def _example(name):
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        return importlib.import_module(name)


def digits():
    demo = _example("digits")
    rates = demo.LEARNING_RATES[-1:] if IS_REHEARSAL else demo.LEARNING_RATES
    columns = [column for column in demo.COLUMNS if "LARC" in column]
    train, accuracies = demo.train, {}

    def train_and_note(column, lr, data):
        accuracies[column, lr], optimizer = train(column, lr, data)
        return accuracies[column, lr], optimizer

    with (
        mock.patch.multiple(demo, LEARNING_RATES=rates, train=train_and_note),
        steps_on_the_cuda_kernel(len(rates) * len(columns) * demo.STEPS),
    ):
        demo.main()
    for column in columns:
        assert accuracies[column, rates[-1]] > 0.9, f"{column} did not learn at the highest rate"


def imagenet():
    if IS_REHEARSAL:
        epochs, size = 1, "--model squeezenet1_1 --image-size 32 --batch-size 2"
    else:
        epochs, size = 2, "--model resnet50 --batch-size 64 --micro-batch-size 32"
    for preset in ("lars-8k", "larc-adamw"):
        # No loader processes: they need shared memory, of which containers have little.
        flags = f"--synthetic --preset {preset} --epochs {epochs} {size} --workers 0"
        with tempfile.TemporaryDirectory() as folder:
            with steps_on_the_cuda_kernel(epochs * IMAGENET_STEPS_PER_EPOCH):
                _example("imagenet").main([*flags.split(), "--monitor-every", "2", "--out", folder])
            lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        losses = [float(json.loads(line)["train_loss"]) for line in lines]
        assert len(losses) == epochs
        assert all(map(math.isfinite, losses)), f"the losses were {losses}"


if __name__ == "__main__":
    {"digits": digits, "imagenet": imagenet}[sys.argv[1]]()
