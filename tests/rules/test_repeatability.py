"""What a fused step promises beyond its numbers: the same bits every time, and no allocation."""

import pytest
import torch

from benchmarks.measure import peak_bytes
from layerwise import LARC
from layerwise._backends import cpu
from tests.support.backends import BACKENDS
from tests.support.cases import (
    FUSED_CASES,
    assert_identical,
    clone_params,
    every_case,
    every_fused_case,
    give_gradients,
    make_params,
    train,
)
from tests.support.tensors import full_value, random_gradient

# The first is split among threads or not, depending on how many there are.
SHAPES = [(9 * cpu.CHUNK_SIZE + 3,), (4 * cpu.CHUNK_SIZE,), (cpu.CHUNK_SIZE + 1,), *[(999,)] * 20]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@every_fused_case
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_the_thread_count_changes_no_bit(case, max_grad_norm, set_threads):
    start = make_params([(500, 16), *SHAPES])
    give_gradients(start)
    start[0].grad = random_gradient(start[0], torch.randint(500, (40_000,)).tolist())
    results = []
    for threads in (1, 2, 3, 8):
        set_threads(threads)
        params = clone_params(start)
        for param, original in zip(params, start, strict=True):
            param.grad = original.grad
        groups = [{"params": params[:1], "rowwise": True}, {"params": params[1:]}]
        optimizer = case.make(groups, max_grad_norm=max_grad_norm, backend="fused")
        for _ in range(2):
            optimizer.step()
        results.append(params)
    assert_identical(results[1:], results[:1] * 3)


@every_fused_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_alignment_changes_no_bit(case, dtype, fused):
    params = make_params([(20_000,)], fused.device, dtype)
    twins = clone_params(params)
    optimizers = [case.make(weights, backend="fused") for weights in (params, twins)]
    for _ in range(2):
        twins[0].grad = torch.randn(20_001).to(params[0])[1:]  # as in one of DDP's buckets
        params[0].grad = twins[0].grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    assert_identical(params, twins)


def test_every_thread_flushes_denormals_if_the_caller_does(set_threads):
    set_threads(3)
    params = make_params([(cpu.CHUNK_SIZE,)] * 40)
    give_gradients(params, scale=1e-20)
    optimizer = FUSED_CASES["adamw"].make(params)
    torch.set_flush_denormal(True)
    try:
        optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert not any(state["exp_avg_sq"].any() for state in optimizer.state.values())
    assert (torch.full((10**6,), 1e-20) ** 2).all()  # the workers have their own mode back


@every_case
def test_without_avx2(case, monkeypatch, set_threads):
    monkeypatch.setattr(cpu, "WIDEST_BITS", 0)
    set_threads(2)
    params = make_params(SHAPES[2:4])
    if case in FUSED_CASES.values():
        params += make_params(dtype=torch.bfloat16) + make_params(dtype=torch.float16)
    optimizer, follower = case.follow(params, BACKENDS["cpu"], max_grad_norm=100.0)
    train(optimizer, follower)
    follower.check(full_value(optimizer))


@every_fused_case
def test_a_step_allocates_nothing_that_grows_with_the_tensors(case, fused):
    params = make_params([(300, 300), (300, 300)], fused.device)
    params[1].data = params[1].data[:, ::2]  # staged through a copy, which is kept
    optimizer = case.make(params, max_grad_norm=1.0, backend="fused")
    train(optimizer, steps=1)
    assert peak_bytes(params[0].clone, params[0].device) >= params[0].nbytes
    assert peak_bytes(optimizer.step, params[0].device) == 0


def test_an_optimizer_that_steps_itself_costs_one_reused_copy_of_the_weights():
    class InPlace(torch.optim.SGD):
        pass

    params = make_params([(300, 300), (500,)])
    give_gradients(params)
    optimizer, size = LARC(InPlace(params), measure="update"), sum(p.nbytes for p in params)
    assert size <= peak_bytes(optimizer.step, params[0].device) < 1.01 * size
    assert peak_bytes(optimizer.step, params[0].device) < 0.01 * size
