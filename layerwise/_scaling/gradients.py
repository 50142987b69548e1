"""What a scaler does to gradients with torch's own operations. None of it waits for a device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._rules.settings import moved
from .._step import sharding


def _stored_values(params: Sequence[Tensor]) -> list[Tensor]:
    """This rank's gradient elements. Sparse ones are not coalesced, as that would be a sync."""
    gradients = sharding.locals_of([param.grad for param in params if param.grad is not None])
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def multiply_gradients(params: Sequence[Tensor], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for values in _stored_values(params):
        if values.element_size() == 2:  # in place, a GPU would round the factor to 16 bits first
            values.copy_(values.float() * moved(factor, values.device))
        else:
            by_device.setdefault(values.device, []).append(values)
    for device, group in by_device.items():
        torch._foreach_mul_(group, moved(factor, device))


class LargestElement:
    """The largest magnitude among the gradients that it is shown, on all ranks that share them."""

    def __init__(self) -> None:
        self._candidates: list[Tensor] = []
        self._process_groups: dict[dist.ProcessGroup, None] = {}  # in the same order on all ranks

    @torch.no_grad()
    def include(self, params: Sequence[Tensor], process_group: dist.ProcessGroup | None) -> None:
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for values in _stored_values(params):
            if values.layout is torch.strided and values.numel():  # a step refuses other layouts
                real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
                alike.setdefault((real.device, real.dtype), []).append(real)
        self._candidates += map(_largest_of, alike.values())
        # The groups come from the parameters, so that a rank with no gradient takes part too.
        meshes = dict.fromkeys(p.device_mesh for p in params if sharding.is_dtensor(p))
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        for group in (*groups, process_group):
            if group is not None and group.size() > 1:
                self._process_groups[group] = None

    def result(self, device: torch.device) -> Tensor:
        """It is -1 if there were no gradients, and inf if any held NaN."""
        candidates = [moved(each, device, torch.float32) for each in self._candidates]
        largest = torch.stack([torch.full((), -1.0, device=device).float(), *candidates]).max()
        largest = largest.nan_to_num(torch.inf, torch.inf)  # ranks could disagree on a NaN's order
        return moved(_maximum_over(self._process_groups, largest), device)


def _largest_of(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_cpu:
        return torch.stack(torch._foreach_norm(tensors, torch.inf)).max()
    # On the CPU torch vectorizes these, but not that norm. aminmax would copy a strided tensor.
    ends = [t.aminmax() if t.is_contiguous() else (t.amin(), t.amax()) for t in tensors]
    return torch.stack([end for pair in ends for end in pair]).abs().max()


def _maximum_over(groups: Iterable[dist.ProcessGroup], value: Tensor) -> Tensor:
    for group in groups:
        # Every rank must pick the same backend, wherever its own scale is kept.
        if "nccl" in dist.get_backend_config(group) and not value.is_cuda:
            value = moved(value, torch.device("cuda", torch.cuda.current_device()))
        dist.all_reduce(value, dist.ReduceOp.MAX, group)
    return value
