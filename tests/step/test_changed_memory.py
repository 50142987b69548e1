"""Tensors whose memory is not what their address suggests, met after an ordinary step."""

import pytest
import torch

from tests.support.cases import (
    assert_unchanged,
    every_case,
    every_fused_case,
    give_gradients,
    make_params,
    snapshot,
    train,
)

LAZY_GRADIENTS = {
    "negated": lambda gradient: gradient._neg_view(),
    "negated copy": lambda gradient: gradient.clone()._neg_view(),
    "zero": lambda gradient: torch._efficientzerotensor(gradient.shape, device=gradient.device),
}


@every_fused_case
@pytest.mark.parametrize("make_lazy", LAZY_GRADIENTS.values(), ids=LAZY_GRADIENTS)
def test_a_gradient_whose_values_are_in_a_flag(case, make_lazy, backend):
    params = make_params(device=backend.device)
    optimizer, follower = case.follow(params, backend)
    train(optimizer, follower, steps=1)
    for is_lazy in (True, False, True):
        give_gradients(params)
        values = params[0].grad
        if is_lazy:
            lazy = make_lazy(values)
            params[0].grad = torch.empty_like(values).copy_(lazy)
        follower.step()
        params[0].grad = lazy if is_lazy else values
        optimizer.step()
    follower.check()


@every_fused_case
def test_the_gradient_of_a_backward_pass_through_conj(case, backend):
    (param,) = make_params([()], backend.device)
    optimizer, follower = case.follow([param], backend)
    train(optimizer, follower, steps=1)
    param.grad = None
    (torch.complex(torch.ones_like(param), param).conj() * (1 + 2j)).real.backward()
    assert param.grad.is_neg()
    follower.step()
    optimizer.step()
    follower.check()


@every_fused_case
@pytest.mark.parametrize("target", ["weight", "gradient", "state"])
@pytest.mark.parametrize("earlier_steps", [1, 2])
def test_storage_cut_to_a_hundredth(case, target, earlier_steps, backend):
    params = make_params(device=backend.device)
    optimizer, follower = case.follow(params, backend)
    train(optimizer, follower, steps=earlier_steps)
    state = optimizer.state[params[2]]
    moment = state.get("exp_avg", state.get("momentum_buffer"))
    tensor = {"weight": params[2], "gradient": params[2].grad, "state": moment}[target]
    values, storage = tensor.detach().clone(), tensor.untyped_storage()
    storage.resize_(tensor.nbytes // 100)
    try:
        with pytest.raises(ValueError, match="parameter 2 of group 0"):
            optimizer.step()
    finally:  # or printing a failure would read past the end
        storage.resize_(tensor.nbytes)
    tensor.detach().copy_(values)
    train(optimizer, follower, steps=1)
    follower.check()


OVERLAPPING = {
    "whole and first columns": lambda w: (w, w[:, :2]),
    "whole and last columns": lambda w: (w, w[:, 2:]),
    "whole and a row": lambda w: (w, w[3]),
    "columns in common": lambda w: (w[:, :3], w[:, 2:]),
    "a row and a column": lambda w: (w[1], w[:, 1]),
}
DISJOINT = {
    "columns": lambda w: (w[:, :2], w[:, 2:]),
    "rows": lambda w: (w[:2], w[2:]),
    "alternate columns": lambda w: (w[:, ::2], w[:, 1::2]),
}


@every_case
@pytest.mark.parametrize("views", OVERLAPPING.values(), ids=OVERLAPPING)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_parameters_that_share_some_elements_are_refused(case, views, earlier_steps):
    shared = views(torch.randn(4, 6))
    params = make_params([view.shape for view in shared])
    optimizer = case.make(list(zip(("first", "second"), params, strict=True)))
    train(optimizer, steps=earlier_steps)
    for param, view in zip(params, shared, strict=True):
        param.data = view
    give_gradients(params)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="share memory") as refusal:
        optimizer.step()
    assert "'first'" in str(refusal.value)
    assert "'second'" in str(refusal.value)
    assert_unchanged(optimizer, before)


@every_case
@pytest.mark.parametrize("views", DISJOINT.values(), ids=DISJOINT)
def test_disjoint_slices_of_one_tensor_are_layers(case, views, backend):
    optimizer, follower = case.follow(views(torch.randn(4, 6, device=backend.device)), backend)
    train(optimizer, follower)
    follower.check()
