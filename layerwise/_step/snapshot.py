"""Copies of the weights, against which a step that an optimizer takes itself is measured."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from .._layers import dtensor
from .._layers.params import PLACE_KEY, State, has_values
from .._layers.pieces import Shards
from .._options import Group
from .._rules.algorithms import RESCALE_UPDATE
from .._rules.history import learning_rate_of
from .._rules.settings import Controls, Settings, Trust
from .stepper import Outcome, Stepper
from .table import Work


def update_work(
    key: Hashable,
    groups: Sequence[Group],
    trusts: Sequence[Trust | None],
    splits: Sequence[int | str],
    check_params: Callable[[], None] | None = None,
) -> Work:
    """Work on the trainable weights of the groups that have a `Trust`, with the present options.

    A table passes over a parameter with no gradient, so each weight is passed as its own gradient.
    """
    frozen, weights = [], list[Tensor | None]()
    for group, trust, split in zip(groups, trusts, splits, strict=True):
        settings = Settings(learning_rate_of(group), trust=trust or Trust(), split=split)
        naming = {key: group[key] for key in ("param_names", PLACE_KEY) if key in group}
        frozen.append({"params": [*group["params"]], "settings": settings, **naming})
        # A closure may yet give any trainable parameter a gradient.
        weights += [
            p if trust and (p.requires_grad or p.grad is not None) and has_values(p) else None
            for p in group["params"]
        ]
    read_only = not any(trust and trust.ratio_pass for trust in trusts)
    return Work(
        key,
        RESCALE_UPDATE,
        frozen,
        itemgetter("settings"),
        check_params=check_params,
        gradients=weights,
        read_only=read_only,
    )


class Snapshot:
    """A copy of the weights. Bad input is refused as it is taken, before any weight has moved."""

    def __init__(self, stepper: Stepper, work: Work) -> None:
        self._stepper, self.work = stepper, work
        self._weights, self._copies = with_copies(work, stepper.prepare(work).buffers, slice(None))
        copy_each(self._copies, self._weights)

    @classmethod
    def of_all(cls, groups: list[Group], shards: Shards | None = None) -> Snapshot:
        """With a stepper of its own, so that the copy is freed with it."""
        work = update_work(None, groups, [Trust()] * len(groups), [1] * len(groups))
        return cls(Stepper(shards=shards), work)

    def restore(self) -> None:
        copy_each(self._weights, self._copies)

    def rescale(self, observe: bool) -> Outcome:
        """Shrinks the change since the snapshot by its trust ratio."""
        return self._stepper.step(self.work, Controls(observe=observe))


def with_copies(work: Work, state: State, section: slice) -> tuple[list[Tensor], list[Tensor]]:
    """The weights that are measured in a section of an `update_work`, and the room for each."""
    weights = [weight for weight in (work.gradients or [])[section] if weight is not None]
    return weights, [state[weight]["copy"] for weight in weights]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    # Up to torch 2.10, one call on CUDA takes every pair to have the dtypes of the first.
    kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(dtensor.locals_of(targets), dtensor.locals_of(sources), strict=True):
        kind = kinds.setdefault((target.dtype, source.dtype), ([], []))
        kind[0].append(target)
        kind[1].append(source)
    with torch.set_grad_enabled(False):
        for kind in kinds.values():
            torch._foreach_copy_(*kind)
