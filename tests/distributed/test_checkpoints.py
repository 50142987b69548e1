"""`torch.distributed.checkpoint`, on as many ranks as saved it and on other numbers."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests.support.cases import CASES, FUSED_CASES, assert_identical

from . import layouts
from .layouts import two_nets, whole
from .ranks import on_ranks, run_on_ranks
from .twins import make, step_through


def checkpoint_cases():
    for name, case in CASES.items():
        for dtype in [torch.float32, *[torch.bfloat16] * (name in FUSED_CASES)]:
            yield f"{name}-{dtype}", case, dtype


def resumed(case, model, folder):
    optimizer = make(case, model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step_through(model, optimizer, (2, 3))
    return [whole(param) for param in model.parameters()]


def save_and_resume(layout, folder):
    for name, case, dtype in checkpoint_cases():
        net, fresh = two_nets(dtype)
        model = layout(net)[0]
        optimizer = make(case, model)
        step_through(model, optimizer, (0, 1))
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder / name)
        step_through(model, optimizer, (2, 3))
        expected = [whole(param) for param in model.parameters()]
        assert_identical(resumed(case, layout(fresh)[0], folder / name), expected)
        if dist.get_rank() == 0:
            torch.save(expected, folder / f"{name}.pt")
    dist.barrier()


def check_resumes_elsewhere(layout, saved):
    for name, case, dtype in checkpoint_cases():
        model = layout(two_nets(dtype)[0])[0]
        expected = torch.load(saved / f"{name}.pt")
        torch.testing.assert_close(resumed(case, model, saved / name), expected)


def test_a_resume_on_two_ranks_is_exact(tmp_path):
    run_on_ranks(2, save_and_resume, layout=layouts.fsdp2, folder=tmp_path)


@pytest.fixture(scope="module")
def saved_on_four_ranks(tmp_path_factory):
    """Making it also checks that a resume on the same four ranks is exact."""
    folder = tmp_path_factory.mktemp("four_ranks")
    run_on_ranks(4, save_and_resume, layout=layouts.fsdp2_with_tensor_parallel, folder=folder)
    return folder


@on_ranks(2)
def test_two_ranks_resume_from_four_ranks(saved_on_four_ranks):
    check_resumes_elsewhere(layouts.fsdp2, saved_on_four_ranks)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_process_resumes_from_four_ranks(saved_on_four_ranks):
    check_resumes_elsewhere(lambda net: [net], saved_on_four_ranks)


@on_ranks(2)
def test_an_unsharded_checkpoint_loads():
    net, twin_net = two_nets(torch.bfloat16)
    twin = make(CASES["lamb"], twin_net)
    step_through(twin_net, twin, (0, 1))
    net.load_state_dict(twin_net.state_dict())
    optimizer = make(CASES["lamb"], layouts.fsdp2(net)[0])
    optimizer.load_state_dict(twin.state_dict())
    step_through(net, optimizer, (2,))
    step_through(twin_net, twin, (2,))
    torch.testing.assert_close([whole(p) for p in net.parameters()], list(twin_net.parameters()))


@on_ranks(2)
def test_a_gathered_checkpoint_resumes():
    full = StateDictOptions(full_state_dict=True)
    models = [layouts.fsdp2(net)[0] for net in two_nets(torch.bfloat16)]
    optimizers = [make(CASES["lamb"], model) for model in models]
    step_through(models[0], optimizers[0], (0, 1))
    weights, state = get_state_dict(models[0], optimizers[0], options=full)
    set_state_dict(
        models[1], optimizers[1], model_state_dict=weights, optim_state_dict=state, options=full
    )
    for model, optimizer in zip(models, optimizers, strict=True):
        step_through(model, optimizer, (2, 3))
    assert_identical(*([whole(param) for param in model.parameters()] for model in models))
