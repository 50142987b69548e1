"""CuPy imports even where CUDA's headers, or NVRTC's builtins, are missing."""

import sys
from unittest import mock

import pytest
import torch

from layerwise import LAMB
from layerwise._backends import selection
from tests.support import oracle
from tests.support.cases import make_params, train

FAILURE = "failed to open libnvrtc-builtins.so.12.8"


@pytest.fixture(autouse=True)
def _cpu_tensors_get_the_verdict_of_such_a_card(monkeypatch):
    cupy = mock.MagicMock()
    cupy.cuda.nvrtc.getSupportedArchs.return_value = (75, 90)
    cupy.cuda.nvrtc.getVersion.return_value = (12, 8)
    cupy.cuda.runtime.driverGetVersion.return_value = 12080
    cupy.cuda.Device.return_value.__exit__.return_value = False
    cupy.RawKernel.return_value.compile.side_effect = RuntimeError(FAILURE)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setattr(torch.version, "cuda", "12.8")
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        patch.setattr(torch.cuda, "get_device_properties", mock.Mock())
        verdict = selection.fused_backend.__wrapped__(torch.device("cuda", 0))
    monkeypatch.setattr(selection, "fused_backend", lambda device: verdict)
    selection._warn_once.cache_clear()


def test_auto_warns_once_with_the_fix_and_steps_in_torch(recwarn):
    for _ in range(2):
        optimizer = LAMB(make_params())
        follower = oracle.Oracle(oracle.lamb, optimizer)
        train(optimizer, follower)
        follower.check()
        assert optimizer.backends_in_use == ("torch",)
    (warning,) = recwarn
    for part in (FAILURE, "pip install", "cupy-cuda12x[ctk]", "CUDA_PATH"):
        assert part in str(warning.message)


def test_fused_raises_with_the_fix():
    optimizer = LAMB(make_params(), backend="fused")
    with pytest.raises(ValueError, match=r"CuPy cannot compile.*cupy-cuda12x\[ctk\]"):
        train(optimizer)
    assert not optimizer.state
