"""LossScaler beside the installed torch.amp.GradScaler."""

import inspect
import pickle

import pytest
import torch
from torch.amp import GradScaler

from layerwise import LAMB, LossScaler, step_in_backward
from tests.support.cases import assert_identical, clone_params, make_params

METHODS = [name for name in dir(GradScaler) if not name.startswith("_")]


def iterate(scaler, optimizer, slope):
    optimizer.zero_grad()
    scaler.scale(slope * optimizer.param_groups[0]["params"][0].sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("name", METHODS)
def test_each_method_takes_the_same_arguments(name):
    def arguments(cls):
        parameters = inspect.signature(getattr(cls, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert arguments(LossScaler) == arguments(GradScaler)


def test_the_constructor_takes_the_same_arguments():
    ours = inspect.signature(LossScaler).parameters
    for name, theirs in inspect.signature(GradScaler).parameters.items():
        assert ours[name].default == (None if name == "device" else theirs.default)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (("cpu",), {}),
        (("cpu", 8.0, 4.0, 0.25, 2, True), {}),
        (("cpu", 8.0, 4.0, 0.25, 2, False), {}),
        (("cpu", 8.0), {"growth_interval": 1}),
        (("cpu",), {"init_scale": 8.0}),
        ((), {"device": "cpu", "enabled": False}),
    ],
)
def test_the_same_calls_give_the_same_run(args, kwargs):
    params, runs = make_params([(3,)]), []
    for cls in (LossScaler, GradScaler):
        scaler, weights, seen = cls(*args, **kwargs), clone_params(params), []
        optimizer = torch.optim.SGD(weights, lr=0.1)
        for step, slope in enumerate([1, 1, torch.inf, 1, 1, 1, torch.inf, 1, 1, 1]):
            iterate(scaler, optimizer, slope)
            seen += [scaler.is_enabled(), scaler.get_scale(), scaler.state_dict()]
            seen += weights[0].tolist()
            if step == 4:
                scaler.set_growth_factor(new_factor=8.0)
                scaler.set_backoff_factor(new_factor=0.125)
                scaler.set_growth_interval(new_interval=3)
                scaler = pickle.loads(pickle.dumps(scaler))
        assert scaler.get_growth_factor() == 8
        assert (scaler.get_backoff_factor(), scaler.get_growth_interval()) == (0.125, 3)
        runs.append(seen)
    assert runs[0] == runs[1]


@pytest.mark.parametrize("cls", [LossScaler, GradScaler])
def test_without_cuda_a_scaler_for_it_is_disabled(cls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="CUDA is not available"):
        assert not cls("cuda").is_enabled()
    assert not cls("cuda", enabled=False).is_enabled()  # and no warning


@pytest.mark.parametrize("cls", [LossScaler, GradScaler])
def test_a_disabled_scaler_only_steps(cls):
    scaler, loss = cls("cpu", enabled=False), torch.ones(())
    assert scaler.scale(loss) is loss
    assert scaler.step(torch.optim.SGD(make_params()), closure=lambda: loss) is loss
    scaler.update(4.0)
    for checkpoint in ({}, GradScaler("cpu").state_dict()):
        scaler.load_state_dict(checkpoint)
    assert (scaler.state_dict(), scaler.get_scale()) == ({}, 1)


def test_a_disabled_scaler_divides_nothing_out_in_backward():
    params = make_params([(3,)])
    twins = clone_params(params)
    optimizer, scaler = LAMB(params, eps=1.0), LossScaler(enabled=False)
    step_in_backward(optimizer, scaler=scaler)
    iterate(scaler, optimizer, 1)
    iterate(scaler, twin := LAMB(twins, eps=1.0), 1)
    assert_identical(optimizer.state_dict()["state"], twin.state_dict()["state"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: LossScaler("1024"), ValueError, "device must name"),
        (lambda: LossScaler(device=1.5), TypeError, "device must name"),
        (lambda: LossScaler("cpu", device="cpu"), TypeError, "device was given both"),
        (lambda: LossScaler("cpu", 1, 2, 0.5, 1, True, True), TypeError, "by position"),
        (lambda: LossScaler(enabled="no"), TypeError, "enabled"),
        (lambda: LossScaler(policy="stats"), ValueError, "policy must be one of"),
        (lambda: LossScaler(policy="statistics", dynamic=False), ValueError, "dynamic=False"),
        (lambda: LossScaler().set_growth_factor(1), ValueError, "growth_factor"),
        (lambda: LossScaler().set_backoff_factor(1), ValueError, "backoff_factor"),
        (lambda: LossScaler().set_growth_interval(0), ValueError, "growth_interval"),
        (lambda: LossScaler().update(torch.ones(2)), ValueError, "one element"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
