"""The trust ratio of a layer, in torch. kernels/rules/trust.h states the same in C++."""

import math
from numbers import Integral

import torch
from torch import Tensor

from .. import _options as options
from .._options import Group
from .settings import Measure, Settings


def is_adapted(group: Group) -> bool:
    return options.flag("adapt", group.get("adapt", True))


def is_rowwise(group: Group) -> bool:
    return options.flag("rowwise", group.get("rowwise", False))


def weight_floor_of(group: Group) -> float:
    floor = group.get("weight_floor")
    return 0.0 if floor is None else options.non_negative("weight_floor", floor)


def split_of(group: Group) -> int | str:
    """A group that is not adapted has no ratios, so its tensors stay whole."""
    split = _checked_split(group)
    return split if is_adapted(group) else 1


def _checked_split(group: Group) -> int | str:
    split = group.get("split")
    if split is None:
        return 1
    if isinstance(split, str) and split == "stacks":
        return "stacks"
    if isinstance(split, bool) or not isinstance(split, Integral) or int(split) < 1:
        raise ValueError(f'split must be None, a positive integer or "stacks", not {split!r}')
    if int(split) > 1 and is_rowwise(group):
        raise ValueError("split cannot be used with rowwise=True, where each row is a layer")
    return int(split)


def trust_ratio(
    settings: Settings, sums: Tensor, size: int, lr: Tensor, clip: Tensor, *, includes_lr: bool
) -> tuple[Tensor, Tensor]:
    """The ratio of a layer of `size` elements, and whether it fell back to 1 for a zero norm.

    `includes_lr` says that the measured vector is a step at the learning rate, and not at 1.
    """
    trust = settings.trust
    if trust.ratio_pass is None:
        return torch.ones_like(lr), torch.zeros_like(lr, dtype=torch.bool)
    weight_norm, gradient_norm, measured = sums[trust.ratio_pass].sqrt()
    denominator = measured
    if trust.measure is Measure.GRADIENT:
        measured = clip * gradient_norm
        denominator = measured + settings.weight_decay * weight_norm

    floored_norm = weight_norm.clamp(min=trust.weight_floor * math.sqrt(size))
    allowed = trust.coefficient * floored_norm
    if includes_lr:
        ratio = allowed / (measured + lr * trust.eps)
        ratio = ratio.clamp(max=1) if trust.caps_rate else ratio * lr
    else:
        ratio = allowed / (denominator + trust.eps)
        if trust.caps_rate:
            ratio = torch.where(lr == 0, 1, (ratio / lr).clamp(max=1))
    fell_back = (floored_norm == 0) | (measured == 0)
    return torch.where(fell_back, 1, ratio.clamp(*trust.bounds)), fell_back
