"""Where a tensor's elements lie in memory."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .extension import native

_DLPACK_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)


class Description(NamedTuple):
    addresses: bytes  # one int64 for each tensor; 0 if it has no memory of its own
    layouts: object  # equal only if all devices, dtypes, shapes and strides are


def describe(tensors: list[Tensor]) -> Description:
    """Everything a kernel assumes about some tensors, in a form that is quick to compare."""
    return _describe_natively(tensors) or _describe_in_python(tensors)


def addresses(tensors: list[Tensor]) -> bytes:
    """The addresses of tensors that all have memory of their own."""
    description = _describe_natively(tensors)
    if description is None:
        return array("q", map(Tensor.data_ptr, tensors)).tobytes()
    return description.addresses


def _describe_natively(tensors: list[Tensor]) -> Description | None:
    if native is None or _DLPACK_API is None:
        return None
    try:
        return Description(*native.describe(_DLPACK_API, Tensor, tensors))
    except (RuntimeError, BufferError, ValueError):
        return None  # DLPack cannot express sparse tensors, subclasses or some devices


def _describe_in_python(tensors: list[Tensor]) -> Description:
    try:
        pointers = list(map(Tensor.data_ptr, tensors))
        strides = list(map(Tensor.stride, tensors))
    except RuntimeError:
        pointers = [t.data_ptr() if has_own_memory(t) else 0 for t in tensors]
        strides = [t.stride() if t.layout is torch.strided else (-1,) for t in tensors]
    layouts = [(t.device, t.dtype, t.shape) for t in tensors]
    return Description(array("q", pointers).tobytes(), (layouts, strides))


def has_own_memory(tensor: Tensor) -> bool:
    """False for sparse tensors, and for subclasses that decide what their operations mean."""
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.layout is torch.strided


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride, size) of each dimension that has more than one element, innermost first."""
    return sorted(
        (stride, size)
        for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        if size > 1
    )


def extent(tensor: Tensor) -> int:
    """The number of elements from the first to the last, gaps included."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.numel()
    return 1 + sum(stride * (size - 1) for stride, size in _dimensions(tensor))


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in _dimensions(tensor):
        if stride != filled:
            return False
        filled *= size
    return True


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in _dimensions(tensor):
        if stride == 0:
            return True
        if stride <= reach:  # interleaved dimensions: only counting can tell
            offsets = np.zeros(1, np.int64)
            for other_stride, other_size in _dimensions(tensor):
                offsets = np.add.outer(offsets, other_stride * np.arange(other_size)).ravel()
            return len(np.unique(offsets)) < len(offsets)
        reach += stride * (size - 1)
    return False


def is_backed(tensor: Tensor) -> bool:
    """False once the storage has been freed or shrunk under the tensor, as offloading does."""
    needed = (tensor.storage_offset() + extent(tensor)) * tensor.element_size()
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() >= needed


def working_strides(weight: Tensor, rowwise: bool = False) -> tuple[int, ...]:
    """The strides in which a kernel walks a weight and all that belongs to it."""
    if is_dense(weight) and not rowwise:
        return weight.stride()
    return torch.empty(weight.shape, device="meta").stride()


def is_laid_out(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether a kernel that walks in `strides` can use the tensor's memory as it is."""
    if tensor.is_neg() or tensor._is_zerotensor():  # autograd's flags for "negated" and "all zero"
        return False
    if tensor.stride() == strides or tensor.numel() == 0:
        return True
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or actual == wanted for size, actual, wanted in pairs)


def empty_beside(weight: Tensor, dtype: torch.dtype, rowwise: bool = False) -> Tensor:
    """An uninitialised tensor with the weight's shape, device and working strides."""
    keep = torch.preserve_format if is_dense(weight) and not rowwise else torch.contiguous_format
    return torch.empty_like(weight, dtype=dtype, memory_format=keep)
