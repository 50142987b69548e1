"""The parts of a rule that several optimizers read from a group in the same way."""

from __future__ import annotations

from .. import _options as options
from .._backends.interface import Decay, EpsPlacement, Rule, Trust
from .._options import Group

UNADAPTED = Trust()

ADAM_VARIANTS = {
    "torch": (Decay.DECOUPLED, EpsPlacement.AFTER_CORRECTION),
    "l2": (Decay.COUPLED, EpsPlacement.AFTER_CORRECTION),
    "transformers": (Decay.AFTER_STEP, EpsPlacement.BEFORE_CORRECTION),
}


def momentum_rule(group: Group, trust: Trust = UNADAPTED, *, lr_in_momentum: bool = False) -> Rule:
    """The options of `torch.optim.SGD`."""
    return Rule(
        lr=options.learning_rate(group["lr"]),
        weight_decay=options.non_negative("weight_decay", group["weight_decay"]),
        maximize=options.flag("maximize", group.get("maximize", False)),
        trust=trust,
        momentum=options.non_negative("momentum", group["momentum"]),
        dampening=options.non_negative("dampening", group["dampening"]),
        nesterov=options.flag("nesterov", group["nesterov"]),
        lr_in_momentum=lr_in_momentum,
        rowwise=is_rowwise(group),
    )


def adam_rule(
    group: Group,
    decay: Decay,
    trust: Trust = UNADAPTED,
    *,
    eps_placement: EpsPlacement = EpsPlacement.AFTER_CORRECTION,
    bias_correction: object = True,
    grad_averaging: object = True,
) -> Rule:
    """The options of `torch.optim.Adam`."""
    beta1, beta2 = options.betas(group["betas"])
    return Rule(
        lr=options.learning_rate(group["lr"]),
        weight_decay=options.non_negative("weight_decay", group["weight_decay"]),
        decay=decay,
        maximize=options.flag("maximize", group.get("maximize", False)),
        trust=trust,
        momentum=beta1,
        dampening=beta1 if options.flag("grad_averaging", grad_averaging) else 0.0,
        beta2=beta2,
        eps=options.non_negative("eps", group["eps"]),
        eps_placement=eps_placement,
        bias_correction=options.flag("bias_correction", bias_correction),
        rowwise=is_rowwise(group),
    )


def is_adapted(group: Group) -> bool:
    return options.flag("adapt", group.get("adapt", True))


def is_rowwise(group: Group) -> bool:
    return options.flag("rowwise", group.get("rowwise", False))
