"""Cuts a text into passages. The default is the dictionary in Debian's `dict-gcide`."""

from __future__ import annotations

import gzip
import random
from pathlib import Path

GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
PASSAGE_BYTES = 512


def read_passages(path: Path) -> list[str]:
    """Passages that do not overlap, in a shuffled order that is always the same."""
    data = path.read_bytes()
    if path.suffix in (".dz", ".gz"):
        data = gzip.decompress(data)
    starts = list(range(0, len(data), PASSAGE_BYTES))
    random.Random(0).shuffle(starts)
    pieces = (data[start : start + PASSAGE_BYTES].decode("ascii", "ignore") for start in starts)
    # Indentation is a large part of the dictionary, and is too easy to predict.
    return [" ".join(piece.split()) for piece in pieces]
