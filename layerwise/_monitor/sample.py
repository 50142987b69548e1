"""One sampled step, on its way from the device to a dictionary of metrics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from .._backends.interface import moved
from .._engine.reading import Columns, Reading, Readings


class Layer(NamedTuple):
    """The fields after `weight` are None for a tensor that had no gradient."""

    weight: float
    gradient: float | None = None
    update: float | None = None
    ratio: float = 1.0
    lr: float = 1.0
    adapted: bool = False
    clips: bool = False

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.weight + (self.gradient or 0.0)))


class Sample:
    """Starts the sample's one device-to-host copy, and does not wait for it."""

    def __init__(
        self, step: int, names: dict[int, str], readings: Readings, idle: Reading | None
    ) -> None:
        self.step = step
        self._names = names
        self._readings = (*readings, idle)
        parts = [reading.packed for reading in self._readings if reading is not None]
        packed = torch.cat([moved(part, parts[0].device) for part in parts])
        self._arrival: torch.cuda.Event | None = None
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)  # into pinned memory
        if packed.is_cuda:
            self._arrival = torch.cuda.current_stream(packed.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def layers(self) -> tuple[dict[str, Layer], bool]:
        """Waits for the copy. Returns each tensor's numbers, and whether the step was skipped."""
        if self._arrival is not None:
            self._arrival.synchronize()
        packed, skipped = self._host.double().numpy(), False
        tables: list[dict[int, Layer]] = []
        for reading in self._readings:
            if reading is None:
                tables.append({})
                continue
            own, packed = np.split(packed, [len(reading.packed)])
            columns, was_skipped = reading.unpack(own)
            skipped |= was_skipped
            tables.append(dict(zip(reading.param_ids, _rows(columns), strict=True)))

        stepped, updates, idle = tables
        layers = {}
        for param_id, name in self._names.items():
            if param_id in stepped:
                layers[name] = _combined(stepped[param_id], updates.get(param_id))
            elif param_id in idle:
                layers[name] = Layer(idle[param_id].weight)
        return layers, skipped


def _rows(columns: Columns) -> Iterable[Layer]:
    return map(Layer, *(column.tolist() for column in columns))


def _combined(step: Layer, update: Layer | None) -> Layer:
    """The ratio was applied to the gradient or to the update, never to both."""
    if update is None:
        return step
    with_ratio = step if step.adapted else update
    return with_ratio._replace(weight=update.weight, gradient=step.gradient, update=update.update)


def metrics_of(layers: dict[str, Layer], skipped: bool) -> dict[str, float]:
    stepped = {name: layer for name, layer in layers.items() if layer.gradient is not None}
    norms = {
        "weight_norm": {name: layer.weight for name, layer in layers.items()},
        "grad_norm": {name: layer.gradient or 0.0 for name, layer in stepped.items()},
        "update_norm": {n: 0.0 if skipped else layer.update or 0.0 for n, layer in stepped.items()},
    }
    summary = {kind: float(np.linalg.norm([*values.values()])) for kind, values in norms.items()}
    summary["nonfinite_tensors"] = float(sum(not layer.is_finite for layer in layers.values()))
    summary["skipped"] = float(skipped)

    if not skipped:  # a skipped step applied no ratio
        norms["trust_ratio"] = {name: layer.ratio for name, layer in stepped.items()}
        norms["lr"] = {name: layer.lr * layer.ratio for name, layer in stepped.items()}
        ratios = [layer.ratio for layer in stepped.values() if layer.adapted] or [1.0]
        clipped = [layer.ratio < 1 for layer in stepped.values() if layer.clips] or [False]
        summary["trust_ratio_min"] = float(np.min(ratios))
        summary["trust_ratio_median"] = float(np.median(ratios))
        summary["trust_ratio_max"] = float(np.max(ratios))
        summary["clipped_fraction"] = float(np.mean(clipped))
    tables = {"global": summary, **norms}
    return {f"{kind}/{n}": value for kind, table in tables.items() for n, value in table.items()}
