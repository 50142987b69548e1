"""What one step is asked to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, is_

from torch import Tensor

from .._backends.interface import Family, Rule
from .._options import Group

_gradient_of = attrgetter("grad")


@dataclass(slots=True)
class Work:
    """The parameters that step, group after group, and what goes with each."""

    family: Family
    groups: Sequence[Group]
    rules: list[Rule]  # one for each group
    counts: list[int]  # how many of `params` each group has
    params: list[Tensor]
    gradients: list[Tensor]
    outputs: list[Tensor] | None = None
    read_only: bool = False  # no weight changes, so they may share memory
    shards: list[Tensor] | None = None  # the local parts of `params`, if any is a DTensor

    @property
    def weights(self) -> list[Tensor]:
        return self.shards or self.params

    @classmethod
    def of(cls, family: Family, groups: Sequence[Group], rules: list[Rule]) -> Work:
        """All the parameters that have a gradient."""
        work = cls(family, groups, rules, [], [], [])
        for group in groups:
            params = group["params"]
            work.add_group(params, list(map(_gradient_of, params)))
        return work

    @classmethod
    def for_survey(cls, groups: Sequence[Group]) -> Work:
        """For when only the norms of the gradients are wanted."""
        return cls.of(Family.RESCALE_GRADIENT, groups, [Rule(lr=1.0)] * len(groups))

    def add_group(self, params: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        if any(map(is_, gradients, repeat(None))):
            present = [gradient is not None for gradient in gradients]
            params, gradients = list(compress(params, present)), list(compress(gradients, present))
        self.params += params
        self.gradients += gradients  # type: ignore[arg-type]
        self.counts.append(len(params))

    def group_indices(self) -> list[int]:
        return [group for group, count in enumerate(self.counts) for _ in range(count)]


def label(groups: Sequence[Group], param: Tensor) -> str:
    """How a message refers to a parameter."""
    for number, group in enumerate(groups):
        for position, candidate in enumerate(group["params"]):
            if candidate is param:
                names = group.get("param_names", ())
                if position < len(names):
                    return f"parameter {names[position]!r}"
                return f"parameter {position} of group {number}"
    return "a parameter"
