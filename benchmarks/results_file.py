"""A suite's rows, saved as they come so that a run that is cut short keeps what it measured."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def describe(error: Exception) -> str:
    """What a row says in place of its figures."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


class ResultsFile:
    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
        self.rows.append(rounded)
        self.save(finished=False)

    def save(self, *, finished: bool) -> None:
        header = json.dumps({**self._header, "finished": finished})
        lines = ",\n".join(map(json.dumps, self.rows))  # a row to a line, for readable diffs
        self._path.write_text(f'{header[:-1]},\n"rows": [\n{lines}\n]}}\n')

    def table(self) -> str:
        keys = list(dict.fromkeys(key for row in self.rows for key in row))
        keys.sort(key=lambda key: key == "error")  # last, as it is long
        body = [
            ["" if row.get(key) is None else str(row[key]) for key in keys] for row in self.rows
        ]
        cells = [keys, *body]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
