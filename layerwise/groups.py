"""The usual split of a model into parameter groups."""

from __future__ import annotations

from typing import Any

from torch import nn

from . import _options as options
from ._engine import checks
from ._interop.shapes import full_shape


def param_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Two groups, named `"decay"` and `"no_decay"`, with the names of their parameters.

    Biases and normalisation scales (every tensor of at most one dimension) get no weight decay and
    no trust ratio, as in the published large-batch recipes.

    Example:
        >>> groups = layerwise.param_groups(torch.nn.Linear(4, 2), weight_decay=0.01)
        >>> [(group["param_names"], group["weight_decay"]) for group in groups]
        [(['weight'], 0.01), (['bias'], 0.0)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    weight_decay = options.non_negative("weight_decay", weight_decay)
    matrices: dict[str, nn.Parameter] = {}
    vectors: dict[str, nn.Parameter] = {}
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"parameter {name!r} has no shape yet: run the model once first")
        (matrices if len(full_shape(param)) > 1 else vectors)[name] = param

    def group(name: str, members: dict[str, nn.Parameter], **keys: Any) -> dict[str, Any]:
        return {"name": name, "params": [*members.values()], "param_names": [*members], **keys}

    groups = [
        group("decay", matrices, weight_decay=weight_decay),
        group("no_decay", vectors, weight_decay=0.0, adapt=False),
    ]
    checks.check_not_flattened(groups)
    return groups
