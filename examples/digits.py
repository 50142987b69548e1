"""Trains on scikit-learn's digits at a large batch, over a wide range of learning rates.

The only change between a plain optimizer and its LARC column is the line that wraps it.
"""

import itertools

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import tqdm

import layerwise

STEPS = 100
BATCH_SIZE = 1024  # of 1,347 training images
LEARNING_RATES = (0.001, 0.01, 0.1, 1.0, 10.0)
COLUMNS = ("SGD", "LARC(SGD)", "AdamW", "LARC(AdamW)")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_data() -> list[Tensor]:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    return [torch.from_numpy(part).to(DEVICE) for part in parts]


def make_optimizer(column: str, model: nn.Module, lr: float) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer
    if "SGD" in column:
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=1e-2)
    if "LARC" in column:
        optimizer = layerwise.LARC(optimizer)
    return optimizer


def train(column: str, lr: float, data: list[Tensor]) -> tuple[float, torch.optim.Optimizer]:
    """Returns the test accuracy, and the optimizer that reached it."""
    train_images, test_images, train_labels, test_labels = data
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    ).to(DEVICE)
    optimizer = make_optimizer(column, model, lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        batch = torch.randperm(len(train_images))[:BATCH_SIZE]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train_images[batch]), train_labels[batch]).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        correct = model(test_images).argmax(1) == test_labels
    return correct.float().mean().item(), optimizer


def main() -> None:
    data = load_data()
    accuracies, backends = {}, set()
    for lr, column in tqdm(list(itertools.product(LEARNING_RATES, COLUMNS)), unit="run"):
        accuracies[lr, column], optimizer = train(column, lr, data)
        if isinstance(optimizer, layerwise.LARC):
            backends.update(optimizer.backends_in_use)

    print(f"\nTest accuracy after {STEPS} steps at batch {BATCH_SIZE}\n")
    print(f"{'lr':>6}", *(f"{column:>12}" for column in COLUMNS))
    for lr in LEARNING_RATES:
        print(f"{lr:>6g}", *(f"{accuracies[lr, column]:>12.1%}" for column in COLUMNS))
    names = ("plain torch" if name == "torch" else f"fused {name} kernel" for name in backends)
    print(f"\nLARC's backend: {', '.join(names)}")


if __name__ == "__main__":
    main()
