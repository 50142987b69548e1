"""State and weights that have been edited, moved or left to run for very long."""

import gc
import weakref

import pytest
import torch

from layerwise import LAMB, LARC, LARS, AdamW, LARCAdamW
from layerwise._backends.cpu import native
from layerwise._step import changes
from tests.support import oracle
from tests.support.cases import (
    assert_identical,
    clone_params,
    every_fused_case,
    give_gradients,
    make_params,
    train,
)
from tests.support.compact import decoded_moments
from tests.support.saving import continue_both
from tests.support.tensors import full_value


@pytest.mark.parametrize("eps", [1e-8, 1e-15])
@pytest.mark.parametrize(("first_moment", "coefficient"), [(None, 0.02), (2e-5, 50.0)])
def test_the_single_pass_is_exact_whatever_the_state_holds(eps, first_moment, coefficient, backend):
    """With the larger coefficient the limit need not bind, yet some directions are enormous."""
    params = make_params([(256, 64)], backend.device)
    inner = torch.optim.AdamW(params, lr=1e-3, eps=eps)
    optimizer = LARC(inner, coefficient, limit="published", backend=backend.option)
    train(optimizer, follower := oracle.Oracle(oracle.larc(oracle.adamw), optimizer))
    state, followed = optimizer.state[params[0]], follower.states[params[0]]
    state["exp_avg_sq"][200:210] = followed["v"][200:210] = 0
    if first_moment:
        state["exp_avg"][200:210] = followed["m"][200:210] = first_moment
    give_gradients(params)
    params[0].grad[200:210] = 0
    before = oracle.as_array(params[0])
    follower.step()
    optimizer.step()
    moved = oracle.norm(oracle.as_array(params[0]) - before)
    assert moved <= coefficient * oracle.norm(before) * (1 + 1e-5)
    follower.check()


def test_a_second_moment_that_overflows_8_bits_stops_only_its_block(fused):
    params = make_params([(70, 70)], fused.device)
    twins, before = clone_params(params), clone_params(params)
    optimizer = LAMB(params, moments="int8", weight_decay=0, backend="fused")
    reference = LAMB(twins, moments="int8", weight_decay=0, backend="torch")
    for step in range(3):
        give_gradients(params, twins)
        if step == 0:
            params[0].grad[0, 5] = twins[0].grad[0, 5] = 1e21
        optimizer.step()
        reference.step()
    torch.testing.assert_close(params, twins, rtol=0, atol=3e-4)  # a code may round the other way
    assert (params[0] == before[0]).flatten()[:70].tolist() == [True] * 64 + [False] * 6


@pytest.mark.parametrize("moments", ["bfloat16", "int8"])
@pytest.mark.parametrize("start", [2.0**20, 2.0**24 - 20, 2.0**33])
def test_rounding_stays_unbiased_however_many_steps_there_have_been(moments, start, backend):
    params = make_params([(4096,)], backend.device)
    optimizer = AdamW(params, betas=(0.9, 0.99), moments=moments, backend=backend.option)
    params[0].grad = torch.ones_like(params[0])
    optimizer.step()
    optimizer.state[params[0]]["step"].fill_(start)
    for _ in range(99):
        optimizer.step()
    errors = decoded_moments(optimizer.state[params[0]])["v"] / (1 - 0.99**100) - 1
    assert oracle.norm(errors) / 64 < {"bfloat16": 0.015, "int8": 0.2}[moments]


def test_a_float16_weight_that_is_set_to_zero_is_zero(backend):
    params = make_params([(64, 64)], backend.device, torch.float16)
    params[0].data *= 1e-3
    optimizer = LARS(params, lr=0.1, momentum=0, backend=backend.option)
    train(optimizer)
    params[0].data *= 0  # as a mask does, which leaves zeros of both signs
    params[0].grad.zero_()
    optimizer.step()
    assert not full_value(optimizer)(params[0]).any()


def test_steps_too_small_for_float16_still_add_up_from_zero(backend):
    param = torch.zeros(9, dtype=torch.float16, device=backend.device)
    optimizer = AdamW([param], lr=1e-8, weight_decay=0, backend=backend.option)
    param.grad = -torch.ones_like(param)
    for _ in range(12):
        optimizer.step()
    assert full_value(optimizer)(param) == pytest.approx([12e-8] * 9, rel=1e-5)


@pytest.mark.parametrize("shape", [(70, 70), (4100,), (3, 40, 40)])
@pytest.mark.parametrize("moves", [False, True])
def test_zeroing_every_entry_of_8_bit_state_is_a_reset(shape, moves, backend):
    def make(params):
        return LARCAdamW(params, moments="int8", backend=backend.option)

    train(optimizer := make(params := make_params([shape], backend.device)))
    for value in optimizer.state[params[0]].values():
        value.zero_()
    if moves:  # so that the state is checked again
        params[0].data = params[0].data.clone()
    fresh = make(twins := clone_params(params))
    give_gradients(params, twins)
    optimizer.step()
    fresh.step()
    assert_identical(params, twins)
    assert_identical(*continue_both(optimizer, make))


@every_fused_case
def test_state_that_is_replaced_between_steps_is_freed_at_once(case, backend):
    params = make_params(device=backend.device, dtype=torch.bfloat16)
    optimizer, follower = case.follow(params, backend)
    train(optimizer, follower)
    states = list(optimizer.state.values())
    old = [weakref.ref(value.untyped_storage()) for state in states for value in state.values()]
    for state in states:
        state.update({key: value.to("cpu", copy=True) for key, value in state.items()})
    gc.collect()
    assert [storage() for storage in old] == [None] * len(old)
    train(optimizer, follower)
    follower.check(full_value(optimizer))


def test_the_scan_watches_every_key_or_refuses():
    def scan(count):
        keys, (param,) = tuple(map(str, range(count))), make_params([(3,)])
        param.grad, state = torch.ones(3), {key: torch.ones(3) for key in keys}
        sources = changes.Sources(keys, {param: state}, [param], None)
        fingerprints = [changes.take(sources, 0, param.grad)]
        state[keys[-1]] = torch.ones(4)
        *_, unmatched = changes.scan(sources, fingerprints, bytearray(8))
        return unmatched

    assert native is not None
    assert scan(9) == scan(12) == [0]
    with pytest.raises(ValueError, match="at most 12 entries"):
        scan(13)
