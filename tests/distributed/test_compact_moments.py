"""Compact moments of sharded and replicated parameters, and their checkpoints."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.cases import assert_identical
from tests.support.compact import (
    COMPACT_CASES,
    FORMATS,
    assert_within_rounding,
    every_format,
    format_of,
)

from .layouts import TENSOR_PLAN, line, whole
from .ranks import on_ranks, run_on_ranks
from .twins import assert_same_on_all_ranks, step_through


class Wide(nn.Module):
    """Every tensor but the biases is large enough for compact moments."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up = nn.Linear(64, 256)  # its rows are whole blocks, and so are those of `down`
        self.down = nn.Linear(256, 33)
        self.ragged = nn.Parameter(torch.randn(67, 70))
        self.flat = nn.Parameter(torch.randn(4099))
        self.stack = nn.Parameter(torch.randn(3, 41, 35))
        self.fused = nn.Parameter(torch.randn(3 * 23, 64))  # a shard ends inside its second layer
        self.row = nn.Parameter(torch.randn(1, 4160))  # FSDP2 leaves a rank with none of it

    def forward(self, x):
        return self.down(self.up(x).tanh())


def unsharded(net):
    return net


def fsdp2(net):
    return fully_shard(net, mesh=line())


def tensor_parallel(net):
    mesh = line()
    for name, dim in [("ragged", 1), ("stack", 1), ("fused", 0)]:
        spread = distribute_tensor(getattr(net, name).detach(), mesh, [Shard(dim)])
        setattr(net, name, nn.Parameter(spread))
    return parallelize_module(net, mesh, TENSOR_PLAN)


every_sharding = pytest.mark.parametrize("layout", [fsdp2, tensor_parallel])
NAMES = ("lars", "larc-adamw")


def build(layout, name, moments, **options):
    model = layout(Wide())
    named = dict(model.named_parameters())
    split = [named.pop("fused"), named.pop("stack")]
    groups = [{"params": list(named.values())}, {"params": split, "split": 3}]
    return model, COMPACT_CASES[name].make(groups, moments=moments, **options)


def weights_of(model):
    return [whole(param).clone() for param in model.parameters()]


def weights_after(model, optimizer, steps):
    step_through(model, optimizer, steps)
    return weights_of(model)


@every_sharding
@every_format
@on_ranks(2)
def test_shards_step_as_one_process_does(layout, moments):
    for name in COMPACT_CASES:
        expected = weights_after(*build(unsharded, name, "float32"), range(3))
        for backend in ("fused", "torch"):
            model, optimizer = build(layout, name, moments, backend=backend)
            actual = weights_after(model, optimizer, range(3))
            assert_within_rounding(actual, expected, weights_of(Wide()))
            assert_same_on_all_ranks(actual)
            for param in model.parameters():
                is_large = param.numel() >= 4096
                assert format_of(optimizer.state[param]) == (moments if is_large else "float32")


@every_sharding
@every_format
@on_ranks(2)
def test_the_limit_holds_exactly_for_each_layer_over_its_shards(layout, moments):
    model, optimizer = build(layout, "larc-adamw", moments)
    optimizer.param_groups[1]["lr"] = 1.0
    for step in range(2):
        before = whole(model.fused).double().view(3, -1).clone()
        step_through(model, optimizer, [step])
        moved = whole(model.fused).double().view(3, -1) - before
        torch.testing.assert_close(moved.norm(dim=1), 0.02 * before.norm(dim=1), rtol=1e-6, atol=0)


@every_format
@on_ranks(2)
def test_replicas_stay_identical(moments):
    net = Wide()
    net = nn.Sequential(net.up, net.down)
    model = DistributedDataParallel(net)
    optimizer = COMPACT_CASES["lamb"].make(model.parameters(), moments=moments)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
    assert_same_on_all_ranks([weights_of(net), optimizer.state_dict()["state"]])


def state_of(model, optimizer, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    return {"model_state_dict": weights, "optim_state_dict": state}


def resumed(layout, name, moments, folder, options=None):
    model, optimizer = build(layout, name, moments)
    dcp.load(state := state_of(model, optimizer, options), checkpoint_id=folder)
    set_state_dict(model, optimizer, **state, options=options)
    return weights_of(model), weights_after(model, optimizer, (2, 3))


def save_and_resume(layout, folder, options=None):
    for name in NAMES:
        for moments in FORMATS:
            place = folder / f"{name}-{moments}"
            model, optimizer = build(layout, name, moments)
            step_through(model, optimizer, (0, 1))
            dcp.save(state_of(model, optimizer, options), checkpoint_id=place)
            expected = weights_after(model, optimizer, (2, 3))
            assert_identical(resumed(layout, name, moments, place, options)[1], expected)
            if not dist.is_initialized() or dist.get_rank() == 0:
                torch.save(expected, place / "expected.pt")


def check_resumes_elsewhere(layout, folder):
    for name in NAMES:
        for moments in FORMATS:
            place = folder / f"{name}-{moments}"
            start, actual = resumed(layout, name, moments, place)
            assert_within_rounding(actual, torch.load(place / "expected.pt"), start)


@every_sharding
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_resume_is_exact_on_as_many_ranks_and_close_on_others(layout, tmp_path):
    run_on_ranks(2, save_and_resume, layout=layout, folder=tmp_path)
    run_on_ranks(4, check_resumes_elsewhere, layout=layout, folder=tmp_path)
    check_resumes_elsewhere(unsharded, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_resume_from_one_process_is_exact_there_and_close_on_two_ranks(tmp_path):
    save_and_resume(unsharded, tmp_path)
    run_on_ranks(2, check_resumes_elsewhere, layout=fsdp2, folder=tmp_path)


def test_a_flattened_checkpoint_resumes_exactly(tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    run_on_ranks(2, save_and_resume, layout=fsdp2, folder=tmp_path, options=options)


@every_sharding
@every_format
@on_ranks(2)
def test_gathered_and_plain_state_dicts_resume_exactly(layout, moments):
    full = StateDictOptions(full_state_dict=True)
    for name in NAMES:
        source, gathered, plain = (build(layout, name, moments) for _ in range(3))
        step_through(*source, (0, 1))
        set_state_dict(*gathered, **copy.deepcopy(state_of(*source, full)), options=full)
        for target, origin in zip(plain, source, strict=True):
            target.load_state_dict(origin.state_dict())
        expected = weights_after(*source, (2, 3))
        assert_identical(weights_after(*gathered, (2, 3)), expected)
        assert_identical(weights_after(*plain, (2, 3)), expected)


@every_sharding
@every_format
@on_ranks(2)
def test_an_unsharded_checkpoint_loads_into_every_format(layout, moments):
    for name in NAMES:
        net, saver = build(unsharded, name, moments)
        start = weights_after(net, saver, (0, 1))
        trained, saved = copy.deepcopy(net), copy.deepcopy(saver.state_dict())
        expected = weights_after(net, saver, (2, 3))
        for target in ("float32", *FORMATS):
            model, loader = build(lambda _, net=trained: layout(copy.deepcopy(net)), name, target)
            loader.load_state_dict(saved)
            assert_within_rounding(weights_after(model, loader, (2, 3)), expected, start)
