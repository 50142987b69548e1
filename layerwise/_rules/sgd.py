"""SGD with momentum, which LARS builds on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _options as options
from .._options import Group
from .compact import refuse_compact
from .layer import Layer
from .rule import Rule, has_moment
from .settings import Settings
from .trust import is_rowwise


class Sgd(Rule):
    """Its `step` counts only the steps taken with momentum, so 0 says that none has started."""

    name = "Sgd"
    moments = ("momentum_buffer",)

    def advance(self, layer: Layer, gradient: Tensor, moments: list[Tensor]) -> Sequence[Tensor]:
        assert layer.steps_taken is not None
        settings = layer.settings
        averaged = settings.momentum * moments[0] + (1 - settings.dampening) * gradient
        return [torch.where(layer.steps_taken > 0, averaged, gradient)]

    def direction(self, layer: Layer, gradient: Tensor, moments: list[Tensor]) -> Tensor:
        if not moments:
            return gradient
        settings = layer.settings
        return gradient + settings.momentum * moments[0] if settings.nesterov else moments[0]

    def moments_kept(self, settings: Settings) -> tuple[str, ...]:
        return self.moments if settings.momentum else ()

    def missing_state(self, state: Mapping[str, Any]) -> list[str]:
        return []  # torch's SGD keeps no count

    def steps_taken(self, state: Mapping[str, Any], settings: Settings) -> Any:
        if has_moment(state, "momentum_buffer"):
            return 1 if state.get("step") is None else state["step"]
        return 0 if settings.momentum else super().steps_taken(state, settings)


SGD = Sgd()


def sgd_settings(group: Group, **fields: Any) -> Settings:
    """The options of `torch.optim.SGD`."""
    if "moments" not in fields:
        refuse_compact(group)
    return Settings(
        lr=options.learning_rate(group["lr"]),
        weight_decay=options.non_negative("weight_decay", group["weight_decay"]),
        maximize=options.flag("maximize", group.get("maximize", False)),
        momentum=options.non_negative("momentum", group["momentum"]),
        dampening=options.non_negative("dampening", group["dampening"]),
        nesterov=options.flag("nesterov", group["nesterov"]),
        rowwise=is_rowwise(group),
        **fields,
    )
