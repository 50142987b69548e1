"""Nothing lands on a device other than its parameter's. With no card, "meta" is the other device.

It has no memory, so a kernel that is given one of its pointers crashes, and a read is an error.
"""

import contextlib

import pytest
import torch

from layerwise import LAMB, LossScaler, NormMonitor, step_in_backward
from layerwise._backends import abi
from layerwise.compat.apex import LegacyFusedAdam
from tests.support.cases import (
    assert_identical,
    every_case,
    every_fused_case,
    give_gradients,
    make_params,
    params_of,
    snapshot,
    train,
)
from tests.support.logs import Log
from tests.support.saving import through_a_file
from tests.support.tensors import random_gradient


def outcome(optimizer):
    taken = snapshot(optimizer)
    return taken["weights"], taken["state"]


@every_case
def test_the_default_device_is_ignored_by_steps_scalers_monitors_and_loads(case, backend):
    def run(context):
        torch.manual_seed(0)
        params, log = make_params(device=backend.device), Log()
        with context():
            optimizer = case.make(params, backend=backend.option, max_grad_norm=1.0)
            scaler, monitor = LossScaler(4.0), NormMonitor(optimizer, log, every=1)
        for step, scale in enumerate([1.0, torch.inf, 1.0, 1.0]):
            give_gradients(params, scale=scale)
            params[1].grad = None if step == 2 else params[1].grad
            with context():
                if step == 3:
                    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
                    scaler.load_state_dict(scaler.state_dict())
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
                monitor.flush()
        assert scaler.get_scale() == 2
        assert list(log) == [1, 2, 3, 4]
        if isinstance(getattr(optimizer, "optim", None), torch.optim.RMSprop):
            for state in optimizer.state.values():
                del state["step"]  # torch itself makes this on the default device
        return outcome(optimizer), log

    assert_identical(run(lambda: torch.device("meta")), run(contextlib.nullcontext))


@every_fused_case
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_default_device_is_ignored_by_tables_and_16_bit_weights(case, in_backward, backend):
    def run(default):
        torch.manual_seed(0)
        dense, table = params = make_params([(7, 5), (9, 4)], backend.device, torch.bfloat16)
        steps = [[torch.randn_like(dense), random_gradient(table, [1, 4, 1])] for _ in range(2)]
        torch.set_default_device(default)
        try:
            groups = [{"params": [dense]}, {"params": [table], "rowwise": True}]
            optimizer = case.make(groups, backend=backend.option)
            if in_backward:
                step_in_backward(optimizer)
            for gradients in steps:
                torch.autograd.backward(params, gradients)
                optimizer.step()
                optimizer.zero_grad()
        finally:
            torch.set_default_device(None)
        return outcome(optimizer)

    assert_identical(run("meta"), run(None))


@every_fused_case
def test_parameters_on_two_devices_keep_their_state_beside_them(case):
    here, there = make_params(), make_params(device="meta")
    optimizer = case.make([*there, *here])
    twin = case.make([param.detach().clone() for param in here])
    for _ in range(2):
        give_gradients(there)
        give_gradients(here, params_of(twin))
        optimizer.step()
        twin.step()
    assert_identical(here, params_of(twin))
    assert optimizer.backends_in_use == ("cpu", "torch")
    for param in (*here, *there):
        assert {value.device for value in optimizer.state[param].values()} == {param.device}


@every_fused_case
def test_state_follows_a_model_to_another_device(case):
    params = make_params()
    optimizer = case.make(params)
    train(optimizer, steps=1)
    for param in params:
        param.grad = None
        torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach().to("meta")))
    train(optimizer, steps=1)
    assert optimizer.backends_in_use == ("torch",)
    assert all(value.is_meta for param in params for value in optimizer.state[param].values())


def assert_raises_and_recovers(optimizer, follower, holder, key):
    """A value with no memory cannot be brought back, so the right result is an error."""
    before = [param.detach().clone() for param in params_of(optimizer)]
    good, holder[key] = holder[key], torch.as_tensor(holder[key]).to("meta")
    with pytest.raises((ValueError, RuntimeError), match="meta"):
        optimizer.step()
    assert_identical(params_of(optimizer), before)
    holder[key] = good
    train(optimizer, follower, steps=1)
    follower.check()


@every_fused_case
@pytest.mark.parametrize("moved", ["moment", "step"])
def test_state_moved_to_another_device_never_reaches_a_kernel(case, moved, backend):
    params = make_params(device=backend.device)
    optimizer, follower = case.follow(params, backend)
    train(optimizer, follower, steps=2)
    state = optimizer.state[params[2]]
    moment = "exp_avg" if "exp_avg" in state else "momentum_buffer"
    assert_raises_and_recovers(optimizer, follower, state, moment if moved == "moment" else moved)


@every_fused_case
def test_a_rate_on_another_device_never_reaches_a_kernel(case, backend):
    optimizer, follower = case.follow(make_params(device=backend.device), backend)
    train(optimizer, follower, steps=2)
    assert_raises_and_recovers(optimizer, follower, optimizer.param_groups[0], "lr")


@every_fused_case
def test_a_rate_on_the_cpu_serves_parameters_elsewhere(case):
    params = make_params(device="meta")
    optimizer = case.make(params)
    optimizer.param_groups[0]["lr"] = rate = torch.tensor(0.1)
    train(optimizer)
    assert optimizer.param_groups[0]["lr"] is rate
    assert [optimizer.state[param]["step"].is_meta for param in params] == [True] * 3


@pytest.mark.parametrize("name", ["grads", "output_params", "scale"])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_argument_on_another_device_never_reaches_a_kernel(name, earlier_steps, fused):
    (param,) = make_params([(7, 5)], fused.device)
    optimizer = LegacyFusedAdam([param])
    given = {
        "grads": [torch.randn_like(param)],
        "output_params": [torch.empty_like(param)],
        "scale": param.new_ones(()),
    }
    for _ in range(earlier_steps):
        optimizer.step(**given)
    before = param.detach().clone()
    given[name] = given[name].to("meta") if name == "scale" else [given[name][0].to("meta")]
    with pytest.raises((ValueError, RuntimeError), match=r"meta|output_params on"):
        optimizer.step(**given)
    assert_identical(param.detach(), before)


@pytest.mark.parametrize("name", ["grad_scale", "found_inf"])
@pytest.mark.parametrize("rowwise", [False, True])
def test_a_grad_scalers_tensor_on_another_device_never_reaches_a_kernel(name, rowwise, fused):
    params = make_params([(7, 5)], fused.device)
    optimizer = LAMB([{"params": params, "rowwise": rowwise}], fused_unscale=True, backend="fused")
    before = params[0].detach().clone()
    optimizer.grad_scale, optimizer.found_inf = params[0].new_ones(()), params[0].new_zeros(())
    setattr(optimizer, name, getattr(optimizer, name).to("meta"))
    give_gradients(params)
    with pytest.raises(RuntimeError, match="meta"):
        optimizer.step()
    assert_identical(params[0].detach(), before)


def test_a_kernels_record_refuses_an_address_on_another_device():
    with pytest.raises(RuntimeError, match="on cpu cannot be given a tensor on meta"):
        abi.address(torch.ones(1, device="meta"), torch.device("cpu"))
