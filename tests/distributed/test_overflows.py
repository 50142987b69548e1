"""An overflow on one rank skips the step on all, and all keep the same loss scale."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from layerwise import LAMB, LossScaler, step_in_backward
from tests.support.cases import CASES

from . import layouts
from .layouts import backward, every_layout, two_nets
from .ranks import on_ranks
from .twins import STOCK, assert_matches, assert_same_on_all_ranks, make


def spoil_one_rank(model, name):
    gradient = next(p for n, p in model.named_parameters() if n.endswith(name)).grad
    if dist.get_rank() == 1:
        (gradient.to_local() if isinstance(gradient, DTensor) else gradient).view(-1)[0] = torch.inf


@every_layout
@on_ranks()
def test_ranks_skip_together(layout):
    spoiled = {layouts.tensor_parallel: ["up.weight", "head.weight"]}.get(layout, ["up.weight"])
    for case in (*CASES.values(), STOCK):
        net, twin_net = two_nets()
        model, share, _ = layout(net)
        optimizer, twin, scaler = make(case, model), make(case, twin_net), LossScaler(1.0)
        for name in spoiled:
            if layout in (layouts.ddp, layouts.hsdp):  # replicas agree only through backward
                factor = torch.inf if dist.get_rank() == 1 else 1.0
                with model.register_forward_hook(lambda _, __, output, f=factor: f * output):
                    backward(model, 0, share)
            else:
                backward(model, 0, share)
                spoil_one_rank(model, name)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 0.5 ** len(spoiled)
        backward(model, 1, share)
        for param in model.parameters():
            param.grad.mul_(scaler.get_scale())
        scaler.step(optimizer)
        backward(twin_net, 1)
        twin.step()
        assert_matches(model, twin_net)


def step_by_statistics(model, optimizer, scaler, share=(0, 1), factors=(1, 9, torch.inf, 0.1)):
    for step, factor in enumerate(factors):
        model.zero_grad()
        batch = torch.randn(8, 4, 3, generator=torch.Generator().manual_seed(step))
        scaler.scale(factor * model(batch.chunk(share[1])[share[0]]).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("layout", [layouts.ddp, layouts.fsdp2, layouts.tensor_parallel])
@on_ranks()
def test_ranks_learn_the_statistics_of_one_process(layout):
    ways = [(CASES["lamb"], False), (STOCK, False)]
    for case, in_backward in ways + [(CASES["lamb"], True)] * (layout is layouts.fsdp2):
        net, twin_net = two_nets()
        model, share, _ = layout(net)
        scaler, twin = (LossScaler(1.0, policy="statistics") for _ in range(2))
        optimizer = make(case, model)
        if in_backward:
            step_in_backward(optimizer, scaler=scaler)
        step_by_statistics(model, optimizer, scaler, share)
        step_by_statistics(twin_net, make(case, twin_net), twin)
        assert_same_on_all_ranks(scaler.state_dict())
        assert scaler.get_scale() == twin.get_scale() > 1
        expected = twin.state_dict()["statistics"]
        assert scaler.state_dict()["statistics"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("unscale", [False, True])
@on_ranks(2)
def test_a_process_group_shares_the_largest_element(unscale):
    param, scaler = torch.ones(3, requires_grad=True), LossScaler(1.0, policy="statistics")
    optimizer = LAMB([param], process_group=dist.group.WORLD)
    for slopes in [(1.0, 4.0), (16.0, None), (1.0, torch.nan), (0.0, 64.0)]:
        param.grad = None
        if (slope := slopes[dist.get_rank()]) is not None:
            scaler.scale(slope * param.sum()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_same_on_all_ranks(scaler.state_dict())
    statistics = scaler.state_dict()["statistics"]
    assert (statistics["mean"], statistics["samples"]) == (4, 3)
