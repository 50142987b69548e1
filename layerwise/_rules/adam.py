"""Adam in all its variants, which LAMB builds on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _options as options
from .._options import Group
from .compact import refuse_compact
from .layer import Layer, times
from .rule import Rule
from .settings import Decay, EpsPlacement, Settings
from .trust import is_rowwise

VARIANTS = {
    "torch": (Decay.DECOUPLED, EpsPlacement.AFTER_CORRECTION),
    "l2": (Decay.COUPLED, EpsPlacement.AFTER_CORRECTION),
    "transformers": (Decay.AFTER_STEP, EpsPlacement.BEFORE_CORRECTION),
}


class Adam(Rule):
    name = "Adam"
    moments = ("exp_avg", "exp_avg_sq")

    def advance(self, layer: Layer, gradient: Tensor, moments: list[Tensor]) -> Sequence[Tensor]:
        settings, (mean, square) = layer.settings, moments
        return (
            settings.momentum * mean + (1 - settings.dampening) * gradient,
            settings.beta2 * square + (1 - settings.beta2) * gradient * gradient,
        )

    def direction(self, layer: Layer, gradient: Tensor, moments: list[Tensor]) -> Tensor:
        assert layer.steps_taken is not None
        settings, (mean, square) = layer.settings, moments
        count = layer.steps_taken.to(layer.lr.dtype) + 1
        correction1 = root_correction2 = torch.ones_like(count)
        if settings.bias_correction:
            correction1 = 1 - settings.momentum**count
            root_correction2 = (1 - settings.beta2**count).sqrt()
        step_size = root_correction2 / correction1
        if settings.eps_placement is EpsPlacement.INSIDE_ROOT:
            root = (square + settings.eps).sqrt()
        elif settings.eps_placement is EpsPlacement.BEFORE_CORRECTION:
            root = square.sqrt() + settings.eps
        else:
            root = square.sqrt() + (settings.eps * root_correction2).to(square.dtype)

        if settings.decay is Decay.COUPLED:
            return times(step_size, mean / root)
        # An infinite weight, as in a mask, must stay as it is and not meet its own decay.
        decay = settings.weight_decay * layer.weight.nan_to_num(nan=torch.nan)
        if settings.decay is Decay.CORRECTED:
            return times(step_size, mean / root + decay)
        if settings.decay is Decay.AFTER_STEP:
            step_size = step_size * (1 - layer.lr * settings.weight_decay)
        return times(step_size, mean / root) + decay


ADAM = Adam()


def adam_settings(
    group: Group,
    decay: Decay,
    eps_placement: EpsPlacement = EpsPlacement.AFTER_CORRECTION,
    *,
    bias_correction: object = True,
    grad_averaging: object = True,
    **fields: Any,
) -> Settings:
    """The options of `torch.optim.Adam`."""
    if "moments" not in fields:
        refuse_compact(group)
    beta1, beta2 = options.betas(group["betas"])
    return Settings(
        lr=options.learning_rate(group["lr"]),
        weight_decay=options.non_negative("weight_decay", group["weight_decay"]),
        decay=decay,
        maximize=options.flag("maximize", group.get("maximize", False)),
        momentum=beta1,
        dampening=beta1 if options.flag("grad_averaging", grad_averaging) else 0.0,
        beta2=beta2,
        eps=options.non_negative("eps", group["eps"]),
        eps_placement=eps_placement,
        bias_correction=options.flag("bias_correction", bias_correction),
        rowwise=is_rowwise(group),
        **fields,
    )
