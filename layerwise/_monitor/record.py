"""The record of some steps: copied on the device, sent to the host, and read there as tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any, ClassVar, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._backends.executor import Executor
from .._rules.settings import Pass, Sum, Trust, moved
from .._step.stepper import Outcome
from .._step.table import LayerTable

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.void]
Key = int | tuple[int, int]  # a `ModelTensor`'s key, or that and the position of one of its layers
Extras = dict[str, list[Tensor]]  # whatever else travels with a sampled step
Subject = Literal["gradients", "updates", "weights"]  # what a run measured, beside the weights

UNMEASURED = -1.0
ROW = np.dtype(
    [(name, np.float64) for name in ("weight", "gradient", "update", "ratio", "lr")]
    + [(name, np.bool_) for name in ("adapted", "clips", "has_gradient", "is_split", "is_part")]
)


class Layers:
    """Whose an executor's sums are. It keeps no tensor alive, so it may be held for long.

    `keys` has the model's tensors, and then each layer of the ones that are split.
    """

    _known: ClassVar[WeakKeyDictionary[Executor, Layers]] = WeakKeyDictionary()

    def __init__(self, executor: Executor, table: LayerTable) -> None:
        tensors = Counter(piece.tensor for slot in executor.slots for piece in slot.pieces)
        self.ids = ids = list(tensors)  # the keys of the model's tensors
        self.counts = counts = np.array(list(tensors.values()))
        self.slots = np.arange(len(executor.slots)).repeat(executor.layer_counts)  # of each layer
        parts = [(ids[at], i) for at in np.flatnonzero(counts > 1) for i in range(counts[at])]
        self.keys: list[Key] = [*ids, *parts]
        self.groups = np.array(table.group_numbers, np.intp)[executor.indices][self.slots]
        self._starts, self._is_part = np.cumsum(counts) - counts, (counts > 1).repeat(counts)

    @classmethod
    def of(cls, executor: Executor, table: LayerTable) -> Layers:
        if (layers := cls._known.get(executor)) is None:
            layers = cls._known[executor] = cls(executor, table)
        return layers

    def by_key(self, values: NDArray[Any], join: np.ufunc = np.add) -> NDArray[Any]:
        """From a column for each layer to one for each of `keys`."""
        wholes = join.reduceat(values, self._starts, axis=-1)
        return np.concatenate([wholes, values[..., self._is_part]], axis=-1)


@dataclass(eq=False)
class Details:
    """What the host knows of a run in a sampled step."""

    has_gradient: list[Flags]  # for each slot of each executor
    trusts: list[Trust]  # by group
    rates: list[float | None]  # by group; None for a tensor, which is sent with the sums


class Layout(NamedTuple):
    """How to read a copy. Those of one layout are stacked, and read together with a row each.

    A row has each executor's sums. In a sampled step, each one's ratios and the rates that are
    tensors follow. If the step may skip, it ends with any `found_inf` and the gradient total.
    """

    subject: Subject
    layers: tuple[Layers, ...]  # by executor
    gradient_passes: tuple[Pass, ...] | None  # by group; None if a survey took all the norms
    skip_above: float | None  # None if only a loss scaler's verdict skips
    has_found_inf: bool
    has_scaler: bool
    details: Details | None

    def skipped(self, rows: Floats) -> Flags:
        """`Controls.skips`, on the host, where it costs no launch."""
        skipped = np.zeros(len(rows), bool)
        if self.skip_above is not None:
            skipped |= ~(rows[:, -1] <= self.skip_above)
        if self.has_found_inf:
            skipped |= rows[:, -2] != 0
        return skipped

    def unpack(self, rows: Floats) -> Iterator[tuple[list[Key], Floats, Floats, Rows | None]]:
        """For each executor: its keys, their squared gradient and weight norms, and any sample."""
        counts = [len(layers.groups) for layers in self.layers]
        widths = [count * len(Pass) * len(Sum) for count in counts] + counts * bool(self.details)
        *blocks, rest = np.split(rows, list(accumulate(widths)), axis=1)
        for at, (layers, count) in enumerate(zip(self.layers, counts, strict=True)):
            sums = blocks[at].reshape(-1, len(Pass), count, len(Sum))
            first = sums[:, Pass.SURVEY]
            if self.gradient_passes is not None:
                passes = np.array(self.gradient_passes, np.intp)[layers.groups]
                first = sums[:, passes, np.arange(count)]
            sample = None
            if self.details and len(rows):
                squares = np.vstack([first[0].T[: Sum.RESULT], sums[0, Pass.APPLY, :, Sum.RESULT]])
                sample = self._sample(at, np.sqrt(squares), blocks[len(counts) + at][0], rest[0])
            weights = sums[..., Sum.WEIGHT].max(axis=1)  # whichever pass took them
            gradients = first[..., Sum.GRADIENT]
            yield layers.keys, layers.by_key(gradients), layers.by_key(weights), sample

    def _sample(self, at: int, norms: Floats, ratios: Floats, tensor_rates: Floats) -> Rows:
        """A split tensor has the norms of all its layers, and the lowest of their ratios."""
        assert self.details is not None
        layers, trusts, sent = self.layers[at], self.details.trusts, iter(tensor_rates)
        groups = layers.by_key(layers.groups, np.minimum)
        rates = [next(sent) if rate is None else rate for rate in self.details.rates]
        rows = np.zeros(len(layers.keys), ROW)
        rows["weight"], rows["gradient"], rows["update"] = np.sqrt(layers.by_key(norms**2))
        rows["lr"] = np.array(rates)[groups]
        rows["adapted"] = np.array([trust.ratio_pass is not None for trust in trusts])[groups]
        rows["clips"] = rows["adapted"] & np.array([trust.caps_rate for trust in trusts])[groups]
        rows["ratio"] = np.where(rows["adapted"], layers.by_key(ratios, np.minimum), 1.0)
        present = self.details.has_gradient[at][layers.slots]
        rows["has_gradient"] = layers.by_key(present, np.minimum)
        rows["is_split"][: len(layers.ids)] = layers.counts > 1
        rows["is_part"][len(layers.ids) :] = True
        return rows


class Copy(NamedTuple):
    """An outcome's numbers, still on the device. It holds no weight or state."""

    layout: Layout
    packed: Tensor

    @classmethod
    def of(cls, outcome: Outcome, is_sampled: bool, subject: Subject = "gradients") -> Copy:
        """Runs after every monitored step, when the caches are cold and each call is dear."""
        table, executors, controls = outcome.table, outcome.executors, outcome.controls
        parts, details = [executor.sums for executor in executors], None
        if is_sampled:
            rates = [each.lr for each in table.groups.settings]
            parts += [executor.ratios for executor in executors]
            parts += [rate.reshape(1) for rate in rates if isinstance(rate, Tensor)]
            details = Details(
                [outcome.has_gradient(executor) for executor in executors],
                [each.trust for each in table.groups.settings],
                [None if isinstance(rate, Tensor) else rate for rate in rates],
            )
        has_found_inf = controls.found_inf is not None
        if controls.found_inf is not None:
            parts.append(controls.found_inf)
        if controls.may_skip or not parts:
            parts.append(outcome.gradient_total.reshape(1))
        layout = Layout(
            "updates" if table.rule.measure_includes_lr else subject,
            tuple(Layers.of(executor, table) for executor in executors),
            None if controls.guarded else tuple(table.groups.gradient_passes),
            controls.skip_above if controls.skip_nonfinite else None,
            has_found_inf,
            has_found_inf or controls.loss_scale is not None,
            details,
        )
        return cls(layout, parts[0].clone() if len(parts) == 1 else joined(parts))

    def stepped_ids(self) -> Iterator[int]:
        """Of the tensors that had a gradient, in a sampled step."""
        if (details := self.layout.details) and self.layout.subject == "gradients":
            for layers, present in zip(self.layout.layers, details.has_gradient, strict=True):
                yield from compress(layers.ids, layers.by_key(present[layers.slots], np.minimum))


