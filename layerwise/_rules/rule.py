"""What all rules share. kernels/rules/rule.h states the same in C++."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .compact import CODES, EXPONENTS
from .layer import Layer, times
from .precision import REMAINDER_DTYPES, working_dtype
from .settings import Measure, Settings

REMAINDER_KEY = "weight_remainder"

Buffers = dict[str, tuple[str, torch.dtype]]  # for each stream, its key in the state and its dtype


class Rule:
    """A subclass names its moments, and says how they `advance` and give a `direction`."""

    name: ClassVar[str]  # of its struct in kernels/rules/
    moments: ClassVar[tuple[str, ...]] = ()  # their keys in the state; at most two
    writes_weights: ClassVar[bool] = True
    measure_includes_lr: ClassVar[bool] = False

    def advance(self, layer: Layer, gradient: Tensor, moments: list[Tensor]) -> Sequence[Tensor]:
        """The moments after one more gradient."""
        raise NotImplementedError

    def direction(self, layer: Layer, gradient: Tensor, moments: list[Tensor]) -> Tensor:
        """The step for a learning rate of 1, from the advanced moments."""
        raise NotImplementedError

    @property
    def state_keys(self) -> tuple[str, ...]:
        coded = (form.format(key) for key in self.moments for form in (CODES, EXPONENTS))
        return ("step", *self.moments, REMAINDER_KEY, *coded)

    def moments_kept(self, settings: Settings) -> tuple[str, ...]:
        return self.moments

    def buffers(self, settings: Settings, weight: Tensor, gradient: Tensor) -> Buffers:
        """What a parameter needs beside its weight."""
        pairs = zip(("first", "second"), self.moments_kept(settings), strict=False)
        dtype = settings.moments or working_dtype(weight.dtype)
        form = CODES if dtype is torch.uint8 else "{}"
        buffers = {stream: (form.format(key), dtype) for stream, key in pairs}
        if weight.dtype in REMAINDER_DTYPES:
            buffers["remainder"] = (REMAINDER_KEY, REMAINDER_DTYPES[weight.dtype])
        return buffers

    def missing_state(self, state: Mapping[str, Any]) -> list[str]:
        """The keys that a parameter's state lacks, unless it has not been started at all."""
        keys = ("step", *self.moments)
        missing = [key for key in keys if not has_moment(state, key)]
        return missing if len(missing) < len(keys) else []

    def steps_taken(self, state: Mapping[str, Any], settings: Settings) -> Any:
        """The count to go on from, as a number or a tensor, or None if the rule keeps none."""
        return 0 if state.get("step") is None else state["step"]

    def measure(self, layer: Layer) -> tuple[Tensor, ...]:
        """The vectors of the measuring pass. To measure an update, the moments advance."""
        vector = layer.decayed_gradient()
        if layer.settings.trust.measure is Measure.UPDATE:
            vector = self._direction(layer, vector, advance=True)
        return layer.weight, layer.gradient, vector

    def apply(self, layer: Layer, ratio: Tensor, fell_back: Tensor) -> tuple[Tensor, ...]:
        """Takes the step. Returns the vectors that a monitor measures, if there is one."""
        gradient = layer.decayed_gradient(fell_back)
        if layer.settings.trust.measure is Measure.UPDATE:
            update = times(layer.lr * ratio, self._direction(layer, gradient, advance=False))
        elif layer.settings.lr_in_momentum:
            update = self._direction(layer, times(layer.lr * ratio, gradient), advance=True)
        else:
            update = times(layer.lr, self._direction(layer, times(ratio, gradient), advance=True))
        before = layer.weight.clone() if layer.is_observed else layer.weight
        stepped = before - update
        layer.write_weight(stepped)
        return (before, layer.gradient, stepped - before) if layer.is_observed else ()

    def _direction(self, layer: Layer, gradient: Tensor, *, advance: bool) -> Tensor:
        if advance and layer.streams.first is not None:
            layer.write_moments(self.advance(layer, gradient, layer.moments()))
        return self.direction(layer, gradient, layer.moments())


def has_moment(state: Mapping[str, Any], key: str) -> bool:
    return state.get(key) is not None or state.get(CODES.format(key)) is not None
