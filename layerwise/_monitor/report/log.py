"""Reads the JSON Lines that NormMonitor writes."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .run import Floats, Run, Series, whole_of
from .text import counted, shortened

TENSOR_METRICS = (
    *("weight_norm", "grad_norm", "update_norm", "trust_ratio"),
    *("peak_grad_norm", "peak_step", "nonfinite_weight", "nonfinite_grad"),
)
GLOBAL_METRICS = (
    "weight_norm",
    "grad_norm",
    "update_norm",
    "trust_ratio_median",
    "clipped_fraction",
    "nonfinite_tensors",
    "skipped",
    "skipped_steps",
    "peak_grad_norm",
    "first_nonfinite_step",
    "noise_scale",
    "batch_size",
)
NONFINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
# Wherever a flat object is cut, one of these closes it: between tokens, in a number, in a string,
# or in an escape. Damage of any other kind is closed by none.
ENDINGS = ("}", "0}", ":0}", '"":0}', '0000"}', '0000":0}', 'n"}', 'n":0}')


class LogError(Exception):
    """The file is not a log that can be read. The message is for the user."""


class Sample(NamedTuple):
    step: int
    # Arrays, because a long log of a large model would take gigabytes as dictionaries.
    columns: NDArray[np.int32]
    values: Floats


def read_log(path: Path) -> tuple[Run, str | None]:
    """Returns the run, and a sentence about what was dropped from it, if anything was."""
    samples: list[Sample] = []
    columns: dict[str, int] = {}
    cut_lines: list[int] = []
    superseded = 0
    for number, line in _lines(path):
        try:
            sample = _sample(_decode(line), columns)
        except LogError as error:
            if not _is_cut_off(line):
                raise LogError(f"{path}, line {number}: {error}") from None
            cut_lines.append(number)
            continue
        while samples and samples[-1].step >= sample.step:
            samples.pop()
            superseded += 1
        samples.append(sample)
    if cut_lines and not samples:
        raise LogError(f"{path}, line {cut_lines[0]}: cut off, and there is no complete sample")
    if not samples:
        raise LogError(
            f"{path} has no samples yet. NormMonitor writes one every `every` steps, "
            "and holds the last back until flush() or close()"
        )
    return _tabulate(samples, columns), _describe_dropped(cut_lines, superseded)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        # Windows PowerShell's redirection writes UTF-16, and a cut can split a character.
        with (
            path.open("rb") as file,
            io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace") as text,
        ):
            for number, line in enumerate(text, 1):
                if content := line.lstrip("\ufeff").strip():
                    yield number, content
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror or error}") from None


def _decode(line: str) -> object:
    try:
        return json.loads(line, parse_int=float)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except RecursionError:
        cause = "nested too deeply"
    raise LogError(f"not JSON ({cause}). A log has one JSON object on each line, uncompressed")


def _is_cut_off(line: str) -> bool:
    if "\0" in line and line[0] in "{\0":  # a power cut leaves NULs where nothing was written
        return True
    for ending in ENDINGS:
        try:
            return isinstance(json.loads(line + ending), dict)
        except (ValueError, RecursionError):
            continue
    return False


def _sample(record: object, columns: dict[str, int]) -> Sample:
    """Keys that are new to `columns` are added to it."""
    if not isinstance(record, dict):
        raise LogError(f"expected one JSON object on each line, found {_quoted(record)}")
    if "step" not in record:
        raise LogError('no "step" key, so this is not a NormMonitor sample')
    step = record["step"]
    if not (isinstance(step, float) and step.is_integer() and abs(step) < 2**53):
        raise LogError(f'"step" must be an integer below 2**53, not {_quoted(step)}')
    keys = [key for key in record if key in columns or _is_metric(key)]
    if not keys:
        raise LogError('no key like "weight_norm/NAME", so this is not a NormMonitor sample')
    return Sample(
        int(step),
        np.array([columns.setdefault(key, len(columns)) for key in keys], np.int32),
        np.array([_number(key, record[key]) for key in keys]),
    )


def _is_metric(key: str) -> bool:
    prefix, slash, name = key.partition("/")
    return (
        name in GLOBAL_METRICS if prefix == "global" else bool(slash) and prefix in TENSOR_METRICS
    )


def _number(key: str, value: object) -> float:
    if isinstance(value, float) and not -math.inf < value < 0:
        return value
    if isinstance(value, str) and value in NONFINITE:
        return NONFINITE[value]
    raise LogError(
        f'{_quoted(key)} must be a number >= 0, "nan", "inf" or "-inf", not {_quoted(value)}'
    )


def _quoted(value: object) -> str:
    return shortened(json.dumps(value, ensure_ascii=False), 80)


def _tabulate(samples: list[Sample], columns: dict[str, int]) -> Run:
    unlogged = len(columns)  # a spare column, for keys that never occur
    values = np.full((len(samples), unlogged + 1), np.nan)
    present = np.zeros(values.shape, bool)
    for row, sample in enumerate(samples):
        values[row, sample.columns] = sample.values
        present[row, sample.columns] = True

    # A superseded run may have had other tensors. Weight norms go first: every tensor has one,
    # so theirs is the order of the optimizer.
    survivors = set(np.flatnonzero(present.any(axis=0)))
    keys = [key for key, at in columns.items() if at in survivors and not key.startswith("global/")]
    keys.sort(key=lambda key: not key.startswith("weight_norm/"))
    names = _parts_after_wholes(dict.fromkeys(key.partition("/")[2] for key in keys))

    per_tensor, overall = {}, {}
    for metric in TENSOR_METRICS:
        chosen = [columns.get(f"{metric}/{name}", unlogged) for name in names]
        per_tensor[metric] = Series(values[:, chosen], present[:, chosen])
    for metric in GLOBAL_METRICS:
        column = columns.get(f"global/{metric}", unlogged)
        overall[metric] = Series(values[:, column].copy(), present[:, column].copy())
    return Run([sample.step for sample in samples], names, per_tensor, overall)


def _parts_after_wholes(names: Collection[str]) -> list[str]:
    place = {name: at for at, name in enumerate(names)}
    return sorted(names, key=lambda name: place[whole_of(name, place) or name])


def _describe_dropped(cut_lines: list[int], superseded: int) -> str | None:
    parts = []
    if cut_lines:
        numbers = ", ".join(map(str, cut_lines[:5])) + (", ..." if len(cut_lines) > 5 else "")
        where = "line" if len(cut_lines) == 1 else "lines"
        parts.append(f"{counted(len(cut_lines), 'cut-off line')} ({where} {numbers})")
    if superseded:
        parts.append(f"{counted(superseded, 'sample')} that a later run superseded")
    return f"Dropped {' and '.join(parts)}." if parts else None
