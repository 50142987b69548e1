"""Ranks that each step some of the layers, and share a clip and a skip through `process_group`."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import layerwise
from tests.support.cases import CASES, assert_identical, give_gradients, params_of

from . import layouts
from .layouts import backward, two_nets
from .ranks import on_ranks
from .twins import RULES, assert_matches, compare_logs, make


@on_ranks(2)
def test_zero_redundancy_optimizer_clips_skips_and_logs_as_one_process():
    for case in RULES.values():
        net, twin_net = two_nets()
        model, share, _ = layouts.ddp(net)
        guards = {"max_grad_norm": 0.3, "skip_nonfinite": True}
        factory = partial(case.make, process_group=dist.group.WORLD, **guards)
        optimizer = ZeroRedundancyOptimizer(layerwise.param_groups(model, 0.1), factory)
        twin = make(case, twin_net, **guards)
        compare_logs(optimizer, model, share, twin, twin_net)
        for step, kept in enumerate([None, "head.weight", None], start=1):
            backward(model, step, share)
            backward(twin_net, step)
            for one in (net, twin_net):  # then one rank has nothing to step
                for name, param in one.named_parameters():
                    param.grad = param.grad if kept in (None, name) else None
            optimizer.step()
            twin.step()
        backward(model, 9, share)
        if dist.get_rank() == 1:
            optimizer.optim.param_groups[0]["params"][0].grad.fill_(torch.inf)
        optimizer.step()
        assert_matches(model, twin_net)


@on_ranks(2)
def test_a_copy_leaves_the_process_group_behind():
    for case in CASES.values():
        net, twin_net = two_nets()
        copied = copy.deepcopy(make(case, net, max_grad_norm=0.3, process_group=dist.group.WORLD))
        twin = make(case, twin_net, max_grad_norm=0.3)
        params, twins = params_of(copied), params_of(twin)
        give_gradients(params, twins)
        copied.step()  # with the group, the other rank's gradients would count in the clip
        twin.step()
        assert_identical(params, twins)