class Steps(NamedTuple):
    """The tables have a row for each step and a column for each name, whole tensors first."""

    numbers: list[int]
    names: list[str]
    tensor_count: int
    squares: Floats  # of the gradient norms, or `UNMEASURED`
    bad_weights: Flags
    skipped: Flags
    overflowed: Flags  # skipped under a loss scaler
    sample: Rows  # of the last step if that was sampled, with a weight of `UNMEASURED` otherwise


class Record:
    """Starts one copy to the host, and does not wait for it."""

    def __init__(
        self, copies: list[tuple[int, Copy]], names: dict[Key, str], extras: Extras
    ) -> None:
        self._names, self._extras = names, [name for name in extras if extras[name]]
        self._numbers = list(dict.fromkeys(step for step, _ in copies))
        row_of = {step: row for row, step in enumerate(self._numbers)}
        self._rows: dict[Layout, list[int]] = {}
        stacks: dict[Layout, list[Tensor]] = {}
        for step, copy in copies:
            self._rows.setdefault(copy.layout, []).append(row_of[step])
            stacks.setdefault(copy.layout, []).append(copy.packed)
        parts = [*map(torch.cat, stacks.values()), *(joined(extras[n]) for n in self._extras)]
        self._ends = list(accumulate(part.numel() for part in parts))
        packed = joined(parts)
        self._arrival: torch.cuda.Event | None = None
        self._host = packed.to("cpu", non_blocking=packed.is_cuda)  # into pinned memory
        if packed.is_cuda:
            self._arrival = torch.cuda.current_stream(packed.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def read(self) -> tuple[Steps, dict[str, Floats]]:
        """Waits for the copy. Each of the extras comes flattened."""
        if self._arrival is not None:
            self._arrival.synchronize()
        arrays = np.split(self._host.numpy().astype(np.float64, copy=False), self._ends[:-1])
        extras = dict(zip(self._extras, arrays[len(self._rows) :], strict=True))
        with np.errstate(invalid="ignore"):
            return self._steps(arrays[: len(self._rows)]), extras

    def _steps(self, stacks: list[Floats]) -> Steps:
        layers = dict.fromkeys(each for layout in self._rows for each in layout.layers)
        names = _with_parts(self._names, (key for each in layers for key in each.keys))
        column_of = {key: column for column, key in enumerate(names)}
        spare = len(names)  # the column of tensors that have left the optimizer since
        squares = np.full((len(self._numbers), spare + 1), UNMEASURED)
        bad_weights = np.zeros(squares.shape, bool)
        skipped, overflowed = np.zeros((2, len(squares)), bool)
        sample = np.zeros(spare + 1, ROW)
        sample["weight"] = UNMEASURED
        for (layout, rows), stack in zip(self._rows.items(), stacks, strict=True):
            stack, at = stack.reshape(len(rows), -1), np.array(rows)
            skips = layout.skipped(stack)
            skipped[at[skips]] = True
            overflowed[at[skips]] |= layout.has_scaler
            if layout.gradient_passes is not None:  # with no survey, a skipped step has no norms
                stack, at = stack[~skips], at[~skips]
            for keys, gradients, weights, found in layout.unpack(stack):
                columns = np.array([column_of.get(key, spare) for key in keys])
                cells = np.ix_(at, columns)
                np.logical_or.at(bad_weights, cells, ~np.isfinite(weights))
                if layout.subject == "gradients":
                    np.maximum.at(squares, cells, gradients)  # a step may have several runs
                if found is not None:
                    sample[columns] = _merged(sample[columns], found, layout.subject, skips[0])
        tables = squares[:, :spare], bad_weights[:, :spare], skipped, overflowed, sample[:spare]
        return Steps(self._numbers, list(names.values()), len(self._names), *tables)


def _merged(earlier: Rows, found: Rows, subject: Subject, is_skipped: bool) -> Rows:
    """What is known of some tensors, once another run of the sampled step has been read."""
    is_news = found["has_gradient"].copy()
    if subject == "weights":
        found["gradient"] = found["has_gradient"] = False
    elif subject == "updates":  # the ratio was applied to the gradient or to this, not both
        for field in ("ratio", "lr", "adapted", "clips"):
            found[field] = np.where(earlier["adapted"], earlier[field], found[field])
        found["gradient"] = earlier["gradient"]
        is_news &= earlier["has_gradient"]
    elif is_skipped:
        found["update"] = 0
    return np.where(is_news, found, earlier)


def joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([moved(part, parts[0].device).reshape(-1) for part in parts])


def _with_parts(names: dict[Key, str], keys: Iterable[Key]) -> dict[Key, str]:
    """Adds NAME[i] for those keys that are layers of a split tensor."""
    parts = [key for key in keys if isinstance(key, tuple) and key[0] in names]
    taken = set(names.values()) if parts else ()
    return names | {key: unique(f"{names[key[0]]}[{key[1]}]", taken, key[1]) for key in parts}


def unique(name: str, taken: Container[str], position: int) -> str:
    while name in taken:
        name = f"{name}#{position}"
    return name
