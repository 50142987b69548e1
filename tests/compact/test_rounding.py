"""What stochastic rounding and shared exponents are there for, and what they must not break."""

import numpy as np
import pytest
import torch

from layerwise import AdamW
from tests.support.cases import assert_identical, clone_params, give_gradients, make_params, train
from tests.support.compact import COMPACT_CASES, decoded, every_compact_case, every_format

pytestmark = every_format

GAPS = {"bfloat16": 2.0**-7, "int8": 2.0**-3}  # between the two values that follow 1


def make(shape, backend, moments, **options):
    param = torch.zeros(shape, device=backend.device, requires_grad=True)
    return param, AdamW([param], weight_decay=0, moments=moments, backend=backend.option, **options)


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_has_no_bias_over_elements_or_over_steps(sign, moments, backend):
    param, optimizer = make(4096, backend, moments, betas=(0.0, 0.0))
    value, errors = sign * (1 + 0.3 * GAPS[moments]), []
    param.grad = torch.full_like(param, value)
    for _ in range(50):
        optimizer.step()
        first, second = (decoded(optimizer.state[param], key) for key in ("exp_avg", "exp_avg_sq"))
        errors.append([first - value, second - value**2])
    errors = np.array(errors) / GAPS[moments]  # rounding to nearest would leave 0.3 or more
    assert np.abs(errors.mean(2)).max() < 0.01
    assert errors.mean(0).std(1).max() < 0.1  # fair coins would give 0.07


@pytest.mark.slow
def test_a_second_moment_follows_a_tenfold_fall_in_the_gradients(moments, backend):
    param, optimizer = make(4096, backend, moments, betas=(0.9, 0.0))
    param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.param_groups[0]["betas"] = (0.9, 0.999)
    param.grad /= 10
    steps = 6000 if backend.executor == "cpu" else 400  # the others are slower
    for _ in range(steps):
        optimizer.step()
    expected = 0.01 + 0.99 * 0.999**steps
    assert decoded(optimizer.state[param], "exp_avg_sq").mean() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("width", [8, 24, 64])
def test_rare_rows_beside_busy_ones_do_not_blow_up(width, moments, backend):
    param, optimizer = make((4096 // width + 1, width), backend, moments, lr=1.0, eps=1e-30)
    sizes = 10.0 ** -torch.randint(9, (len(param), 1))
    sizes[::3], sizes[1::6] = 1, 0
    for _ in range(60):
        touched = (torch.rand(len(param), 1) < 0.05) | (sizes == 1)
        param.grad = (torch.randn(param.shape) * sizes * touched).to(param)
        before = param.detach().clone()
        optimizer.step()
        assert (param - before).abs().max() < 2  # with float32 moments, it is about 1
    assert not param[1::6].any()


def test_a_second_moment_never_becomes_zero(moments, backend):
    param, optimizer = make(4096, backend, moments)
    param.grad = (10.0 ** torch.randint(-16, 16, param.shape)).to(param)
    for _ in range(5):
        optimizer.step()
        assert (decoded(optimizer.state[param], "exp_avg_sq") > 0).all()
        param.grad.zero_()


@every_compact_case
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [70, -1])
def test_a_bad_gradient_reaches_its_weight_and_stays_in_the_state(
    case, bad, place, moments, backend
):
    params = make_params([(4099,)], backend.device)
    optimizer = case.make(params, moments=moments, max_grad_norm=None, backend=backend.option)
    give_gradients(params)
    params[0].grad[place] = bad
    optimizer.step()
    assert not params[0][place].isfinite()
    params[0].data.normal_()
    train(optimizer, steps=1)
    assert not params[0][place].isfinite()


@every_compact_case
def test_neither_threads_nor_the_random_state_matter(case, moments, backend):
    start = make_params([(70_001,)], backend.device)
    give_gradients(start)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        params = clone_params(start)
        params[0].grad = start[0].grad
        optimizer = case.make(params, moments=moments, backend=backend.option)
        random_state = torch.manual_seed(count).get_state()
        # torch's own sums depend on its threads.
        torch.set_num_threads(count if backend.option == "fused" else threads)
        try:
            optimizer.step()
            optimizer.step()
        finally:
            torch.set_num_threads(threads)
        assert torch.equal(torch.get_rng_state(), random_state)
        results.append([params, optimizer.state[params[0]]])
    assert_identical(*results)


def test_every_backend_rounds_as_plain_torch_does(moments, backend):
    params = make_params([(9001,), (9001,)], backend.device)
    twins, case = clone_params(params), COMPACT_CASES["adamw"]
    optimizer = case.make(params, moments=moments, backend=backend.option)
    twin = case.make(twins, moments=moments, backend="torch")
    for _ in range(2):
        give_gradients(params, twins)
        optimizer.step()
        twin.step()
    for key in ("exp_avg", "exp_avg_sq"):
        ours, theirs = decoded(optimizer.state[params[1]], key), decoded(twin.state[twins[1]], key)
        assert (ours != theirs).mean() < 1e-3  # a last bit of float32 may tip one over
