"""The CUDA kernel's machine code, for every architecture that NVRTC 13 supports."""

import itertools

import pytest

from layerwise._backends.cuda import Tuning
from layerwise._rules.adam import ADAM
from layerwise._rules.rescale import RESCALE_GRADIENT, RESCALE_UPDATE
from layerwise._rules.sgd import SGD
from tests.support import nvrtc

TARGETS = [
    *itertools.product((75, 80, 86, 89, 90, 100, 120), (SGD, ADAM), [4096]),
    *itertools.product((75, 90, 120), (RESCALE_GRADIENT, RESCALE_UPDATE), [4096]),
    (90, ADAM, 32764),
]


def name_of(value):
    return getattr(value, "name", None)


def most_wide_loads_in_a_row(opcodes):
    """128-bit loads with no arithmetic between them, and so in flight together."""
    relevant = [op for op in opcodes if op.startswith(("FMUL", "FADD", "BRA", "LDG"))]
    runs = itertools.groupby(relevant, lambda op: op.startswith("LDG") and ".128" in op)
    return max(len(list(run)) for wide, run in runs if wide)


@pytest.mark.parametrize(("architecture", "rule", "argument_bytes"), TARGETS, ids=name_of)
def test_machine_code(architecture, rule, argument_bytes):
    cubin = nvrtc.compile_for(architecture, rule, argument_bytes)
    used, opcodes = nvrtc.resources(cubin), nvrtc.instructions(cubin)
    assert used["STACK"] == used["LOCAL"] == 0, "registers spill"
    assert used["REG"] * Tuning().threads * Tuning().blocks_per_sm <= 65536
    assert any(op.startswith("STG") and ".128" in op for op in opcodes)
    assert most_wide_loads_in_a_row(opcodes) >= 4
    assert not [op for op in opcodes if op.startswith(("ATOM", "RED")) and ".F" in op]


@pytest.mark.parametrize("architecture", [75, 90, 120])
@pytest.mark.parametrize("rule", [SGD, ADAM], ids=name_of)
def test_machine_code_for_rows(architecture, rule):
    cubin = nvrtc.compile_for(architecture, rule, source="cuda/rows.cu")
    used = nvrtc.resources(cubin, "layerwise_rows")
    assert used["STACK"] == used["LOCAL"] == 0, "registers spill"
    assert any(".128" in op for op in nvrtc.instructions(cubin, "layerwise_rows"))
