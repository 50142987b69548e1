"""The results as JSON Lines: the versions of the libraries, then a run to a line."""

from __future__ import annotations

import json
from importlib.metadata import version
from pathlib import Path

from .plan import Case
from .training import Outcome

Runs = dict[Case, Outcome]


def read_runs(path: Path) -> Runs:
    rows = map(json.loads, path.read_text().splitlines()[1:])
    return {
        Case(*map(row.get, Case._fields)): Outcome(*map(row.get, Outcome._fields)) for row in rows
    }


def start_or_resume(path: Path, inputs: dict[str, str]) -> Runs:
    """The runs that are finished. A line that an interruption cut off is dropped."""
    versions = {name: version(name) for name in ("torch", "transformers", "peft")}
    header = json.dumps({**inputs, **versions})
    text = path.read_text() if path.exists() else ""
    whole_lines = text[: text.rfind("\n") + 1] or header + "\n"
    if whole_lines.splitlines()[0] != header:
        raise SystemExit(
            f"{path} is an unfinished study with other inputs or versions. "
            "Use those in its first line, or delete it"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(whole_lines)
    return read_runs(path)


def append(path: Path, case: Case, outcome: Outcome) -> None:
    with path.open("a") as file:
        print(json.dumps({**case._asdict(), **outcome._asdict()}), file=file)
