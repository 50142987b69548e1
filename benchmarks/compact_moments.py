"""Whether compact moments train as well as float32 ones: `python -m benchmarks.compact_moments`.

A seed decides the initial weights and the batches, so the formats differ only in their rounding.
"""

from __future__ import annotations

import itertools
import platform
from pathlib import Path

import torch

import layerwise

from .language_model import CONTEXT, TEXT, Transformer, random_batch
from .results_file import ResultsFile, Row

RESULTS = Path(__file__).parent / "results" / "compact-moments.json"
STEPS, SEEDS, FORMATS = 500, (0, 1, 2), ("float32", "bfloat16", "int8")
OPTIMIZERS = {"LARCAdamW": layerwise.LARCAdamW, "AdamW": layerwise.AdamW}
LR = 0.01
WIDTH = 64  # the least at which every block's matrices have enough elements to be compact
TRAINING_TEXT, HELD_OUT_TEXT = TEXT.tensor_split([len(TEXT) * 9 // 10])


def train(name: str, moments: str, seed: int, steps: int = STEPS) -> Row:
    torch.manual_seed(seed)
    model = Transformer(WIDTH)
    optimizer = OPTIMIZERS[name](model.parameters(), lr=LR, moments=moments, max_grad_norm=1.0)
    warm_up = max(steps // 10, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
    )
    for _ in range(steps):
        optimizer.zero_grad()
        model(random_batch(TRAINING_TEXT)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        loss = model(HELD_OUT_TEXT.unfold(0, CONTEXT + 1, CONTEXT)).item()
    state = sum(value.nbytes for each in optimizer.state.values() for value in each.values())
    return {
        "optimizer": name,
        "moments": moments,
        "seed": seed,
        "held_out_loss": loss,
        "state_bytes_per_weight": state / sum(param.numel() for param in model.parameters()),
    }


def main() -> None:
    torch.set_num_threads(1)
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    machine = {"processor": platform.machine(), **versions}
    results = ResultsFile(RESULTS, {"machine": machine, "steps": STEPS, "lr": LR})
    for name, moments, seed in itertools.product(OPTIMIZERS, FORMATS, SEEDS):
        results.add(train(name, moments, seed))
    results.save(finished=True)
    print(results.table())


if __name__ == "__main__":
    main()
