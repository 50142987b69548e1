"""One sampled step, on its way from the device to a table."""

from __future__ import annotations

from itertools import compress

import numpy as np
import torch

from .._backends.interface import moved
from .._engine.reading import ROW, Reading, Readings
from .table import Table


class Sample:
    """Starts the sample's one device-to-host copy, and does not wait for it."""

    def __init__(
        self, step: int, names: dict[int, str], readings: Readings, idle: Reading | None
    ) -> None:
        self.step = step
        self._names = names
        self._readings = {"idle": idle, "step": readings.step, "update": readings.update}
        parts = [reading.packed for reading in self._readings.values() if reading is not None]
        packed = torch.cat([moved(p, parts[0].device) for p in parts]) if parts[1:] else parts[0]
        self._arrival: torch.cuda.Event | None = None
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)  # into pinned memory
        if packed.is_cuda:
            self._arrival = torch.cuda.current_stream(packed.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def table(self) -> Table:
        """Waits for the copy."""
        if self._arrival is not None:
            self._arrival.synchronize()
        packed, skipped = self._host.numpy().astype(np.float64), False
        position = dict(zip(self._names, range(len(self._names)), strict=True))
        rows, measured = np.zeros(len(position), ROW), np.zeros(len(position), bool)
        for kind, reading in self._readings.items():
            if reading is None:
                continue
            size = len(reading.packed)
            found, was_skipped = reading.unpack(packed[:size])
            packed, skipped = packed[size:], skipped or was_skipped
            places = np.array([position[param] for param in reading.param_ids], np.intp)
            if kind == "step":
                rows[places], measured[places] = found, True
            elif kind == "idle":
                rows["weight"][places], measured[places] = found["weight"], True
            else:  # the ratio was applied to the gradient or to the update, never to both
                earlier = rows[places]
                for field in ("ratio", "lr", "adapted", "clips"):
                    found[field] = np.where(earlier["adapted"], earlier[field], found[field])
                found["gradient"] = earlier["gradient"]
                rows[places] = np.where(earlier["has_gradient"], found, earlier)
        return Table(
            tuple(compress(self._names.values(), measured.tolist())), rows[measured], skipped
        )
