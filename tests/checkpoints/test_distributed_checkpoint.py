"""torch.distributed.checkpoint, in one process."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from layerwise import LAMB, param_groups
from tests.support.cases import CASES, SGD_OPTIONS, assert_identical, give_gradients, train
from tests.support.saving import continue_both

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
FIXTURE = Path(__file__).parent.parent / "data" / "distributed-checkpoint-v1"
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def gather(model, optimizer, options):
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    return {"model": model_state, "optimizer": optimizer_state}


def load(folder, name, model, optimizer, options=None):
    state = gather(model, optimizer, options)
    dcp.load({name: state}, checkpoint_id=folder, no_dist=True)
    states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **states, options=options)


def assert_resumes(folder, model, optimizer, make, options):
    dcp.save({"run": gather(model, optimizer, options)}, checkpoint_id=folder, no_dist=True)
    twin = make(other := copy.deepcopy(model))
    other.reset_parameters()
    load(folder, "run", other, twin, options)
    for _ in range(2):
        give_gradients(list(model.parameters()), list(other.parameters()))
        optimizer.step()
        twin.step()
    assert_identical(other.state_dict(), model.state_dict())


def skip_a_step(optimizer):
    give_gradients([p for g in optimizer.param_groups for p in g["params"]], scale=torch.inf)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("name", ["lars", "larc-sgd"])  # both have a dampening
@pytest.mark.parametrize("options", [None, FLAT], ids=["nested", "flat"])
@pytest.mark.parametrize("saved_after", ["nothing", "a skipped step", "steps"])
@pytest.mark.parametrize("loader_has_skipped", [False, True])
def test_momentum_resumes_started_or_not(name, options, saved_after, loader_has_skipped, tmp_path):
    def make(model, skip=loader_has_skipped):
        optimizer = CASES[name].make(param_groups(model, 0.1), skip_nonfinite=True)
        if skip:
            skip_a_step(optimizer)
        return optimizer

    optimizer = make(model := torch.nn.Linear(4, 3), skip=saved_after == "a skipped step")
    train(optimizer, steps=2 * (saved_after == "steps"))
    assert_resumes(tmp_path, model, optimizer, make, options)


def test_bare_sgd_dampens_alike_after_momentum_that_has_not_started():
    source = CASES["larc-sgd"].make(torch.nn.Linear(4, 3).parameters(), skip_nonfinite=True)
    source.param_groups[0]["adapt"] = False
    skip_a_step(source)
    torch.testing.assert_close(*continue_both(source, torch.optim.SGD))


def test_a_buffer_that_bare_sgd_has_filled_has_started_whatever_its_step_says():
    source = torch.optim.SGD([{"params": [torch.randn(4)], "adapt": False}], **SGD_OPTIONS)
    train(source)
    for state in source.state.values():
        state["step"] = torch.zeros(())
    torch.testing.assert_close(*continue_both(source, CASES["larc-sgd"].make))


def test_a_flattened_checkpoint_needs_the_empty_group_left_out(tmp_path):
    def make(model):
        return LAMB([group for group in param_groups(model, 0.01) if group["params"]])

    train(optimizer := make(model := torch.nn.Linear(4, 3, bias=False)))
    assert_resumes(tmp_path / "without", model, optimizer, make, FLAT)

    train(optimizer := LAMB(param_groups(model, 0.01)))
    assert_resumes(tmp_path / "nested", model, optimizer, lambda m: LAMB(param_groups(m, 0)), None)
    with pytest.raises(IndexError):
        assert_resumes(tmp_path, model, optimizer, lambda m: LAMB(param_groups(m, 0)), FLAT)


@pytest.mark.parametrize("name", ["lars", "lamb", "larc-adamw"])
def test_a_released_checkpoint_loads_and_continues(name):
    model = torch.nn.Linear(4, 3)
    optimizer = CASES[name].make(param_groups(model, 0.5))
    load(FIXTURE, name, model, optimizer)
    following = torch.load(FIXTURE / "next-step.pt", weights_only=True)[name]
    for param, gradient in zip(model.parameters(), following["next_gradients"], strict=True):
        param.grad = gradient
    optimizer.step()
    torch.testing.assert_close(list(model.parameters()), following["next_weights"])
