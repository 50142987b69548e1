"""One sampled step, on its way from the device to a table."""

from itertools import compress
from typing import Any

import numpy as np
import torch

from .._rules.settings import moved
from .._step.reading import ROW, Reading
from .table import Table


class Sample:
    """Starts the sample's one device-to-host copy, and does not wait for it."""

    def __init__(
        self, step: int, names: dict[int, str], readings: list[Reading], idle: Reading | None
    ) -> None:
        self.step, self._names, self._idle = step, names, idle
        self._readings = [*([idle] if idle else []), *readings]
        parts = [reading.packed for reading in self._readings]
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
        names: dict[Any, str] = dict(self._names)
        for reading in self._readings:
            parts: list[Any] = reading.keys[len(reading.param_ids) :]
            names |= {part: f"{names[part[0]]}[{part[1]}]" for part in parts}
        position = dict(zip(names, range(len(names)), strict=True))
        rows, measured = np.zeros(len(position), ROW), np.zeros(len(position), bool)
        for reading in self._readings:
            size = len(reading.packed)
            found, was_skipped = reading.unpack(packed[:size])
            packed = packed[size:]
            places = np.array([position[key] for key in reading.keys], np.intp)
            if reading is self._idle:
                rows["weight"][places], measured[places] = found["weight"], True
            elif reading.of_update:  # the ratio was applied to the gradient or to this, not both
                earlier = rows[places]
                for field in ("ratio", "lr", "adapted", "clips"):
                    found[field] = np.where(earlier["adapted"], earlier[field], found[field])
                found["gradient"] = earlier["gradient"]
                rows[places] = np.where(earlier["has_gradient"], found, earlier)
            elif not skipped:  # once a survey has skipped the step, later runs measure nothing
                rows[places], measured[places], skipped = found, True, was_skipped
        return Table(tuple(compress(names.values(), measured.tolist())), rows[measured], skipped)
