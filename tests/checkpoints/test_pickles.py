"""Whole objects that the first release pickled. See data/README.md."""

from pathlib import Path

import pytest
import torch

from layerwise import LossScaler

FOLDER = Path(__file__).parent.parent / "data" / "pickles-v1"
FOLLOWING = torch.load(FOLDER / "next-step.pt", weights_only=True)


@pytest.mark.parametrize("name", FOLLOWING)
def test_an_optimizer_loads_and_continues(name):
    optimizer = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param, gradient in zip(params, FOLLOWING[name]["next_gradients"], strict=True):
        param.grad = gradient
    optimizer.step()
    torch.testing.assert_close(params, FOLLOWING[name]["next_weights"])


def test_a_loss_scaler_loads():
    scaler = torch.load(FOLDER / "scaler.pt", weights_only=False)
    assert scaler.state_dict() == LossScaler(512.0, growth_interval=7).state_dict()
