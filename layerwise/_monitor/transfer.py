"""Brings numbers to the host without waiting for the device."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._rules.settings import moved


class Transfer:
    """Starts one device-to-host copy of some tensors."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._ends = list(accumulate(part.numel() for part in parts))
        packed = torch.cat([moved(part, parts[0].device).reshape(-1) for part in parts])
        self._arrival: torch.cuda.Event | None = None
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)  # into pinned memory
        if packed.is_cuda:
            self._arrival = torch.cuda.current_stream(packed.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def arrays(self) -> list[NDArray[np.float64]]:
        """Waits for the copy, and returns each tensor flattened."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return np.split(self._host.numpy().astype(np.float64, copy=False), self._ends[:-1])
