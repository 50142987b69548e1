"""What docs/frameworks.md says of a LossScaler in accelerate."""

import sys

import pytest
import torch

from layerwise import LAMB, LossScaler
from tests.support.cases import assert_identical, clone_params


@pytest.fixture
def accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.parametrize("ours", [True, False], ids=["LossScaler", "GradScaler"])
def test_only_grad_scaler_tells_accelerate_of_a_skipped_step(accelerator, ours):
    accelerator.scaler = scaler = LossScaler() if ours else torch.amp.GradScaler("cpu")
    model = torch.nn.Linear(2, 1)
    optimizer = LAMB(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    before, scale = clone_params(model.parameters()), scaler.get_scale()

    accelerator.backward(torch.inf * model(torch.ones(2)).sum())
    optimizer.step()
    scheduler.step()

    assert_identical(list(model.parameters()), before)
    assert scaler.get_scale() < scale
    assert optimizer.step_was_skipped is not ours
    assert scheduler.get_last_lr() == [0.5 if ours else 1.0]
    assert "deepspeed.runtime" not in sys.modules


def test_the_statistics_are_learned_saved_and_loaded(accelerator, tmp_path):
    accelerator.scaler = scaler = LossScaler("cpu", 1.0, policy="statistics")
    model = torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, LAMB(model.parameters()))

    def step():
        accelerator.backward(model(torch.full((2,), 8.0)).sum())
        optimizer.step()
        optimizer.zero_grad()
        return scaler.state_dict()

    first = step()
    assert (first["scale"], first["statistics"]["mean"]) == (2**7, 3)
    accelerator.save_state(tmp_path)
    assert step() != first
    accelerator.load_state(tmp_path)
    assert scaler.state_dict() == first
