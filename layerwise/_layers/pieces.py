"""The one description of which layers a parameter holds, and of how much of each.

A plain tensor holds all of its layers, and a DTensor says itself how it is cut. Other libraries cut
and join tensors without a trace, so their adapters describe each parameter by a `Shard`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._options import Group
from . import dtensor
from .params import ParameterError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SMALLEST_STACKED_SIDE = 16  # a convolution's kernel is narrower


class Piece(NamedTuple):
    """The run of a parameter's elements on this rank that belongs to one layer. It may be empty."""

    offset: int
    size: int
    shape: tuple[int, ...]  # of the whole layer
    process_groups: tuple[ProcessGroup, ...] = ()  # that hold the rest of it
    tensor: int = 0  # the key of the model's tensor that the layer is in


class Part(NamedTuple):
    """The run of a parameter's elements on this rank that belongs to one of the model's tensors."""

    name: str | None
    shape: tuple[int, ...]  # of the whole tensor
    offset: int
    size: int
    start: int | None  # in the whole tensor, flattened; None for an equal share of every row
    interleaves: int = 1  # it has a share of each of this many blocks of rows; 0 if unknown


class Shard(NamedTuple):
    """All ranks list the same parts, and a rank that holds nothing of one gives it a size of 0."""

    param: Tensor
    parts: list[Part]
    process_group: ProcessGroup | None
    was_used: Callable[[], bool] | None = None  # for a parameter that is empty on some ranks


class ModelTensor(NamedTuple):
    """One of the model's own tensors, as far as this rank holds it."""

    key: int
    name: str | None
    shape: tuple[int, ...]
    param: Tensor
    part: Part | None
    process_groups: tuple[ProcessGroup, ...]

    @property
    def values(self) -> Tensor:
        shard, part = dtensor.local(self.param).detach(), self.part
        is_whole = part is None or part.size == shard.numel()
        return shard if is_whole or part is None else shard.narrow(0, part.offset, part.size)

    @property
    def rows(self) -> Tensor:
        """Those of a matrix that are all on this rank."""
        values, start = self.values, self.part and self.part.start
        if values.ndim > 1 or start is None:
            return values
        values = values[-start % self.shape[1] :]
        return values[: len(values) - len(values) % self.shape[1]].view(-1, self.shape[1])


class Shards:
    """What an optimizer cannot tell from its own groups of how the model is spread over ranks."""

    def __init__(self) -> None:
        self.described: dict[int, Shard] = {}  # by the id of the parameter
        # The user's groups, of which the optimizer may be shown only a share, or one at a time.
        self.whole_groups: Callable[[], list[Group]] | None = None

    def describe(self, shards: Iterable[Shard], whole_groups: Callable[[], list[Group]]) -> None:
        self.described = {id(shard.param): shard for shard in shards}
        self.whole_groups = whole_groups

    @property
    def deals_out_tensors(self) -> bool:
        """Whether each rank steps some of the tensors whole, as under ZeroRedundancyOptimizer."""
        return self.whole_groups is not None and not self.described

    def check_known(self, param: Tensor) -> None:
        """Raises if it is known to be cut or flattened, and nothing has said how."""
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        is_shard = is_flattened(param) or (has_peers and is_marked(param))
        if is_shard and id(param) not in self.described:
            how = "marked tensor_model_parallel" if is_marked(param) else "flattened by FSDP"
            raise ParameterError(
                f"is {how}, so this rank has only a piece of it. Call "
                "layerwise.find_shards(optimizer, model) once the model is wrapped"
            )

    def pieces_of(self, param: Tensor, split: int | str) -> list[Piece]:
        """One for each layer, in the same order on every rank."""
        if (shard := self.described.get(id(param))) is None:
            return pieces_of(param, split)
        if any(part.offset + part.size > param.numel() for part in shard.parts):
            raise ParameterError("has shrunk since its shards were found: call find_shards again")
        groups = self.sharding_groups(param)
        return [piece for part in shard.parts for piece in _pieces_in(part, split, groups)]

    def tensors_in(self, params: Iterable[Tensor]) -> Iterator[ModelTensor]:
        for param in params:
            shard, groups = self.described.get(id(param)), self.sharding_groups(param)
            if shard is None:
                shape = () if is_lazy(param) else param.shape
                yield ModelTensor(id(param), None, shape, param, None, groups)
            for part in shard.parts if shard else ():
                yield ModelTensor(id(part), part.name, part.shape, param, part, groups)

    def sharding_groups(self, param: Tensor) -> tuple[ProcessGroup, ...]:
        """The ranks that hold the rest of its layers."""
        if (shard := self.described.get(id(param))) is None:
            return dtensor.sharding_groups(param)
        group = shard.process_group
        return (group,) if group is not None and group.size() > 1 else ()

    def process_groups(self, params: Sequence[Tensor]) -> list[ProcessGroup]:
        """Also those that hold replicas of a DTensor, in the same order on all ranks."""
        groups = chain(dtensor.mesh_groups(params), *map(self.sharding_groups, params))
        return list({group.group_name: group for group in groups}.values())

    def gradient_of(self, param: Tensor) -> Tensor | None:
        """A rank that holds nothing of a layer still takes part in its step."""
        shard = self.described.get(id(param))
        if param.grad is None and shard and shard.was_used and not param.numel():
            return param.new_empty(param.shape) if shard.was_used() else None
        return param.grad

    def whole_group(self, number: int, group: Group) -> list[Tensor]:
        params: list[Tensor] = group["params"]
        if self.whole_groups is None or (self.described and not params):
            return params
        wholes: list[list[Tensor]] = [each["params"] for each in self.whole_groups()]
        if self.deals_out_tensors:
            return wholes[number]
        return next((each for each in wholes if any(p is params[0] for p in each)), params)

    def has_stepped(self, number: int, group: Group) -> bool:
        """Whether the call that has just been made completes a step of this group."""
        whole = self.whole_group(number, group)
        if self.described and whole and whole[-1] is not group["params"][-1]:
            return False
        return any(self.gradient_of(param) is not None for param in whole)

    def positions(self) -> dict[int, int]:
        """Of each of the model's tensors in its whole group, by key, where that is in doubt."""
        groups = [] if self.whole_groups is None else self.whole_groups()
        listed = (enumerate(self.tensors_in(group["params"])) for group in groups)
        return {tensor.key: position for each in listed for position, tensor in each}


