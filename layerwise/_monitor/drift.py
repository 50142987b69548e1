"""How far the weights have moved since the monitor began, and whether they began as trained."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layers.dtensor import local
from .._layers.exchange import reduced
from .._layers.params import has_values
from .._layers.pieces import ModelTensor
from .._rules.precision import working_dtype
from .._rules.settings import moved

SAMPLE_SIZE = 4096  # elements of a tensor, over all its shards
FEWEST_MATRICES, TESTED_MATRICES, TESTED_ROWS = 4, 32, 256
GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Start(NamedTuple):
    tensor: ModelTensor  # kept, so that no other can take its key
    shape: torch.Size  # of this rank's values
    values: Tensor


class Drift:
    """Keeps a fixed sample of each tensor's first values, on its device."""

    def __init__(self, tensors: Iterable[ModelTensor] = ()) -> None:
        self._places: dict[tuple[int, int, torch.device], Tensor] = {}
        self._starts: dict[int, Start] = {}
        self._follow(tensors)

    def squares(self, tensors: Iterable[ModelTensor]) -> tuple[list[int], list[Tensor]]:
        """The keys of the trainable tensors, and rows with ‖w − w₀‖² and ‖w₀‖² of their samples."""
        alike: dict[tuple[Any, ...], list[tuple[int, Tensor, Tensor]]] = {}
        for tensor, values in self._follow(tensors):
            if tensor.param.requires_grad or tensor.param.grad is not None:
                now, first = self._sample(values, tensor.shape), self._starts[tensor.key].values
                if (first.device, first.dtype) != (now.device, now.dtype):
                    first = moved(first, now.device, now.dtype)
                kind = (now.device, now.dtype, tensor.process_groups)
                alike.setdefault(kind, []).append((tensor.key, now, first))
        keys, blocks = list[int](), []
        for (*_, process_groups), samples in alike.items():
            own_keys, nows, firsts = zip(*samples, strict=True)
            norms = torch._foreach_norm([*torch._foreach_sub(nows, firsts), *firsts])
            squares = torch.stack(norms).square()
            for group in process_groups:
                squares = reduced(squares, group)
            keys += own_keys
            blocks.append(squares.view(2, -1).T)
        return keys, blocks

    def _follow(self, tensors: Iterable[ModelTensor]) -> list[tuple[ModelTensor, Tensor]]:
        """Those that can be sampled, with their values. A new or reshaped one starts now."""
        followed = [(tensor, tensor.values) for tensor in filter(_is_plain, tensors)]
        known, self._starts = self._starts, {}
        for tensor, values in followed:
            start = known.get(tensor.key)
            if start is None or start.shape != values.shape:
                start = Start(tensor, values.shape, self._sample(values, tensor.shape))
            self._starts[tensor.key] = start
        return followed

    def _sample(self, shard: Tensor, whole_shape: tuple[int, ...]) -> Tensor:
        size = shard.numel()
        count = min(size, SAMPLE_SIZE * size // max(math.prod(whole_shape), 1))
        if (places := self._places.get((size, count, shard.device))) is None:
            # Such a stride spreads them evenly, and never falls in step with the rows.
            stride = max(round(GOLDEN_SECTION * size), 1)
            while math.gcd(stride, size) > 1:
                stride += 1
            places = torch.arange(count, device=shard.device) * stride % max(size, 1)
            places = self._places[size, count, shard.device] = places.sort().values
        sample = shard.take(places)
        return sample.to(working_dtype(sample.dtype))


def row_variances(tensors: Iterable[ModelTensor]) -> list[Tensor]:
    """How much the rows' mean squares vary in some matrices, over what chance would give.

    It is about 1 for random weights, and grows with training. Single matrices overlap, so it takes
    several to judge a model.
    """
    trained = (each for each in filter(_is_plain, tensors) if each.param.requires_grad)
    shards = (each.rows for each in trained if len(each.shape) == 2 and all(each.shape))
    matrices = [m for m in shards if min(m.shape) >= 16 and not m.is_complex()]
    if len(matrices) < FEWEST_MATRICES:
        return []
    found = []
    for matrix in matrices[:: len(matrices) // TESTED_MATRICES + 1]:
        squares = matrix[:: len(matrix) // TESTED_ROWS + 1, :SAMPLE_SIZE].float().square()
        found.append(squares.mean(dim=1).var() * squares.shape[1] / squares.var())
    return found


def _is_plain(tensor: ModelTensor) -> bool:
    """Others train under a monitor too, but cannot be sampled."""
    if not has_values(tensor.param):
        return False
    shard = local(tensor.param).detach()
    return type(shard) is Tensor and shard.layout is torch.strided and not shard.is_meta
