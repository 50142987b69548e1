"""Refuses parameters and gradients that no step could get right."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .._backends import layout
from .._backends.interface import Family, Measure, Rule
from .._options import Group
from .work import Work, label

FLATTENED = (
    "was flattened by FullyShardedDataParallel, which erases the boundaries between layers. Shard "
    "the model with torch.distributed.fsdp.fully_shard instead"
)


class ParameterError(ValueError):
    """Continues a sentence that starts with the parameter's name, which the catcher adds."""


def check_members(groups: Sequence[Group]) -> None:
    """The checks that need no gradient, for when an optimizer is made or extended."""
    seen = set()
    for group in groups:
        for param in group["params"]:
            if id(param) in seen:
                raise ValueError(f"{label(groups, param)} is listed twice: pass it only once")
            seen.add(id(param))
            if _is_materialized(param) and layout.overlaps_itself(param):
                raise ValueError(
                    f"{label(groups, param)} has elements that overlap in memory, as after "
                    "expand(): make it from a clone()"
                )


def check_not_flattened(groups: Sequence[Group]) -> None:
    for group in groups:
        for param in group["params"]:
            if getattr(param, "_fsdp_flattened", False):
                raise ValueError(f"{label(groups, param)} {FLATTENED}")


def has_values(param: Tensor) -> bool:
    """Whether there is a norm to take: it is not lazy, an integer or an 8-bit float."""
    if torch.nn.parameter.is_lazy(param) or param.element_size() < 2:
        return False
    return param.is_floating_point() or param.is_complex()


def _is_materialized(param: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(param) and layout.has_own_memory(param)


def check_disjoint(work: Work) -> None:
    """Two threads would race to write memory that two parameters share."""
    spans = sorted(
        (param.get_device(), param.data_ptr(), param.nbytes, index)
        for index, param in enumerate(work.weights)
        if _is_materialized(param)
        and not param.is_meta
        and param.numel()
        and layout.is_dense(param)
    )
    for (device, start, size, one), (next_device, next_start, _, other) in pairwise(spans):
        if device == next_device and next_start < start + size:
            raise ValueError(
                f"{label(work.groups, work.params[one])} and "
                f"{label(work.groups, work.params[other])} share memory. To tie weights, assign "
                "the same Parameter object to both modules"
            )


def check_weight(weight: Tensor, rule: Rule) -> None:
    if not has_values(weight):
        raise ParameterError(
            f"has dtype {weight.dtype}: use a floating-point type of 16 bits or more"
        )
    if weight.layout is not torch.strided:
        raise ParameterError(f"has layout {weight.layout}: only dense parameters can be stepped")
    if rule.trust.measure is not Measure.NONE and getattr(weight, "_fsdp_flattened", False):
        raise ParameterError(FLATTENED)
    if rule.rowwise and (weight.ndim != 2 or weight.is_complex() or hasattr(weight, "placements")):
        raise ParameterError("is in a rowwise group, which holds only real, unsharded 2-D tables")
    if any(placement.is_partial() for placement in getattr(weight, "placements", ())):
        raise ParameterError("has a Partial placement: redistribute it to Shard or Replicate")


def check_companion(name: str, tensor: object, weight: Tensor) -> Tensor:
    """Checks a gradient or a state tensor against its weight."""
    if not isinstance(tensor, Tensor):
        raise ParameterError(f"has a {type(tensor).__name__} as {name}, where a tensor belongs")
    if tensor.shape != weight.shape:
        raise ParameterError(
            f"has shape {tuple(weight.shape)}, but {name} has shape {tuple(tensor.shape)}. "
            "Replace it with one that fits, or remove it"
        )
    check_backed(name, tensor)
    return tensor


def check_gradient(gradient: Tensor, weight: Tensor, family: Family, rule: Rule) -> None:
    check_companion("its gradient", gradient, weight)
    if gradient.device != weight.device:
        raise ParameterError(
            f"is on {weight.device}, but its gradient is on {gradient.device}: move one of them"
        )
    if gradient.is_complex() != weight.is_complex() or not (
        gradient.is_floating_point() or gradient.is_complex()
    ):
        raise ParameterError(
            f"has dtype {weight.dtype}, but its gradient has dtype {gradient.dtype}: convert it"
        )
    if gradient.layout is torch.strided:
        return
    if rule.rowwise:
        _check_rows(gradient)
        return
    if family is not Family.RESCALE_GRADIENT or not gradient.is_sparse:
        raise ParameterError(
            "has a sparse gradient. Put it in a group with rowwise=True, or make it dense"
        )
    if rule.weight_decay:
        raise ParameterError("has a sparse gradient, so its group needs weight_decay=0")


def _check_rows(gradient: Tensor) -> None:
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        raise ParameterError("needs a gradient of whole rows: convert it with to_sparse(1)")
    rows, values = gradient._indices(), gradient._values()
    if rows.shape != (1, len(values)) or values.shape[1:] != gradient.shape[1:]:
        raise ParameterError("has a sparse gradient whose indices and values do not fit its shape")
    # On a GPU this would be a sync, so there the kernel passes over such rows instead.
    if rows.is_cpu and rows.numel() and not (rows.min() >= 0 and rows.max() < len(gradient)):
        raise ParameterError(f"has {len(gradient)} rows, and its gradient indexes beyond them")


def check_output(output: object, weight: Tensor) -> Tensor:
    output = check_companion("its entry in output_params", output, weight)
    if not (output.is_floating_point() or output.is_complex()):
        raise ParameterError(f"needs a floating-point entry in output_params, not {output.dtype}")
    if output.device != weight.device or (
        _is_materialized(output) and layout.overlaps_itself(output)
    ):
        raise ParameterError(
            f"needs an entry in output_params on {weight.device}, and not expanded"
        )
    return output


def check_backed(name: str, tensor: Tensor) -> None:
    if layout.has_own_memory(tensor) and not layout.is_backed(tensor):
        raise ParameterError(f"has had the memory of {name} freed: restore it before stepping")
