"""Sweeps LARCAdamW's trust coefficient and learning rate, on a small byte-level transformer.

The text is the language reference that ships with Python. It takes a few minutes of one core.
"""

from __future__ import annotations

import argparse
import platform
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import layerwise

from .results_file import ResultsFile, Row

COEFFICIENTS = (None, 0.001, 0.005, 0.02, 0.1)  # None is AdamW, with the same clip
RATES = (0.001, 0.003, 0.01, 0.1, 1.0)
WIDTH, DEPTH, CONTEXT, BATCH_SIZE = 64, 2, 32, 12


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Parameter(0.02 * torch.randn(256, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(DEPTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        hidden = nn.functional.embedding(windows[:, :-1], self.bytes) + self.positions
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        logits = self.head(hidden).flatten(0, 1)
        return nn.functional.cross_entropy(logits, windows[:, 1:].flatten())


def read_windows() -> tuple[Tensor, Tensor]:
    """For training, and for validation."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return windows[512:], windows[:512]


def train(
    data: tuple[Tensor, Tensor], coefficient: float | None, lr: float, seed: int, steps: int
) -> tuple[float, float]:
    """The validation loss, and the mean share of layers that were clipped."""
    torch.manual_seed(seed)
    training, validation = data
    model = Transformer()
    if coefficient is None:
        optimizer = layerwise.AdamW(model.parameters(), lr, max_grad_norm=1.0)
    else:
        optimizer = layerwise.LARCAdamW(model.parameters(), lr, trust_coefficient=coefficient)
    warm_up = steps / 10
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up))
    )
    clipped: list[float] = []

    def note(step: int, metrics: dict[str, float]) -> None:
        clipped.append(metrics["global/clipped_fraction"])

    with layerwise.NormMonitor(optimizer, note, every=max(steps // 30, 1)):
        for _ in range(steps):
            optimizer.zero_grad()
            model(training[torch.randint(len(training), (BATCH_SIZE,))]).backward()
            optimizer.step()
            scheduler.step()
    with torch.no_grad():
        return model(validation).item(), statistics.mean(clipped)


def summarize(runs: list[tuple[float, float]]) -> Row:
    losses, clipped = zip(*runs, strict=True)
    return {
        "loss": statistics.mean(losses),
        "loss_range": max(losses) - min(losses),
        "clipped_fraction": statistics.mean(clipped),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    default = Path(__file__).parent / "results" / "trust-coefficient.json"
    parser.add_argument("--out", type=Path, default=default)
    args = parser.parse_args(argv)
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    results = ResultsFile(args.out, {**versions, "steps": args.steps, "seeds": args.seeds})
    data = read_windows()
    for coefficient in COEFFICIENTS:
        for lr in RATES:
            runs = [train(data, coefficient, lr, seed, args.steps) for seed in range(args.seeds)]
            results.add({"trust_coefficient": coefficient, "lr": lr, **summarize(runs)})
    results.save(finished=True)
    print(results.table())


if __name__ == "__main__":
    main()
