"""Launches the native CPU kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import abi
from .extension import native
from .fused import Agenda, FusedExecutor
from .interface import Executor, Family, Slot
from .rows import FusedRowExecutor

CHUNK_SIZE = 32768  # the unit of sharing between threads; it decides the rounding of norms
PORTABLE = False  # do without AVX2, as an older processor must


class CpuExecutor(FusedExecutor):
    name = "cpu"

    def __init__(self, family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> None:
        super().__init__(family, slots, gradients, CHUNK_SIZE)
        # By chunks, so that small tensors keep the order in which they probably lie in memory.
        self._by_size = np.argsort(-self.table["chunk_count"], kind="stable").astype(np.int32)

    def launch(
        self,
        step: tuple[Any, ...],
        rules: NDArray[np.void],
        gradients: NDArray[np.uint64],
        agenda: Agenda,
    ) -> None:
        tables = (rules.ctypes.data, gradients.ctypes.data, self._by_size.ctypes.data)
        fields = (step, *tables, CHUNK_SIZE, torch.get_num_threads(), self.family, PORTABLE)
        native.step(np.array(fields, abi.CPU_LAUNCH).tobytes())


class CpuRowExecutor(FusedRowExecutor):
    def launch(self, fields: tuple[Any, ...], count: int) -> None:
        launch = (fields, torch.get_num_threads(), self.family, PORTABLE)
        native.step_rows(np.array(launch, abi.CPU_ROW_LAUNCH).tobytes())

    def add_rows(self, sums: Tensor) -> Tensor:
        return torch.from_numpy(sums.numpy().sum(0))  # torch's sum depends on the thread count


class CpuBackend:
    name = "cpu"

    def dense(self, family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> Executor:
        return CpuExecutor(family, slots, gradients)

    def rowwise(self, family: Family, slots: Sequence[Slot]) -> Executor:
        return CpuRowExecutor(family, slots, self)
