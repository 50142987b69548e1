"""Trains a small classifier with accelerate: gradient clipping, accumulation and a resume."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerwise

EPOCHS = 3
BATCH_SIZE = 32
ACCUMULATED_BATCHES = 2
MAX_GRAD_NORM = 0.25


def make_data() -> TensorDataset:
    points = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
    return TensorDataset(points, points[:, :4].argmax(1))


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    groups = layerwise.param_groups(model, weight_decay=1e-4)
    return layerwise.LARC(torch.optim.SGD(groups, lr=1.0, momentum=0.9), trust_coefficient=0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/examples/accelerate"))
    parser.add_argument("--resume", action="store_true", help="continue the run in --output")
    args = parser.parse_args()

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED_BATCHES)
    loader = DataLoader(make_data(), BATCH_SIZE)
    steps_per_epoch = len(loader) // ACCUMULATED_BATCHES
    model = make_model()
    optimizer = make_optimizer(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, optimizer.defaults["lr"], EPOCHS * steps_per_epoch
    )
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if args.resume:
        accelerator.load_state(args.output)

    steps_taken = scheduler.state_dict()["last_epoch"]  # torch's name for a scheduler's step count
    for epoch in range(steps_taken // steps_per_epoch, EPOCHS):
        for points, labels in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(points), labels)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(args.output)
        accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
