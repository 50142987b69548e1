"""The CUDA kernel's machine code, for every architecture that NVRTC 13 supports."""

import itertools

import pytest

from layerwise._backends.cuda import Tuning
from layerwise._backends.interface import Family
from tests.support import nvrtc

TARGETS = [
    *itertools.product((75, 80, 86, 89, 90, 100, 120), (Family.SGD, Family.ADAM), [4096]),
    *itertools.product((75, 90, 120), (Family.RESCALE_GRADIENT, Family.RESCALE_UPDATE), [4096]),
    (90, Family.ADAM, 32764),
]


def most_wide_loads_in_a_row(opcodes):
    """128-bit loads with no arithmetic between them, and so in flight together."""
    relevant = [op for op in opcodes if op.startswith(("FMUL", "FADD", "BRA", "LDG"))]
    runs = itertools.groupby(relevant, lambda op: op.startswith("LDG") and ".128" in op)
    return max(len(list(run)) for wide, run in runs if wide)


@pytest.mark.parametrize(("architecture", "family", "argument_bytes"), TARGETS)
def test_machine_code(architecture, family, argument_bytes):
    cubin = nvrtc.compile_for(architecture, family, argument_bytes)
    used, opcodes = nvrtc.resources(cubin), nvrtc.instructions(cubin)
    assert used["STACK"] == used["LOCAL"] == 0, "registers spill"
    assert used["REG"] * Tuning().threads * Tuning().blocks_per_sm <= 65536
    assert any(op.startswith("STG") and ".128" in op for op in opcodes)
    assert most_wide_loads_in_a_row(opcodes) >= 4
    assert not [op for op in opcodes if op.startswith(("ATOM", "RED")) and ".F" in op]


@pytest.mark.parametrize("architecture", [75, 90, 120])
@pytest.mark.parametrize("family", [Family.SGD, Family.ADAM])
def test_machine_code_for_rows(architecture, family):
    cubin = nvrtc.compile_for(architecture, family, source="rows.cu")
    used = nvrtc.resources(cubin, "layerwise_rows")
    assert used["STACK"] == used["LOCAL"] == 0, "registers spill"
    assert any(".128" in op for op in nvrtc.instructions(cubin, "layerwise_rows"))
