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
from .interface import Family, Slot

CHUNK_SIZE = 32768  # the unit of sharing between threads; it decides the rounding of norms


class CpuExecutor(FusedExecutor):
    name = "cpu"
    portable = False  # do without AVX2, as an older processor must

    def __init__(self, family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> None:
        super().__init__(family, slots, gradients, CHUNK_SIZE)
        self._by_size = np.argsort(-self.table["size"], kind="stable").astype(np.int32)

    def launch(
        self,
        step: tuple[Any, ...],
        rules: NDArray[np.void],
        gradients: NDArray[np.uint64],
        agenda: Agenda,
    ) -> None:
        tables = (rules.ctypes.data, gradients.ctypes.data, self._by_size.ctypes.data)
        fields = (step, *tables, CHUNK_SIZE, torch.get_num_threads(), self.family, self.portable)
        native.step(np.array(fields, abi.CPU_LAUNCH).tobytes())
