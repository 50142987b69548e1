import copy
import pickle
from unittest import mock

import pytest
import torch

from layerwise import LAMB, LossScaler
from tests.support.cases import (
    CASES,
    assert_identical,
    assert_unchanged,
    clone_params,
    every_case,
    every_fused_case,
    give_gradients,
    make_params,
    snapshot,
)


def backward(scaler, params, step, spoiled=False):
    generator = torch.Generator().manual_seed(step)
    slopes = [0.01 * torch.randn(param.shape, generator=generator) for param in params]
    if spoiled:
        slopes[-1][-1] = torch.inf
    for param in params:
        param.grad = None
    loss = sum((p.float() * s.to(p.device)).sum() for p, s in zip(params, slopes, strict=True))
    (scaler.scale(loss) if scaler else loss).backward()


def check_against_unscaled(make, scaler, device, unscale):
    """Overflows on the first step and on a later one, and must then match a run with neither."""
    params = make_params(device=device)
    twins = clone_params(params)
    optimizer, twin = make(params), make(twins)
    for step, spoiled in enumerate([True, False, True, False, False]):
        backward(scaler, params, step, spoiled)
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if not spoiled:
            backward(None, twins, step)
            twin.step()
    assert scaler.get_scale() == 2.0**14
    assert_identical(params, twins)
    assert_identical(optimizer.state_dict()["state"], twin.state_dict()["state"])


@every_case
@pytest.mark.parametrize("kind", ["ours", "torch", "torch fused"])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_scaled_run_equals_an_unscaled_one(case, kind, unscale, backend):
    options = {"fused_unscale": kind == "torch fused", "max_grad_norm": 0.1}
    scaler = LossScaler() if kind == "ours" else torch.amp.GradScaler(backend.device)
    check_against_unscaled(
        lambda params: case.make(params, backend=backend.option, **options),
        scaler,
        backend.device,
        unscale,
    )


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_with_an_optimizer_that_it_cannot_fuse(unscale, options):
    check_against_unscaled(lambda p: torch.optim.AdamW(p, **options), LossScaler(), "cpu", unscale)


