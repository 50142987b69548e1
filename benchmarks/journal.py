"""A study's results as JSON Lines, so that it can be resumed: a header, then a run to a line."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .results_file import Row


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


class Journal:
    """Keeps the runs beside `results`, which it replaces only when the study is complete."""

    def __init__(self, results: Path, header: dict[str, Any]) -> None:
        self.path, self._results = results.with_suffix(".partial"), results
        first_line = json.dumps(header)
        text = self.path.read_text() if self.path.exists() else ""
        # An interruption may have cut the last line off.
        whole_lines = text[: text.rfind("\n") + 1] or first_line + "\n"
        if whole_lines.splitlines()[0] != first_line:
            raise SystemExit(
                f"{self.path} is an unfinished study with other settings or from another machine. "
                "Repeat the options in its first line, or delete it"
            )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(whole_lines)

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)

    def finish(self) -> None:
        self.path.replace(self._results)
