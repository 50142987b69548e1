"""The rules that measure, and limit, an optimizer that takes its own step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .layer import Layer, as_real, times
from .precision import working_dtype
from .rule import Buffers, Rule
from .settings import Settings


class Survey(Rule):
    """Only takes norms. The kernels do that with the first pass of another rule."""

    name = "RescaleGradient"
    writes_weights = False

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("copy",)

    def buffers(self, settings: Settings, weight: Tensor, gradient: Tensor) -> Buffers:
        return {}

    def steps_taken(self, state: Mapping[str, Any], settings: Settings) -> None:
        return None


class RescaleGradient(Survey):
    """Writes the adapted gradient to a copy, for the optimizer to step on."""

    def buffers(self, settings: Settings, weight: Tensor, gradient: Tensor) -> Buffers:
        return {"output": ("copy", gradient.dtype)}

    def apply(self, layer: Layer, ratio: Tensor, fell_back: Tensor) -> tuple[Tensor, ...]:
        assert layer.streams.output is not None
        # Under `maximize`, the optimizer expects to do the negating itself.
        factor = -ratio if layer.settings.maximize else ratio
        gradient = times(factor, layer.decayed_gradient(fell_back))
        layer.write(layer.streams.output, gradient)
        return (layer.weight, layer.gradient, gradient) if layer.is_observed else ()


class RescaleUpdate(Survey):
    """Shrinks a step that has been taken, by comparing it with a copy of the weights."""

    name = "RescaleUpdate"
    writes_weights = measure_includes_lr = True

    def buffers(self, settings: Settings, weight: Tensor, gradient: Tensor) -> Buffers:
        return {"first": ("copy", weight.dtype)}

    def measure(self, layer: Layer) -> tuple[Tensor, ...]:
        assert layer.streams.first is not None
        before = as_real(layer.streams.first.to(working_dtype(layer.streams.first.dtype)))
        return before, before, layer.weight - before

    def apply(self, layer: Layer, ratio: Tensor, fell_back: Tensor) -> tuple[Tensor, ...]:
        before, _, change = self.measure(layer)
        after = as_real(layer.streams.weight)
        shrunk = torch.where(ratio == 1, after, before + times(ratio, change))
        layer.write(layer.streams.weight, shrunk)
        return (before, before, after - before) if layer.is_observed else ()


SURVEY, RESCALE_GRADIENT, RESCALE_UPDATE = Survey(), RescaleGradient(), RescaleUpdate()