def test_with_sparse_gradients():
    table = torch.nn.Embedding(5, 2, sparse=True)
    expected = table.weight.detach() - torch.tensor([0.0, 2, 0, 0, 0])[:, None]
    optimizer, scaler = torch.optim.SGD(table.parameters(), lr=1.0), LossScaler()
    scaler.scale(table(torch.tensor([1, 1])).sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(table.weight, expected)


@every_case
@pytest.mark.parametrize("make_scaler", [LossScaler, lambda: torch.amp.GradScaler("cpu")])
def test_no_gradients(case, make_scaler):
    optimizer, scaler = case.make(make_params(), fused_unscale=True), make_scaler()
    before = snapshot(optimizer)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert_unchanged(optimizer, before)


@every_fused_case
def test_scales_of_1_and_65536_agree_on_float16(case, backend):
    params = make_params(device=backend.device, dtype=torch.float16)
    twins = clone_params(params)
    runs = [
        (case.make(weights, backend=backend.option), LossScaler(scale, dynamic=False))
        for weights, scale in [(params, 1.0), (twins, 65536.0)]
    ]
    for _ in range(3):
        give_gradients(params, scale=0.01)
        for param, twin in zip(params, twins, strict=True):
            twin.grad = (param.grad.float() * 65536).half()
        for optimizer, scaler in runs:
            scaler.step(optimizer)
            scaler.update()
    assert_identical(params, twins)
    assert runs[1][0].state[twins[0]]["step"] == 3


def test_float16_gradients_too_small_to_unscale_in_place(backend):
    (param,) = make_params([(9,)], backend.device, torch.float16)
    optimizer, scaler = LAMB([param], backend=backend.option), LossScaler()
    param.grad = torch.full_like(param, 2.0**-14)
    scaler.step(optimizer)
    assert (optimizer.state[param]["exp_avg"] == 0.1 * 2.0**-30).all()
    assert (param.grad == 2.0**-14).all()


def test_unscaling_float16_in_place_warns_and_is_right():
    (param,) = make_params([(3,)], dtype=torch.float16)
    param.grad = torch.full_like(param, 3e4)
    with pytest.warns(UserWarning, match="smallest become zero"):
        LossScaler(2.0**26).unscale_(torch.optim.SGD([param]))
    assert (param.grad == 3e4 * 2.0**-26).all()


def test_a_scaled_step_is_one_launch_with_no_read_back(emulate):
    gpu = emulate()
    for device in ("cpu", "meta"):  # reading a meta tensor is an error
        params = make_params(device=device)
        optimizer, scaler = LAMB(params), LossScaler()
        for step in range(2):
            gpu.launches.clear()
            backward(scaler, params, step)
            scaler.step(optimizer)
            scaler.update()
        assert gpu.launches == ["layerwise_step"] * (device == "cpu")


@pytest.mark.parametrize("init_scale", [8.0, 2.0**126])
def test_the_schedule_and_checkpoints_are_grad_scalers(init_scale):
    settings = (init_scale, 4.0, 0.25, 2)
    scalers = [LossScaler(*settings), torch.amp.GradScaler("cpu", *settings)]
    params = make_params()
    optimizers = [LAMB(params[:1]), torch.optim.SGD(params[1:])]
    for step, spoiled in enumerate([0, 0, 0, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0]):
        for scaler in scalers:
            backward(scaler, params, step, spoiled)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update(*[3.0] * (step == 9))
        assert scalers[0].state_dict() == scalers[1].state_dict()
        if step == 4:
            scalers[0] = LossScaler()
            scalers[0].load_state_dict(scalers[1].state_dict())
        if step == 7:
            scalers[0] = pickle.loads(pickle.dumps(copy.deepcopy(scalers[0])))


def test_a_static_scale_skips_but_does_not_move():
    optimizer, scaler = (
        CASES["lars"].make(params := make_params()),
        LossScaler(4.0, growth_interval=1, dynamic=False),
    )
    for step, spoiled in enumerate([False, True]):
        backward(scaler, params, step, spoiled)
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), optimizer.state[params[0]]["step"]) == (4.0, 1)


def test_scale_takes_containers():
    one = torch.ones(())
    assert LossScaler(2.0).scale([one, (one,)]) == [2, (2,)]


def test_misuse():
    for name, bad in [
        ("init_scale", 0),
        ("init_scale", 1e39),
        ("growth_factor", 1),
        ("backoff_factor", 1),
        ("growth_interval", 0),
    ]:
        with pytest.raises(ValueError, match=name):
            LossScaler(**{name: bad})
    scaler, optimizer = LossScaler(), LAMB(make_params())
    with pytest.raises(RuntimeError, match="follows step"):
        scaler.update()
    with pytest.raises(ValueError, match="closure"):
        scaler.step(torch.optim.SGD(make_params()), lambda: 0)
    with pytest.raises(ValueError, match="lacks"):
        scaler.load_state_dict({})
    scaler.step(optimizer)
    for repeated in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="update"):
            repeated(optimizer)


@pytest.mark.parametrize("proxy", ["lightning", "fabric", "unknown"])
def test_through_a_proxy_that_poses_as_the_optimizer(proxy):
    from lightning.fabric.strategies import SingleDeviceStrategy
    from lightning.fabric.wrappers import _FabricOptimizer
    from lightning.pytorch.core.optimizer import LightningOptimizer

    strategy = mock.Mock(optimizer_step=lambda optimizer, closure: optimizer.step(closure))

    class Unknown(LAMB):
        def __init__(self, inner):
            vars(self).update(vars(inner), step=inner.step)

    def make(params):
        if proxy == "lightning":
            return LightningOptimizer._to_lightning_optimizer(LAMB(params), strategy)
        if proxy == "fabric":
            return _FabricOptimizer(LAMB(params), SingleDeviceStrategy())
        return Unknown(LAMB(params))

    check_against_unscaled(make, LossScaler(), "cpu", unscale=False)
