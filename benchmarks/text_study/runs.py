"""The finished runs, as read from a results file."""

from __future__ import annotations

from pathlib import Path

from ..journal import read_rows
from .plan import Case
from .training import Outcome

Runs = dict[Case, Outcome]


def read_runs(path: Path) -> Runs:
    return {
        Case(*map(row.get, Case._fields)): Outcome(*map(row.get, Outcome._fields))
        for row in read_rows(path)
    }
