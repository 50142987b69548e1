"""Measures a step that another optimizer takes, against a copy of the weights from before it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _options as options
from .._backends import layout
from .._backends.interface import Controls, Family, Rule, Trust
from .._options import Group, StepOptions
from . import checks, sharding
from .engine import Engine, Outcome
from .work import Work


class Copies:
    """One tensor for each parameter, reused from step to step."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._layouts: object = None

    def beside(self, params: list[Tensor], models: list[Tensor]) -> list[Tensor]:
        """Uninitialised tensors laid out like `params`, with the dtypes of `models`."""
        layouts = [layout.describe(sharding.locals_of(t)).layouts for t in (params, models)]
        if layouts != self._layouts:
            self._tensors = []  # freed first, so that there are never two sets
            with torch.inference_mode(False), torch.no_grad():
                self._tensors = list(map(_empty_beside, params, models))
            self._layouts = layouts
        return self._tensors


def _empty_beside(param: Tensor, model: Tensor) -> Tensor:
    if model.is_sparse:
        return torch.empty_like(model)
    return sharding.spread_like(layout.empty_beside(sharding.local(param), model.dtype), param)


def learning_rate_of(group: Group) -> float | Tensor:
    lr = group.get("lr")
    return 1.0 if lr is None else options.learning_rate(lr)


class UpdateMeter:
    def __init__(self) -> None:
        self._engine = Engine()
        self._snapshots = Copies()

    @staticmethod
    def work_for(groups: Sequence[Group], trusts: Sequence[Trust | None]) -> Work:
        """The weights that may step, in the groups that have a `Trust`."""
        work = Work(Family.RESCALE_UPDATE, groups, [], [], [], [])
        work.read_only = not any(trust and trust.ratio_pass for trust in trusts)
        for group, trust in zip(groups, trusts, strict=True):
            work.rules.append(Rule(learning_rate_of(group), trust=trust or Trust()))
            # A closure may yet give any trainable parameter a gradient.
            params = [
                param
                for param in (group["params"] if trust else ())
                if (param.requires_grad or param.grad is not None) and checks.has_values(param)
            ]
            work.add_group(params, params)
        return work

    @torch.no_grad()
    def snapshot(self, work: Work, step_options: StepOptions) -> None:
        """Also raises now whatever `rescale` would raise after the weights have changed."""
        work.gradients = self._snapshots.beside(work.params, work.params)
        self._engine.prepare(work, {}, step_options)
        _copy(work.gradients, work.params)

    @torch.no_grad()
    def restore(self, work: Work) -> None:
        _copy(work.params, work.gradients)

    def rescale(self, work: Work, step_options: StepOptions, observe: bool) -> Outcome:
        """Shrinks the change since the snapshot by its trust ratio."""
        return self._engine.step(work, {}, step_options, Controls(observe=observe))


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(sharding.locals_of(targets), sharding.locals_of(sources))
