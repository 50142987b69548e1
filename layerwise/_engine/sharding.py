"""DTensors: the kernels step local shards, and the sums of squares are added up between passes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.interface import Sum
from .._backends.precision import working_dtype
from .work import Work, label

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def _dtensors() -> Any:
    """torch's module, which is slow to import. If nobody has imported it, there are no DTensors."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return _dtensors() is not None and isinstance(value, _dtensors().DTensor)


def has_dtensors(tensors: Iterable[Tensor]) -> bool:
    module = _dtensors()
    return module is not None and any(
        issubclass(t, module.DTensor) for t in set(map(type, tensors))
    )


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def locals_of(tensors: list[Tensor]) -> list[Tensor]:
    return list(map(local, tensors)) if has_dtensors(tensors) else tensors


def shard_of(value: Tensor, param: Tensor) -> Tensor:
    """The part of a tensor with the parameter's shape that lines up with its local shard."""
    if not is_dtensor(param):
        return value.full_tensor() if is_dtensor(value) else value
    mesh, placements = param.device_mesh, param.placements
    if not is_dtensor(value):  # a whole copy, as from an unsharded checkpoint
        return local(_dtensors().distribute_tensor(value, mesh, placements, src_data_rank=None))
    return local(value if value.placements == placements else value.redistribute(mesh, placements))


def spread_like(shard: Tensor, param: Tensor) -> Tensor:
    """State must be a DTensor, or a distributed checkpoint would take the shards for replicas."""
    if not is_dtensor(param):
        return shard
    layout = {"shape": param.shape, "stride": param.stride()}
    spread: Tensor = _dtensors().DTensor.from_local(
        shard, param.device_mesh, param.placements, **layout
    )
    return spread


def localise(work: Work) -> Work:
    """The same work on local shards, with partial gradients reduced. `.grad` is left as it is."""
    if not (has_dtensors(work.params) or has_dtensors(work.gradients)):
        return work
    gradients: list[Tensor] = []
    partial: dict[str, tuple[dist.ProcessGroup, list[int]]] = {}
    for index, (param, gradient) in enumerate(zip(work.params, work.gradients, strict=True)):
        if is_dtensor(param) and not (
            is_dtensor(gradient) and gradient.device_mesh == param.device_mesh
        ):
            raise ValueError(
                f"{label(work.groups, param)} is a DTensor, so its gradient must be one on the "
                "same device mesh"
            )
        dims = _summed_dims(gradient, param)
        gradients.append(local(gradient) if dims else shard_of(gradient, param))
        for group in dims:
            partial.setdefault(group.group_name, (group, []))[1].append(index)
    for group, indices in partial.values():
        _sum_over(group, gradients, indices)
    outputs = work.outputs and locals_of(work.outputs)
    return replace(work, shards=locals_of(work.params), gradients=gradients, outputs=outputs)


def _summed_dims(gradient: Tensor, param: Tensor) -> list[dist.ProcessGroup]:
    """The axes to sum a gradient over, if that is all that keeps it from matching its parameter."""
    if not (is_dtensor(gradient) and is_dtensor(param)):
        return []
    groups = []
    for dim, (actual, wanted) in enumerate(zip(gradient.placements, param.placements, strict=True)):
        if getattr(actual, "reduce_op", None) == "sum" and wanted.is_replicate():
            groups.append(param.device_mesh.get_group(dim))
        elif actual != wanted:
            return []
    return groups


def _sum_over(group: dist.ProcessGroup, tensors: list[Tensor], indices: list[int]) -> None:
    """Replaces some of the tensors by their sums over a group, in one collective."""
    chosen = [tensors[index] for index in indices]
    dtypes = [working_dtype(tensor.dtype) for tensor in chosen]
    flat = torch.cat([t.flatten().to(dtype) for t, dtype in zip(chosen, dtypes, strict=True)])
    dist.all_reduce(flat, group=group)
    pieces = flat.split([tensor.numel() for tensor in chosen])
    for index, piece, dtype in zip(indices, pieces, dtypes, strict=True):
        tensors[index] = piece.view(tensors[index].shape).to(dtype)


class Axis(NamedTuple):
    """One axis of a device mesh, and the parameters that are split along it."""

    group: dist.ProcessGroup
    rows: Tensor  # in the sums; on a device that the group can reduce on


def sharded_axes(params: Sequence[Tensor], order: Sequence[int]) -> list[Axis]:
    """`order` lists the parameter in each row of the sums, and may differ between ranks.

    Axes and messages follow the order of the parameters, which does not.
    """
    row_of = {index: row for row, index in enumerate(order)}
    found: dict[str, tuple[DeviceMesh, int, list[int]]] = {}
    for index, param in enumerate(params):
        if not is_dtensor(param):
            continue
        mesh = param.device_mesh
        for dim, placement in enumerate(param.placements):
            if not placement.is_replicate() and mesh.size(dim) > 1:
                found.setdefault(mesh.get_group(dim).group_name, (mesh, dim, []))[2].append(
                    row_of[index]
                )
    return [
        Axis(mesh.get_group(dim), torch.tensor(rows).to(mesh.device_type, non_blocking=True))
        for mesh, dim, rows in found.values()
    ]


def add_up_shards(axes: Sequence[Axis], sums: Tensor) -> Tensor:
    """Completes `sums[pass, parameter]` in place, with one collective for each axis.

    Returns 0, or a non-finite value if the first pass found one in a gradient on any rank. That
    makes ranks agree on a skip even if a tensor that should be the same on all of them is not.
    """
    total = sums[0, :, Sum.GRADIENT].sum()
    alarm = torch.where(total.isfinite(), 0, total)
    for group, rows in axes:
        part = sums.index_select(1, rows)
        message = torch.cat([part.flatten(), alarm[None]])
        dist.all_reduce(message, group=group)
        sums.index_copy_(1, rows, message[:-1].view_as(part))
        alarm = message[-1]
    return alarm
