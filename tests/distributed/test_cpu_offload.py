"""Shards on the CPU under a mesh on another device step exactly as plain CPU tensors do.

A pointer from the wrong device ends the process, so these run on a rank of their own.
"""

import copy
from unittest import mock

import pytest
import torch

from layerwise import LossScaler, NormMonitor, step_in_backward
from tests.support.cases import (
    CASES,
    FUSED_CASES,
    Case,
    assert_identical,
    give_gradients,
    make_params,
)
from tests.support.logs import Log
from tests.support.offload import offloaded, offloaded_params, shard

from .ranks import on_ranks

both_paths = pytest.mark.parametrize("option", ["fused", "torch"])
STOCK = Case(lambda params, **_: torch.optim.SGD(params, lr=0.1), None)


class Pair:
    """An optimizer of offloaded parameters, and its twin with plain ones."""

    def __init__(self, case, dtype=torch.float32, **options):
        self.twins = make_params(dtype=dtype)
        self.params = offloaded_params(self.twins)
        self.optimizer, self.twin = (case.make(p, **options) for p in (self.params, self.twins))

    def give_gradients(self, scale=1.0):
        give_gradients(self.twins, scale=scale)
        for param, twin in zip(self.params, self.twins, strict=True):
            param.grad = offloaded(twin.grad)

    def train(self, steps=2):
        for _ in range(steps):
            self.give_gradients()
            self.optimizer.step()
            self.twin.step()

    def check(self):
        """This compares devices as well as values."""
        assert_identical(list(map(shard, self.params)), self.twins)
        for param, twin in zip(self.params, self.twins, strict=True):
            state = {key: shard(value) for key, value in self.optimizer.state[param].items()}
            assert_identical(state, self.twin.state[twin])


@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(1)
def test_offloaded_state_stays_beside_its_shard(option, dtype):
    for case in FUSED_CASES.values():
        pair = Pair(case, dtype, backend=option, max_grad_norm=1.0)
        pair.train()
        pair.check()
        assert pair.optimizer.backends_in_use == pair.twin.backends_in_use


@both_paths
@pytest.mark.parametrize("name", [name for name in CASES if name not in FUSED_CASES])
@on_ranks(1)
def test_offloaded_copies_of_an_optimizer_that_steps_itself(name, option):
    pair = Pair(CASES[name], backend=option, max_grad_norm=1.0)
    pair.train()
    pair.check()


@pytest.mark.parametrize("source", ["optimizer", "twin"], ids=["sharded", "unsharded"])
@on_ranks(1)
def test_offloaded_parameters_resume(source):
    for case in FUSED_CASES.values():
        pair = Pair(case, torch.bfloat16)
        pair.train()
        saved = getattr(pair, source).state_dict()
        pair.optimizer = case.make(pair.params)
        pair.optimizer.load_state_dict(copy.deepcopy(saved) if source == "twin" else saved)
        pair.train()
        pair.check()


@both_paths
@pytest.mark.parametrize("unscale", [False, True])
@on_ranks(1)
def test_offloaded_gradients_under_a_loss_scaler(option, unscale):
    for case in (*CASES.values(), STOCK):
        pair = Pair(case, backend=option)
        scalers = {pair.optimizer: LossScaler(8.0), pair.twin: LossScaler(8.0)}
        for scale in (8.0, torch.inf, 4.0):
            pair.give_gradients(scale)
            for optimizer, scaler in scalers.items():
                if unscale:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
        pair.check()
        assert scalers[pair.optimizer].get_scale() == 4


@both_paths
@on_ranks(1)
def test_offloaded_layers_are_monitored(option):
    for case in (*CASES.values(), STOCK):
        pair, log, expected = Pair(case, backend=option), Log(), Log()
        with NormMonitor(pair.optimizer, log, every=1), NormMonitor(pair.twin, expected, every=1):
            pair.train()
            pair.give_gradients()
            pair.params[1].grad = pair.twins[1].grad = None
            pair.optimizer.step()
            pair.twin.step()
        pair.check()
        assert list(log) == [1, 2, 3]
        assert log == expected


@on_ranks(1)
def test_a_step_in_backward_waits_for_the_offloaded_gradient():
    """Up to torch 2.11 the hook fires before the gradient has reached the CPU."""
    pair = Pair(CASES["lamb"])
    step_in_backward(pair.optimizer)
    give_gradients(pair.twins)

    def finish_the_copies():
        for param, twin in zip(pair.params, pair.twins, strict=True):
            if param.grad is not None:
                shard(param.grad).copy_(twin.grad)

    in_flight = [offloaded(torch.full_like(twin, torch.nan)) for twin in pair.twins]
    stream = mock.Mock(synchronize=finish_the_copies)
    with (
        mock.patch.object(torch.accelerator, "is_available", return_value=True),
        mock.patch.object(torch.accelerator, "current_stream", return_value=stream),
    ):
        torch.autograd.backward(pair.params, in_flight)
    pair.twin.step()
    pair.check()
