"""policy="statistics": the scale that the gradients seen so far call for."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .. import _options as options
from .limits import MAX_SCALE

MEMORY = 100  # steps that the running mean and variance average over
HEADROOM = torch.finfo(torch.float16).max / 4  # where mean + 3 deviations may reach, once scaled
FIRST_VARIANCE = 1.0  # one sample has no spread, so a cautious one stands in and fades

# Gradients that are all zero have either underflowed or are truly zero, as for a masked batch. So
# the scale searches upwards only if they are all that it knows, or persist, and only so far.
ZERO_PATIENCE = 10
SEARCH_FACTOR, SEARCH_LIMIT = 16.0, 2.0**32

# The mean and the variance are of log2 of the largest unscaled gradient element.
FRESH = {"mean": 0.0, "variance": 0.0, "samples": 0.0, "zero_steps": 0.0, "ceiling": MAX_SCALE}
_FLOAT32_EXPONENT_BITS = 0x7F800000


class Statistics:
    def __init__(self) -> None:
        self.values = torch.tensor(list(FRESH.values()), dtype=torch.float32, device="cpu")

    @property
    def ceiling(self) -> Tensor:
        """A view of the highest scale that overflows still allow."""
        return self.values[-1]

    def choose(self, scale: Tensor, largest: Tensor, overflowed: Tensor) -> Tensor:
        """Takes in a step's largest scaled element, in place, and returns the next scale."""
        mean, variance, samples, zero_steps, ceiling = self.values.unbind()
        is_sample = ~overflowed & (largest > 0) & largest.isfinite()
        is_zero = ~overflowed & (largest == 0)

        # What a search has found is too far from the old statistics to be averaged with them.
        count = torch.where(zero_steps >= ZERO_PATIENCE, 1, (samples + 1).clamp(max=MEMORY))
        deviation = largest.log2() - scale.log2() - mean
        spread = (1 - 1 / count) * (variance + deviation.square() / count)
        spread = torch.where(count == 1, FIRST_VARIANCE, spread)
        learned = self.values[:3]
        updated = torch.stack([mean + deviation / count, spread, count])
        learned.copy_(torch.where(is_sample, updated, learned))
        zero_steps.add_(1).mul_(is_zero).clamp_(max=ZERO_PATIENCE)

        wanted = torch.where(samples > 0, HEADROOM * (-mean - 3 * variance.sqrt()).exp2(), scale)
        searches = is_zero & ((samples == 0) | (zero_steps >= ZERO_PATIENCE))
        searched = (scale * SEARCH_FACTOR).clamp(max=SEARCH_LIMIT).maximum(scale)
        return _power_of_two_below(torch.where(searches, searched, wanted).minimum(ceiling))

    def state_dict(self) -> dict[str, float]:
        return dict(zip(FRESH, self.values.tolist(), strict=True))

    def load_state_dict(self, saved: object) -> None:
        if not isinstance(saved, Mapping) or FRESH.keys() - saved.keys():
            raise ValueError(f"a scaler's statistics must hold {list(FRESH)}, not {saved!r}")
        numbers = [options.number(key, saved[key]) for key in FRESH]
        for key, number in zip(FRESH, numbers, strict=True):
            if not math.isfinite(number) or (number < 0 and key != "mean"):
                raise ValueError(f"the {key} in a scaler's statistics cannot be {number}")
        self.values.copy_(torch.tensor(numbers, dtype=torch.float32, device="cpu"))


def _power_of_two_below(value: Tensor) -> Tensor:
    """Clearing the mantissa is exact on every device, which log2 and exp2 need not be."""
    return (value.view(torch.int32) & _FLOAT32_EXPONENT_BITS).view(torch.float32)
