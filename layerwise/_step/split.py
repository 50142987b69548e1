"""How the `split` option divides a tensor into layers, which are blocks of its first dimension."""

from torch import Tensor

from .work import ParameterError

_SMALLEST_STACKED_SIDE = 16  # a convolution's kernel is narrower


def layer_count(param: Tensor, split: int | str) -> int:
    if isinstance(split, str):
        is_stack = param.ndim == 3 and min(param.shape[1:]) >= _SMALLEST_STACKED_SIDE
        return max(len(param), 1) if is_stack else 1
    if split > 1 and (param.ndim == 0 or len(param) % split):
        raise ParameterError(
            f"has shape {tuple(param.shape)}, whose first dimension split={split} does not divide: "
            "put it in a group with another split"
        )
    return split
