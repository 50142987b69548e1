"""Turns what arrives from the device into metrics, in order, and hands them to the sink."""

import logging
import math
import warnings
from collections import deque
from typing import Any

import torch.distributed as dist

from .interval import Interval, Nonfinite, NonfiniteWatch, earliest, joined
from .noise import NoiseScale
from .sample import Sample
from .sinks import JsonLines, Sink, as_callable
from .stretch import Stretch

_logger = logging.getLogger("layerwise")


class Courier:
    def __init__(self, sink: Sink, process_group: Any) -> None:
        self.pending: deque[Stretch | Sample] = deque()
        self.first_nonfinite: tuple[int, list[str]] | None = None
        self._writes = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        self._sink, self._deliver = sink, as_callable(sink, self._writes)
        self._process_group = process_group
        self._interval, self._watch, self._noise = Interval(), NonfiniteWatch(), NoiseScale()
        self._unlogged: Nonfinite | None = None
        self._has_announced = False

    def drain(self, wait: bool) -> None:
        while self.pending and (wait or self.pending[0].transfer.has_arrived()):
            arrival = self.pending.popleft()
            if isinstance(arrival, Sample):
                self._log(arrival)
                continue
            steps, interval = arrival.read(), self._interval
            interval.add(steps)
            interval.nonfinite = earliest([interval.nonfinite, self._watch.first_in(steps)])
            if self._process_group is None:  # otherwise another rank may have an earlier one
                self._announce(interval.nonfinite)

    def flush(self) -> None:
        self.drain(wait=True)
        if self._writes and callable(flush := getattr(self._sink, "flush", None)):
            flush()

    def finish(self, step: int) -> None:
        """A run that stops at a NaN never reaches the sample that would tell the report of it."""
        self._announce(self._interval.nonfinite)
        if self._unlogged and isinstance(self._deliver, JsonLines):
            self._send(step, self._interval.metrics(None))

    def _log(self, sample: Sample) -> None:
        table, small = sample.read()
        interval, self._interval = self._interval, Interval()
        if weights := table.nonfinite_weights():  # only a sample reads idle and row-wise ones
            found = Nonfinite(sample.step, table.nonfinite(), weights)
            interval.nonfinite = earliest([found, interval.nonfinite])
        if self._process_group is not None:
            shares = [(table, interval, small)] * dist.get_world_size(self._process_group)
            dist.all_gather_object(shares, shares[0], group=self._process_group)
            table, interval = joined([share[:2] for share in shares])
            small = sum(share[2] for share in shares)
        self._announce(interval.nonfinite)
        if self.first_nonfinite is None and (names := table.nonfinite()):  # a routine overflow
            self.first_nonfinite = (sample.step, names)
        metrics = table.metrics() | interval.metrics(table)
        if sample.micro_batch is not None:
            norm = math.nan if table.skipped else metrics["global/grad_norm"]
            metrics |= self._noise.add(sample.micro_batch, small, norm * norm)
        self._send(sample.step, metrics)

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        if self._unlogged:
            metrics |= self._unlogged.metrics()
        try:
            self._deliver(step, metrics)
        except Exception as error:  # a logger's bad day must not end a run
            message = f"NormMonitor's sink failed, and samples are lost while it does: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        else:
            self._unlogged = None

    def _announce(self, found: Nonfinite | None) -> None:
        if found is None or (self._has_announced and self.first_nonfinite is not None):
            return
        self.first_nonfinite = self.first_nonfinite or (found.step, found.names)
        self._unlogged, self._has_announced = found, True
        if self._writes:
            names = found.weights or found.names  # a bad weight spoils the other gradients
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            _logger.warning("step %d has inf or NaN in %s%s", found.step, names[:5], more)