def is_flattened(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def is_marked(param: Tensor) -> bool:
    return getattr(param, "tensor_model_parallel", False)


def fields_of(owner: object, library: str, *names: str) -> list[Any]:
    """Reads what a library keeps private."""
    for name in names:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"{type(owner).__name__} has no {name}, so its layers cannot be found: layerwise "
                f"supports {library}"
            )
    return [getattr(owner, name) for name in names]


def pieces_of(param: Tensor, split: int | str) -> list[Piece]:
    """For a plain tensor or a DTensor."""
    layers, shard = layer_count(param.shape, split), dtensor.local(param)
    sizes = [shard.numel()]
    if layers > 1:
        sizes = [rows * shard.shape[1:].numel() for rows in dtensor.local_layer_rows(param, layers)]
    return _in_a_row(0, sizes, param.shape, dtensor.sharding_groups(param), id(param))


def _pieces_in(part: Part, split: int | str, groups: tuple[ProcessGroup, ...]) -> list[Piece]:
    try:
        layers = layer_count(part.shape, split)
    except ParameterError as error:
        raise ParameterError(f"holds {part.name!r}, which {error}") from None
    if layers not in (1, part.interleaves) and part.interleaves != 1:
        raise ParameterError("has its rows interleaved between ranks, so give it split=1")
    if part.start is None or part.interleaves != 1:
        sizes = [part.size // layers] * layers
    else:
        whole, end = math.prod(part.shape) // layers, part.start + part.size
        edges = [min(max(layer * whole, part.start), end) for layer in range(layers + 1)]
        sizes = [after - before for before, after in pairwise(edges)]
    return _in_a_row(part.offset, sizes, part.shape, groups, id(part))


def _in_a_row(
    offset: int, sizes: list[int], shape: Sequence[int], groups: tuple[ProcessGroup, ...], key: int
) -> list[Piece]:
    layers = len(sizes)
    if layers > 1:
        is_stack = len(shape) > 2 and shape[0] == layers
        shape = shape[1:] if is_stack else (shape[0] // layers, *shape[1:])
    runs = zip(accumulate(sizes, initial=offset), sizes, strict=False)
    return [Piece(*run, tuple(shape), groups, key) for run in runs]


def layer_count(shape: Sequence[int], split: int | str) -> int:
    """The `split` option divides a tensor into blocks of its first dimension."""
    if isinstance(split, str):
        is_stack = len(shape) == 3 and min(shape[1:]) >= _SMALLEST_STACKED_SIDE
        return max(shape[0], 1) if is_stack else 1
    if split > 1 and (not shape or shape[0] % split):
        raise ParameterError(
            f"has shape {tuple(shape)}, whose first dimension split={split} does not divide: "
            "put it in a group with another split"
        )
    return split
