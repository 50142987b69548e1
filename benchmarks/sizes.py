"""How large the benchmarks' problems are: at full size, and under `--tiny`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .models import MODELS, Shapes


class Sizes(NamedTuple):
    model: Callable[[str], Shapes]
    divisor: int  # of every other count of tensors, rows, elements or steps

    def __call__(self, full_size: int) -> int:
        return max(full_size // self.divisor, 1)


def _few_small_tensors(model: str) -> Shapes:
    return [tuple(min(length, 8) for length in shape) for shape in MODELS[model]()[:4]]


FULL = Sizes(lambda model: MODELS[model](), 1)
TINY = Sizes(_few_small_tensors, 500)
