"""What schedulers, frameworks and users expect of any torch optimizer."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import layerwise
from layerwise import LAMB, LARC
from tests.support import oracle
from tests.support.cases import (
    CASES,
    assert_identical,
    clone_params,
    every_case,
    every_fused_case,
    give_gradients,
    make_params,
    train,
)

SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.5),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=2),
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.5),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 3),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 3),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=cycles(o)),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 8, cycle_momentum=cycles(o)),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "SequentialLR": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [2]
    ),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o), schedulers.StepLR(o, 1)]
    ),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.001, 3),
}


def cycles(optimizer):
    return "alpha" not in optimizer.defaults  # the oracle's RMSprop has no momentum


def test_no_scheduler_is_missing():
    assert set(schedulers.__all__) - set(SCHEDULERS) == {"LRScheduler"}


@every_case
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("on_inner", [False, True])
def test_schedulers(case, name, on_inner):
    optimizer = case.make(make_params())
    follower = oracle.Oracle(case.rule, optimizer)
    scheduler = SCHEDULERS[name](getattr(optimizer, "optim", optimizer) if on_inner else optimizer)
    rates = set()
    for _ in range(5):
        rates.add(optimizer.param_groups[0]["lr"])
        train(optimizer, follower, steps=1)
        scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))  # any warning fails the test
    assert len(rates) > 1
    follower.check()


@pytest.mark.parametrize("make", [LAMB, lambda groups, lr: LARC(torch.optim.AdamW(groups, lr=lr))])
def test_groups_do_not_share_a_tensor_lr(make):
    params = make_params()
    optimizer = make([{"params": params[:1]}, {"params": params[1:2]}], lr=torch.tensor(1.0))
    optimizer.add_param_group({"params": params[2:]})
    schedulers.LambdaLR(optimizer, [lambda _: 0.5, lambda _: 0.25, lambda _: 2])
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25, 2]


@every_case
def test_a_closure_runs_once_with_gradients_on_and_before_anything_is_read(case):
    params = make_params()
    optimizer = case.make(params, max_grad_norm=1.0)
    follower, calls = oracle.Oracle(case.rule, optimizer, 1.0), []

    def closure():
        optimizer.zero_grad()
        calls.append(sum(param.sin().sum() for param in params))
        calls[-1].backward()
        follower.step()
        return calls[-1]

    give_gradients(params, scale=torch.nan)
    with torch.no_grad():
        assert [optimizer.step(closure), optimizer.step(closure=closure)] == calls
    follower.check()


@every_case
def test_every_kind_of_hook_fires_once(case):
    optimizer, events = case.make(make_params()), []
    owners = {
        "outer": optimizer,
        **({"inner": optimizer.optim} if hasattr(optimizer, "optim") else {}),
    }
    for owner_name, owner in owners.items():
        for action in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):

                def hook(hooked, *_, event=(action, when, owner_name), owner=owner):
                    assert hooked is owner
                    events.append(event)

                getattr(owner, f"register_{action}_{when}_hook")(hook)
    train(optimizer, steps=1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert events == [
        (action, when, owner)
        for action in ("step", "state_dict", "load_state_dict")
        for when, order in [("pre", list(owners)), ("post", list(owners)[::-1])]
        for owner in order
    ]


@every_case
def test_checkpoint_hooks_can_rewrite_the_checkpoint(case):
    optimizer = case.make(params := make_params())
    train(optimizer)
    optimizer.register_state_dict_post_hook(lambda _, saved: {"boxed": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["boxed"])
    steps = []
    optimizer.register_load_state_dict_post_hook(lambda o: steps.append(o.state[params[0]]["step"]))
    checkpoint = copy.deepcopy(optimizer.state_dict())
    assert list(checkpoint) == ["boxed"]
    train(optimizer)
    optimizer.load_state_dict(checkpoint)
    assert steps == [3]


@every_case
def test_add_param_group(case):
    params = make_params()
    optimizer = case.make(params[:1])
    train(optimizer, steps=1)
    optimizer.add_param_group({"params": params[1:], "lr": 0.01})
    optimizer.param_groups[0]["params"][0].grad = None
    follower = oracle.Oracle(case.rule, optimizer)
    give_gradients(params[1:])
    follower.step()
    optimizer.step()
    follower.check()


@every_case
def test_zero_grad(case):
    optimizer = case.make(params := make_params())
    train(optimizer, steps=1)
    optimizer.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in params)
    optimizer.zero_grad()
    assert all(param.grad is None for param in params)


@every_case
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies_continue_alike_and_apart(case, clone):
    optimizer = case.make(params := make_params(), max_grad_norm=1.0, skip_nonfinite=True)
    train(optimizer)
    twin = clone(optimizer)
    twins = twin.param_groups[0]["params"]
    for scale in (1.0, torch.inf, 1.0):
        give_gradients(params, twins, scale=scale)
        optimizer.step()
        twin.step()
        checkpoint = copy.deepcopy(twin.state_dict())  # a copy saves and loads too
        twin.state.clear()
        twin.load_state_dict(checkpoint)
    assert_identical(twins, params)
    assert twin.state[twins[0]]["step"] == 5


def test_repr():
    text = repr(LARC(torch.optim.AdamW(make_params()), 0.5, max_grad_norm=2))
    assert text.startswith(
        "LARC (trust_coefficient=0.5, clip=True, eps=1e-08, measure='auto', max_"
    )
    assert "    AdamW (\n    Parameter Group 0" in text
    assert repr(LAMB(make_params(), backend="torch")).startswith("LAMB (backend='torch'\n")


def test_attributes_of_the_wrapped_optimizer_are_not_forwarded():
    inner = torch.optim.AdamW(make_params(), fused=True)
    assert inner._step_supports_amp_scaling
    assert not LARC(inner)._step_supports_amp_scaling


@pytest.mark.slow
@every_case
def test_torch_compile_does_not_recompile_when_the_rate_changes(case):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    params = make_params()
    twins = clone_params(params)
    optimizer, twin, counter = case.make(params), case.make(twins), CompileCounter()

    def training_step(params, optimizer):
        optimizer.zero_grad()
        sum(param.sin().sum() for param in params).backward()
        optimizer.step()

    compiled, counts = torch.compile(training_step, backend=counter), []
    with layerwise.NormMonitor(optimizer, lambda step, metrics: None, every=2):
        for lr in (0.1, 0.2, 0.3, 0.4):
            optimizer.param_groups[0]["lr"] = twin.param_groups[0]["lr"] = lr
            with torch._dynamo.config.patch(error_on_recompile=True):
                compiled(params, optimizer)
            training_step(twins, twin)
            counts.append(counter.frame_count)
    assert counts == [counts[0]] * 4
    assert counts[0] > 0
    assert_identical(params, twins)


@every_fused_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_cast_after_the_optimizer_was_made(case, dtype):
    model = torch.nn.Linear(6, 6)
    optimizer = case.make(model.parameters())
    follower = oracle.Oracle(case.rule, optimizer)
    train(optimizer, follower)
    for cast in (dtype, torch.float32):
        model.to(cast)
        follower.weights = {param: oracle.as_array(param) for param in follower.weights}
        train(optimizer, follower, steps=1)
        assert ("weight_remainder" in optimizer.state[model.bias]) == (cast is torch.bfloat16)
    follower.check()


@every_case
def test_lazy_parameters(case):
    model = torch.nn.LazyLinear(3)
    optimizer = case.make(model.parameters())
    model(torch.randn(5))
    follower = oracle.Oracle(case.rule, optimizer)
    train(optimizer, follower)
    follower.check()


@pytest.mark.parametrize("name", CASES)
def test_memory_is_freed_without_a_garbage_collection(name):
    CASES[name].make(make_params())  # the first optimizer is held by an import's traceback
    optimizer = CASES[name].make(params := make_params())
    train(optimizer)
    gradient = weakref.ref(params[0].grad)
    state = weakref.ref(max(optimizer.state[params[0]].values(), key=torch.numel))
    gc.disable()
    try:
        optimizer.zero_grad()
        assert gradient() is None
        del optimizer
        assert state() is None
    finally:
        gc.enable()
