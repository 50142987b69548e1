"""The gradient noise scale of McCandlish et al. (2018), from gradients at two batch sizes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from .._interop.grad_scaler import calling_scaler, left_by_grad_scaler

# The noise scale grows during a run, and a plain mean would never forget the large early gradients.
DECAY = 0.98


@dataclass
class MicroBatch:
    size: int
    batch_size: int
    loss_factor: float
    squares: list[Tensor]  # of each optimizer's gradients, with the loss scale still in them
    loss_scale: Tensor | None = None

    def find_loss_scale(self, optimizer: Optimizer) -> None:
        """Call it from inside the step. A scaler that has unscaled in place tells that nothing."""
        scale, _ = left_by_grad_scaler(optimizer)
        one = torch.ones((), dtype=torch.float32, device=self.squares[0].device)
        if scale is not None:
            self.loss_scale = scale.clone()
        elif (scaler := calling_scaler()) is not None:
            self.loss_scale = scaler.scale(one)

    @property
    def parts(self) -> list[Tensor]:
        return [*self.squares, *(() if self.loss_scale is None else (self.loss_scale,))]

    def square(self, parts: list[NDArray[np.float64]]) -> float:
        """The squared norm of the mean gradient, given `parts` on the host."""
        values = [float(part[0]) for part in parts]
        factor = self.loss_factor * (1.0 if self.loss_scale is None else values.pop())
        return sum(values) / factor**2 if factor else math.nan


class NoiseScale:
    def __init__(self) -> None:
        self._signal = self._noise = 0.0  # moving sums of G² and S

    def add(self, micro_batch: MicroBatch, small: float, large: float) -> dict[str, float]:
        """Takes the squared norms of the two mean gradients, and returns metrics."""
        size, batch_size = micro_batch.size, micro_batch.batch_size
        if math.isfinite(small + large):
            signal = (batch_size * large - size * small) / (batch_size - size)
            self._signal = DECAY * self._signal + signal
            self._noise = DECAY * self._noise + (small - large) / (1 / size - 1 / batch_size)
        if self._signal <= 0 or self._noise <= 0:
            return {}
        return {
            "global/noise_scale": self._noise / self._signal,
            "global/batch_size": float(batch_size),
        }
