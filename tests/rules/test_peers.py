"""Final weights from apex, timm, optax, DINO, transformers and torch. See data/README.md."""

import json
from pathlib import Path

import pytest
import torch

import layerwise

PEERS = json.loads((Path(__file__).parent.parent / "data" / "peers.json").read_text())
every_peer = pytest.mark.parametrize("case", PEERS["cases"], ids=lambda case: case["name"])


def replay(case, dtype, device, backend):
    def tensors(rows):
        pairs = zip(rows, PEERS["shapes"], strict=True)
        return [torch.tensor(row, dtype=dtype, device=device).view(shape) for row, shape in pairs]

    params = [torch.nn.Parameter(weight) for weight in tensors(PEERS["weights"])]
    groups = [
        {"params": [param for param in params if param.ndim > 1]},
        {"params": [param for param in params if param.ndim <= 1], **case["vector_group"]},
    ]
    if case["optimizer"] == "LARC":
        inner = getattr(torch.optim, case["inner"])(groups, lr=case["lr"], **case["inner_options"])
        optimizer = layerwise.LARC(inner, **case["options"], backend=backend)
    else:
        cls = getattr(layerwise, case["optimizer"])
        optimizer = cls(groups, lr=case["lr"], **case["options"], backend=backend)

    for factor, gradients in zip(PEERS["lr_factors"], PEERS["gradients"], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = case["lr"] * factor
        for param, gradient in zip(params, tensors(gradients), strict=True):
            param.grad = gradient
        optimizer.step()
    return optimizer, params


def assert_matches(params, case, tolerance):
    for param, final in zip(params, case["final"], strict=True):
        expected = torch.tensor(final, dtype=torch.float64)
        error = (param.detach().cpu().flatten() - expected).abs().max()
        assert error <= tolerance * expected.abs().max()


@every_peer
def test_float64(case):
    _, params = replay(case, torch.float64, "cpu", "auto")
    assert_matches(params, case, case["float64_tolerance"])


@every_peer
def test_float32(case, backend):
    optimizer, params = replay(case, torch.float32, backend.device, backend.option)
    assert optimizer.backends_in_use == (backend.executor,)
    assert_matches(params, case, 2e-5)
