"""The backends that a test can run on."""

from typing import NamedTuple


class Backend(NamedTuple):
    name: str
    option: str  # what to pass as backend=
    device: str
    executor: str  # what backends_in_use must say


BACKENDS = {
    "torch": Backend("torch", "torch", "cpu", "torch"),
    "cpu": Backend("cpu", "fused", "cpu", "cpu"),
    "emulated": Backend("emulated", "fused", "cpu", "cuda"),
    "cuda": Backend("cuda", "fused", "cuda", "cuda"),
}
