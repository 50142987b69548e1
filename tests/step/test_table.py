"""The layer table sees every edit, and redoes only the work that the edit calls for."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from layerwise import LAMB
from layerwise._step import changes, checks
from layerwise._step.changes import GroupCache, Sources
from tests.support import oracle
from tests.support.backends import BACKENDS
from tests.support.cases import (
    CASES,
    every_case,
    every_fused_case,
    give_gradients,
    make_params,
    train,
)


@pytest.fixture(params=["native", "interpreted"])
def either_scan(request, monkeypatch):
    if request.param == "interpreted":
        monkeypatch.setattr(changes, "TORCH_RECORD", None)
        monkeypatch.setattr(changes, "native", None)


@pytest.fixture
def admitted(monkeypatch):
    """The id of each parameter, whenever one is admitted."""
    ids, check = [], checks.check_weight

    def note_and_check(weight, *others):
        ids.append(id(weight))
        check(weight, *others)

    monkeypatch.setattr(checks, "check_weight", note_and_check)
    return ids


def step_both(optimizer, follower):
    follower.step()
    optimizer.step()


def executors_of(optimizer):
    return optimizer._stepper.outcomes[-1].executors


@every_fused_case
@pytest.mark.usefixtures("either_scan")
def test_missing_gradients_admit_nothing_again(case, backend, admitted):
    params = make_params(device=backend.device)
    optimizer, follower = case.follow(params, backend, max_grad_norm=1.0)
    train(optimizer, follower, steps=1)
    executors = executors_of(optimizer)
    for missing in ([0], [1, 2], [0, 1, 2], []):
        give_gradients(params)
        for index in missing:
            params[index].grad = None
        step_both(optimizer, follower)
    follower.check()
    assert admitted == list(map(id, params))
    assert executors_of(optimizer) is executors


def relaid(tensor):
    return tensor.t().contiguous().t()


EDITS = {  # none changes a value
    "new-data": lambda p, state: setattr(p, "data", p.data.clone()),
    "relaid-data": lambda p, state: setattr(p, "data", relaid(p.data)),
    "new-moment": lambda p, state: state.update(exp_avg=state["exp_avg"].clone()),
    "moment-data": lambda p, state: state["exp_avg"].set_(state["exp_avg"].clone()),
    "wider-moment": lambda p, state: state.update(exp_avg_sq=state["exp_avg_sq"].double()),
    "integer-step": lambda p, state: state.update(step=int(state["step"])),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("rests", [False, True], ids=["stepping", "resting"])
@pytest.mark.usefixtures("either_scan")
def test_a_changed_tensor_repairs_only_its_own_slot(edit, rests, backend, admitted):
    params = make_params(device=backend.device)
    optimizer, follower = CASES["lamb"].follow(params, backend)
    train(optimizer, follower, steps=1)
    admitted.clear()
    edit(params[0], optimizer.state[params[0]])
    if rests:
        params[0].grad = None
        step_both(optimizer, follower)
    train(optimizer, follower, steps=2)
    follower.check()
    assert admitted == [id(params[0])]


@every_fused_case
@pytest.mark.usefixtures("either_scan")
def test_the_dropped_state_of_a_frozen_parameter_is_freed(case, backend):
    params = make_params(device=backend.device)
    optimizer = case.make(params, backend=backend.option)
    train(optimizer, steps=1)
    params[0].requires_grad_(False).grad = None
    dropped = list(map(weakref.ref, optimizer.state.pop(params[0]).values()))
    optimizer.step()
    assert {reference() for reference in dropped} == {None}
    assert params[0] not in optimizer.state


@every_case
@pytest.mark.usefixtures("either_scan")
def test_a_model_may_change_device_while_a_layer_has_no_gradient(case):
    params = make_params()
    optimizer = case.make(params)
    train(optimizer, steps=1)
    optimizer.zero_grad()
    torch.utils.swap_tensors(params[0], torch.nn.Parameter(params[0].detach().to("meta")))
    params[1].data = params[1].data.clone()  # so that the executor is made again
    before = params[1].detach().clone()
    give_gradients(params[1:])
    optimizer.step()
    assert "cpu" in optimizer.backends_in_use
    assert not torch.equal(params[1], before)


@every_case
def test_a_dropped_optimizer_is_freed_with_no_help_from_the_collector(case):
    params = make_params()
    optimizer = case.make(params, skip_nonfinite=True)
    train(optimizer)
    optimizer.step(lambda: params[0].grad.fill_(torch.nan).sum())
    state = list(map(weakref.ref, optimizer.state[params[0]].values()))
    gc.disable()
    try:
        del optimizer
        assert {reference() for reference in state} == {None}
    finally:
        gc.enable()


@every_fused_case
@pytest.mark.usefixtures("either_scan")
@pytest.mark.parametrize("factors", [(1, 0.5, 0.25, 0.1), (0.1, 0.5, 1, 0.3, 0.6, 1.2, 0.2)])
def test_a_schedule_does_not_read_the_groups_again(case, backend, factors):
    groups = [{"params": [param]} for param in make_params(device=backend.device)]
    optimizer, follower = case.follow(groups, backend)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    train(optimizer, follower, steps=1)
    with mock.patch.object(GroupCache, "_store", side_effect=AssertionError):
        for _ in factors[1:]:
            schedule.step()
            train(optimizer, follower, steps=1)
    follower.check()


@pytest.mark.usefixtures("either_scan")
def test_a_bad_rate_from_a_schedule_is_refused_until_it_is_mended():
    optimizer = LAMB(make_params())
    follower = oracle.Oracle(oracle.lamb, optimizer)
    train(optimizer, follower, steps=1)
    optimizer.param_groups[0]["lr"] = -0.1
    for _ in range(2):
        with pytest.raises(ValueError, match="lr"):
            optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.1
    train(optimizer, follower, steps=1)
    follower.check()


@pytest.mark.parametrize("option", ["betas", "trust_bounds", "lr"])
@pytest.mark.usefixtures("either_scan")
def test_an_option_that_is_edited_in_place_is_seen(option, backend):
    value, first = {
        "betas": ([0.9, 0.99], 0.2),
        "trust_bounds": ([0.0, 9.0], 5.0),
        "lr": (torch.tensor([0.01], device=backend.device), 0.2),
    }[option]
    optimizer, follower = CASES["lamb"].follow(make_params(device=backend.device), backend)
    optimizer.param_groups[0][option] = value
    train(optimizer, follower, steps=2)
    value[0] = first
    train(optimizer, follower, steps=2)
    follower.check()


@pytest.mark.usefixtures("either_scan")
def test_a_list_of_parameters_that_is_edited_in_place_is_seen():
    *params, spare = make_params([(7, 5), (4, 3), (4, 3)])
    optimizer, follower = CASES["lamb"].follow(params, BACKENDS["cpu"])
    train(optimizer, follower, steps=1)
    optimizer.param_groups[0]["params"][1] = spare  # the old one keeps its gradient
    follower.adopt([spare])
    train(optimizer, follower, steps=2)
    follower.check()


def test_a_vector_that_looks_like_a_flat_piece_can_join_as_a_group():
    *params, vector = make_params([(7, 5), (4, 3), (3,)])
    optimizer, follower = CASES["lamb"].follow(params, BACKENDS["cpu"])
    optimizer.param_groups[0]["params"].pop()
    train(optimizer, follower, steps=1)
    optimizer.param_groups[0]["params"].append(vector)
    with pytest.raises(ValueError, match="add it with add_param_group"):
        optimizer.step()
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()]})
    follower.adopt([vector])
    train(optimizer, follower, steps=1)
    follower.check()


def shrink(tensor):
    tensor.untyped_storage().resize_(4)


CHANGES = {
    **EDITS,
    "reshaped": lambda p, state: setattr(p, "data", p.data.view(5, 7)),
    "reinterpreted": lambda p, state: setattr(
        state["step"], "data", state["step"].view(torch.int32)
    ),
    "lost-moment": lambda p, state: state.pop("exp_avg"),
    "shrunk-moment": lambda p, state: shrink(state["exp_avg"]),
    "shrunk-data": lambda p, state: shrink(p),
}
GRADIENT_CHANGES = {
    "relaid": lambda p, state: setattr(p, "grad", relaid(p.grad)),
    "negated": lambda p, state: setattr(p, "grad", p.grad._neg_view()),
    "sparse": lambda p, state: setattr(p, "grad", p.grad.to_sparse()),
    "narrower": lambda p, state: setattr(p.grad, "data", p.grad.bfloat16()),
    "shrunk": lambda p, state: shrink(p.grad),
}
NO_CHANGES = {
    "new-gradient": lambda p, state: setattr(p, "grad", p.grad.clone()),
    "new-values": lambda p, state: (p.data.zero_(), state["step"].add_(1)),
    "other-key": lambda p, state: state.update(note=1),
}
ALL_EDITS = CHANGES | GRADIENT_CHANGES | NO_CHANGES


@pytest.mark.parametrize("name", ALL_EDITS)
@pytest.mark.parametrize("has_gradient", [True, False])
@pytest.mark.usefixtures("either_scan")
def test_both_kinds_of_fingerprint_notice_the_same_edits(name, has_gradient):
    params = make_params([(7, 5)] * 40)  # more than two of the native scan's batches
    give_gradients(params)
    state = {
        p: {"step": torch.ones(()), "exp_avg": p.grad.clone(), "exp_avg_sq": p.grad.clone()}
        for p in reversed(params)
    }
    sources = Sources(("step", "exp_avg", "exp_avg_sq"), state, params, None)
    taken = [changes.take(sources, index, p.grad) for index, p in enumerate(params)]
    ALL_EDITS[name](params[33], state[params[33]])
    if not has_gradient:
        params[33].grad = None
    gradients, _, unmatched = changes.scan(sources, taken, bytearray(8 * len(params)))
    changed = [i for i in unmatched if not changes.matches(sources, i, gradients[i], taken[i])]
    assert changed == [33] * (name in CHANGES or (has_gradient and name in GRADIENT_CHANGES))


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_extension_checks_ordinary_tensors_on_this_torch(case, dtype):
    """The fall-back gives the same steps, so no other test would notice it."""
    params = make_params([(7, 5), (), (0, 3), (2, 3, 4, 5)], dtype=dtype)
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    optimizer = case.make(params)
    with mock.patch.object(changes, "_take_in_python", side_effect=AssertionError):
        train(optimizer)
        params[0].grad = None
        optimizer.step()
    assert optimizer.backends_in_use == ("cpu",)
