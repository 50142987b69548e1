"""DTensors: the kernels step local shards, and the sums of squares are added up between passes."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from .._backends.abi import NO_GRADIENT
from .._backends.executor import Executor
from .._options import Group
from .._rules.precision import working_dtype
from .._rules.settings import Settings, Sum
from .split import layer_count
from .work import Work, label, naming

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Value = TypeVar("Value")


def dtensor_type() -> Any:
    """None unless someone has imported torch's module, which is slow: then there are none."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return (cls := dtensor_type()) is not None and isinstance(value, cls)


def has_dtensors(values: Iterable[object]) -> bool:
    cls = dtensor_type()
    return cls is not None and any(issubclass(found, cls) for found in set(map(type, values)))


def local(value: Value) -> Value | Tensor:
    return value._local_tensor if is_dtensor(value) else value


def locals_of(tensors: list[Tensor]) -> list[Tensor]:
    return list(map(local, tensors)) if has_dtensors(tensors) else tensors


def shard_of(value: Tensor, param: Tensor) -> Tensor:
    """The part of a tensor with the parameter's shape that lines up with its local shard."""
    if not is_dtensor(param):
        return value.full_tensor() if is_dtensor(value) else value
    mesh, placements = param.device_mesh, param.placements
    if not is_dtensor(value):  # a whole copy, as from an unsharded checkpoint
        return _local_part(value, param, range(value.ndim))
    return local(value if value.placements == placements else value.redistribute(mesh, placements))


def _local_part(whole: Tensor, param: DTensor, dims: range) -> Tensor:
    """Cuts as the parameter is cut along `dims`. Unlike torch's way, it stays on its device."""
    mesh = param.device_mesh
    for axis, placement in enumerate(param.placements):
        if getattr(placement, "dim", None) in dims:
            cut: Any = placement
            pieces, _ = cut._split_tensor(whole, mesh.size(axis), with_padding=False)
            whole = pieces[mesh.get_local_rank(axis)]
    return whole


def local_layer_rows(param: Tensor, layers: int) -> list[int]:
    """For each layer, how many indices of the first dimension this rank holds. It may be none."""
    if not is_dtensor(param) or not len(param):
        return [len(param) // layers] * layers
    held = _local_part(torch.arange(len(param), device="cpu"), param, range(1))
    return torch.bincount(held // (len(param) // layers), minlength=layers).tolist()


def spread_like(shard: Tensor, param: Tensor, shape: torch.Size | None = None) -> Tensor:
    """State must be a DTensor, or a distributed checkpoint would take the shards for replicas.

    `DTensor.from_local` would move it to the mesh's device, and away from an offloaded weight.
    """
    if not is_dtensor(param):
        return shard
    spec: Any = param._spec
    meta = spec.tensor_meta._replace(dtype=shard.dtype)
    if shape is not None:
        meta = meta._replace(shape=shape, stride=torch.empty(shape, device="meta").stride())
    return cast(Tensor, dtensor_type()(shard, replace(spec, tensor_meta=meta), requires_grad=False))


def local_gradients(work: Work, params: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradients of the local shards, with partial ones reduced. `.grad` is left as it is."""
    gradients: list[Any] = list(work.gradients or [param.grad for param in params])
    partial: dict[str, tuple[dist.ProcessGroup, list[int]]] = {}
    for index, (param, gradient) in enumerate(zip(params, gradients, strict=True)):
        if gradient is None:
            continue
        if is_dtensor(param) and not (
            is_dtensor(gradient) and gradient.device_mesh == param.device_mesh
        ):
            raise ValueError(
                f"{label(work.groups, param)} is a DTensor, so its gradient must be one on the "
                "same device mesh"
            )
        dims = _summed_dims(gradient, param)
        gradients[index] = local(gradient) if dims else shard_of(gradient, param)
        for group in dims:
            partial.setdefault(group.group_name, (group, []))[1].append(index)
    for group, indices in partial.values():
        _sum_over(group, gradients, indices)
    return gradients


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
    """One axis of a device mesh, and the parameters that are sharded along it.

    Its message has a place for each of their layers, admitted or not, so all ranks' line up.
    """

    process_group: dist.ProcessGroup
    members: NDArray[np.intp]  # those parameters, in the table
    groups: set[int]  # the parameter groups that they are in
    length: int  # of the message, in layers
    rows: Tensor  # in this rank's sums, on a device that the process group can reduce on
    places: Tensor  # of those rows, in the message


def axes_of(
    groups: Sequence[Group],
    params: Sequence[Tensor],
    group_numbers: Sequence[int],
    settings: Sequence[Settings],
    executors: Sequence[Executor],
) -> list[Axis]:
    first_rows, row = {}, 0
    for executor in executors:
        for index, count in zip(executor.indices.tolist(), executor.layer_counts, strict=True):
            first_rows[index], row = row, row + int(count)
    found: dict[str, tuple[dist.ProcessGroup, str, list[int]]] = {}
    for index, param in enumerate(params):
        for dim, placement in enumerate(param.placements) if is_dtensor(param) else ():
            mesh = cast("DTensor", param).device_mesh
            if not placement.is_replicate() and mesh.size(dim) > 1:
                group, device = mesh.get_group(dim), local(param).device.type
                if f"{device}:" not in dist.get_backend_config(group):  # as when offloaded
                    device = mesh.device_type
                found.setdefault(group.group_name, (group, device, []))[2].append(index)

    axes = []
    for group, _, members in found.values():
        rows, places, length = list[int](), list[int](), 0
        for index in members:
            with naming(groups, params[index]):
                count = layer_count(params[index], settings[group_numbers[index]].split)
            if index in first_rows:
                rows += range(first_rows[index], first_rows[index] + count)
                places += range(length, length + count)
            length += count
        device = next(iter(found.values()))[1]  # all axes work on one copy of the sums
        both = torch.tensor([rows, places], dtype=torch.int64, device="cpu")
        both = both.to(device, non_blocking=True)
        numbers = {group_numbers[index] for index in members}
        axes.append(Axis(group, np.array(members), numbers, length, *both))
    return axes


def add_up_shards(axes: Sequence[Axis], sums: Tensor, addresses: NDArray[np.uint64]) -> Tensor:
    """Completes `sums[pass, layer]` in place, with one collective for each axis.

    Returns 0, or a non-finite value if the first pass found one in a gradient on any rank. That
    makes ranks agree on a skip even if a tensor that should be the same on all of them is not.
    """
    total = sums[0, :, Sum.GRADIENT].sum()
    alarm, discord = torch.where(total.isfinite(), 0, total), torch.zeros_like(total)
    for axis in axes:
        part = sums.new_zeros(len(sums), axis.length, len(Sum))
        part.index_copy_(1, axis.places, sums.index_select(1, axis.rows))
        # Ranks with the same gradients have the same mark, and so find their mean to equal it.
        mark = zlib.crc32((addresses[axis.members] != NO_GRADIENT).tobytes())
        extras = torch.stack([alarm, discord, torch.full_like(total, mark)])
        message = torch.cat([part.flatten(), extras])
        dist.all_reduce(message, group=axis.process_group)
        sums.index_copy_(1, axis.rows, message[:-3].view_as(part).index_select(1, axis.places))
        alarm, discord, marks = message[-3:]
        discord = discord + (marks != mark * axis.process_group.size())
    torch._assert_async(discord == 0, _DISCORD)  # on a GPU, it stops the step with no sync
    return alarm


_DISCORD = (
    "the ranks that share a layer do not have gradients for the same parameters, so its norms "
    "would be wrong. Use every layer on every rank, if only by adding zero times its output"
)
