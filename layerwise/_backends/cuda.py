"""Launches the CUDA kernel: one launch for all the tensors on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import abi
from .fused import Agenda, FusedExecutor
from .gpu import Gpu, Kernel
from .interface import Controls, Executor, Family, Pass, Rule, Slot
from .rows import FusedRowExecutor
from .schedule import schedule
from .selfcheck import check_against_torch
from .sources import joined_source

_SOURCES = {"layerwise_step": "step.cu", "layerwise_upload": "step.cu", "layerwise_rows": "rows.cu"}
_WARP_SIZE = 32
_GLOBAL_COUNTERS = 3  # kFirstTensorCounter in step.cu
_RULE_WORDS = abi.RULE.itemsize // 8
_SMALL_ARGUMENT_BYTES = 4096  # cheaper to launch than the 32 KB that newer drivers allow


@dataclass(frozen=True)
class Tuning:
    """`threads` and `chunk` decide how norms round, so they are never tuned at run time."""

    threads: int = 256
    chunk: int = 8192
    blocks_per_sm: int = 3
    lag: float = 1.0  # between a tensor's norms and its update, in grids' worth of items
    spin_limit: int = 0  # trap after this many polls; 0 waits for ever

    def defines(self, family: Family, payload_words: int) -> dict[str, int]:
        return {
            "FAMILY": int(family),
            "THREADS": self.threads,
            "CHUNK": self.chunk,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "PAYLOAD_WORDS": payload_words,
            "SPIN_LIMIT": self.spin_limit,
        }


def payload_capacity(argument_bytes: int) -> int:
    return (argument_bytes - abi.cuda_launch(0).itemsize) // 8


class CudaBackend:
    """The kernels of one card. Each is compiled and checked when it is first needed."""

    name = "cuda"

    def __init__(self, gpu: Gpu, tuning: Tuning | None = None) -> None:
        self.gpu = gpu
        self.tuning = tuning or Tuning()
        self._kernels: dict[tuple[str, Family, int], Kernel] = {}
        self._checked: set[tuple[Family, int]] = set()

    def dense(self, family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> Executor:
        self.refuse_capture()
        needed = len(slots) + (max(slot.group for slot in slots) + 1) * _RULE_WORDS
        capacity = payload_capacity(_SMALL_ARGUMENT_BYTES)
        if needed > capacity:
            capacity = payload_capacity(self.gpu.argument_bytes)

        def make(family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> Executor:
            return CudaExecutor(family, slots, gradients, self, capacity)

        if (family, capacity) not in self._checked:
            check_against_torch(make, family, slots[0].weight.device, self.tuning.chunk)
            self._checked.add((family, capacity))
        return make(family, slots, gradients)

    def rowwise(self, family: Family, slots: Sequence[Slot]) -> Executor:
        def make(family: Family, slots: Sequence[Slot], _: Sequence[Tensor] = ()) -> Executor:
            return CudaRowExecutor(family, slots, self)

        self.refuse_capture()
        if (family, 0) not in self._checked:
            check_against_torch(
                make, family, slots[0].weight.device, self.tuning.chunk, rowwise=True
            )
            self._checked.add((family, 0))
        return make(family, slots)

    def kernel(self, name: str, family: Family, payload_words: int) -> Kernel:
        key = (name, family, payload_words)
        if key not in self._kernels:
            defines = self.tuning.defines(family, payload_words)
            self._kernels[key] = self.gpu.compile(joined_source(_SOURCES[name]), name, defines)
        return self._kernels[key]

    def refuse_capture(self) -> None:
        if self.gpu.is_capturing():
            raise RuntimeError(
                "layerwise cannot prepare a step while a CUDA graph is being captured. Take one "
                "ordinary step first, with the same parameters, gradient layouts and options"
            )


class CudaExecutor(FusedExecutor):
    name = "cuda"

    def __init__(
        self,
        family: Family,
        slots: Sequence[Slot],
        gradients: Sequence[Tensor],
        backend: CudaBackend,
        capacity: int,
    ) -> None:
        self._backend, self._gpu, self._tuning = backend, backend.gpu, backend.tuning
        super().__init__(family, slots, gradients, self._tuning.chunk)
        self._blocks = self._gpu.multiprocessors * self._tuning.blocks_per_sm
        self._kernel = backend.kernel("layerwise_step", family, capacity)
        self._capacity = capacity
        self._argument = np.zeros(1, abi.cuda_launch(capacity))
        self._counters = torch.zeros(
            _GLOBAL_COUNTERS + len(Pass) * len(slots), dtype=torch.int32, device=self.device
        )
        self._argument["counters"] = self._counters.data_ptr()
        self._queues: dict[tuple[Agenda, bool], Tensor] = {}
        self._group_count = int(self.table["group"].max()) + 1
        self._uploaded: Tensor | None = None

    def run(
        self,
        passes: tuple[Pass, ...],
        rules: Sequence[Rule],
        gradients: list[Tensor],
        controls: Controls,
    ) -> None:
        self.captured |= self._gpu.is_capturing()
        super().run(passes, rules[: self._group_count], gradients, controls)

    def launch(
        self,
        step: tuple[Any, ...],
        rules: NDArray[np.void],
        gradients: NDArray[np.uint64],
        agenda: Agenda,
    ) -> None:
        argument = self._argument
        argument["step"] = step
        queue = self._queue(agenda, bool(argument["step"]["guarded"][0]))
        item_count = len(queue) // abi.ITEM.itemsize
        if item_count == 0:
            return
        argument["items"] = queue.data_ptr()
        argument["item_count"] = item_count
        payload = np.concatenate([gradients, rules.view(np.uint64)])
        if len(payload) <= self._capacity:
            argument["payload"][0, : len(payload)] = payload
        else:
            argument["uploaded"] = self._upload(payload)
        self._kernel(min(self._blocks, item_count), self._tuning.threads, argument)

    def _queue(self, agenda: Agenda, guarded: bool) -> Tensor:
        if (agenda, guarded) not in self._queues:
            self._backend.refuse_capture()
            items = schedule(self.table, agenda, guarded, round(self._tuning.lag * self._blocks))
            self._queues[agenda, guarded] = self.to_device(items)
        return self._queues[agenda, guarded]

    def _upload(self, payload: NDArray[np.uint64]) -> int:
        if self._uploaded is None:
            self._uploaded = torch.empty(len(payload), dtype=torch.int64, device=self.device)
        kernel = self._backend.kernel("layerwise_upload", self.family, self._capacity)
        argument = np.zeros(1, abi.cuda_upload(self._capacity))
        for start in range(0, len(payload), self._capacity):
            piece = payload[start : start + self._capacity]
            argument["destination"] = self._uploaded.data_ptr() + start * payload.itemsize
            argument["count"] = len(piece)
            argument["payload"][0, : len(piece)] = piece
            kernel(1, self._tuning.threads, argument)
        return self._uploaded.data_ptr()

    def move_scalar(self, scalar: Tensor) -> Tensor:
        if scalar.device != self.device and self._gpu.is_capturing():
            raise ValueError(
                f"a CUDA graph cannot follow a tensor lr or loss scale on {scalar.device}: "
                f"put it on {self.device}"
            )
        return super().move_scalar(scalar)

    def to_device(self, table: NDArray[Any]) -> Tensor:
        return self._gpu.upload(table)


class CudaRowExecutor(FusedRowExecutor):
    def __init__(self, family: Family, slots: Sequence[Slot], backend: CudaBackend) -> None:
        super().__init__(family, slots, backend)
        self._gpu, self._threads = backend.gpu, backend.tuning.threads
        self._kernel = backend.kernel("layerwise_rows", family, 0)

    def launch(self, fields: tuple[Any, ...], count: int) -> None:
        if self._gpu.is_capturing():
            raise RuntimeError("a CUDA graph cannot replay a row-wise step, whose size varies")
        blocks = -(-count * _WARP_SIZE // self._threads)
        self._kernel(blocks, self._threads, np.array([fields], abi.ROW_LAUNCH))
