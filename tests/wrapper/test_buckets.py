"""torch's optimizers step a bucket at a time, and nothing but the memory shows it."""

import math

import pytest
import torch
from torch import optim

from benchmarks.measure import peak_bytes
from layerwise import LARC, LossScaler, NormMonitor
from layerwise._step import buckets
from tests.step.test_interrupts import is_bounded, lines_run_by, moments_to_interrupt, moves
from tests.support.cases import (
    assert_identical,
    assert_unchanged,
    clone_params,
    give_gradients,
    make_params,
    params_of,
    snapshot,
    train,
)

SHAPES = [(7, 5), (3, 4), (2, 2), (40, 30), (6, 6), (9, 2), (5, 5)]
BUCKET_BYTES = 200  # five buckets of those, of which the second lies in two groups
OWN_STEPS = {
    **dict.fromkeys(("ASGD", "Adadelta", "Adafactor", "Adamax", "Muon", "NAdam", "RAdam"), ()),
    **dict.fromkeys(("RMSprop", "Rprop"), ()),
    "Adagrad": {"fused": True},
    "AdamW": {"amsgrad": True},
}
LARC_OPTIONS = {
    "update": {},
    "gradient": {"measure": "gradient"},
    "clip": {"max_grad_norm": 0.5},
    "gradient and clip": {"measure": "gradient", "max_grad_norm": 0.5},
    "skip": {"skip_nonfinite": True},
}
every_option = pytest.mark.parametrize("options", LARC_OPTIONS.values(), ids=LARC_OPTIONS)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "CACHED_BYTES", BUCKET_BYTES)


def groups_of(params):
    return [{"params": params[:2]}, {"params": params[2:5], "lr": 0.3}, {"params": params[5:]}]


def rmsprop(params):
    return optim.RMSprop(groups_of(params), lr=0.1, momentum=0.5, weight_decay=0.1)


@pytest.fixture
def compare(monkeypatch):
    """Runs `train(params)` whole and in buckets. It returns the optimizer, and any findings."""

    def run(train, bucket_bytes):
        monkeypatch.setattr(buckets, "CACHED_BYTES", bucket_bytes)
        torch.manual_seed(0)
        optimizer, *findings = train(make_params(SHAPES))
        checkpoint = optimizer.state_dict()
        tensors = params_of(optimizer), checkpoint["state"]
        return len(optimizer._stepper.outcomes), tensors, repr([checkpoint, findings])

    def check(train):
        whole, in_buckets = run(train, math.inf), run(train, BUCKET_BYTES)
        assert in_buckets[0] > whole[0]
        assert_identical(in_buckets[1], whole[1])
        assert in_buckets[2] == whole[2]

    return check


def take_steps(optimizer, step=None, spoils=False):
    """A gradient is missing from each of them, and with `spoils` the third holds a NaN."""
    params = params_of(optimizer)
    for number in range(5):
        give_gradients(params)
        params[number].grad = None
        if spoils and number == 2:
            params[-1].grad[0, 0] = torch.nan
        (step or optimizer.step)()
    return optimizer


@pytest.mark.parametrize("name", [name for name in OWN_STEPS if hasattr(optim, name)])
@pytest.mark.parametrize("case", ["update", "gradient and clip"])
def test_every_optimizer_of_torch_gives_the_same_bits(name, case, compare):
    def run(params):
        decay = {} if name == "Rprop" else {"weight_decay": 0.1}
        inner = getattr(optim, name)(groups_of(params), lr=0.1, **decay, **dict(OWN_STEPS[name]))
        return [take_steps(LARC(inner, **LARC_OPTIONS[case]))]

    compare(run)


@every_option
@pytest.mark.parametrize("backend", ["fused", "torch"])
@pytest.mark.filterwarnings("ignore:a step was skipped")
def test_a_monitor_sees_the_same_steps_and_skips(options, backend, compare):
    def run(params):
        optimizer, samples = LARC(rmsprop(params), backend=backend, **options), []
        with NormMonitor(optimizer, lambda _, metrics: samples.append(metrics), every=2):
            take_steps(optimizer, spoils=bool(options.keys() - {"measure"}))
        assert len(samples) >= 2
        return optimizer, [sorted(sample.items()) for sample in samples]

    compare(run)


@pytest.mark.parametrize("group", [0, 1])
def test_a_monitor_takes_a_tensor_rate_beside_a_frozen_bucket(group, compare):
    def run(params):
        optimizer, samples = LARC(rmsprop(params)), []
        optimizer.param_groups[group]["lr"] = torch.tensor(0.25)
        frozen = params.pop(0).requires_grad_(False)
        with NormMonitor(optimizer, lambda _, metrics: samples.append(metrics), every=1):
            give_gradients(params)
            optimizer.step()
        ratio = samples[0][f"trust_ratio/{1 + group}"]
        assert samples[0][f"lr/{1 + group}"] == pytest.approx(0.25 * ratio)
        assert samples[0]["weight_norm/0"] == pytest.approx(frozen.norm().item())
        return optimizer, sorted(samples[0].items())

    compare(run)


@pytest.mark.parametrize("make", [LossScaler, lambda scale: torch.amp.GradScaler("cpu", scale)])
def test_a_loss_scaler_gives_the_same_steps_and_skips(make, compare):
    def run(params):
        optimizer, scaler = LARC(rmsprop(params), fused_unscale=True), make(8.0)
        scaler.scale(torch.ones(()))
        take_steps(optimizer, lambda: (scaler.step(optimizer), scaler.update()), spoils=True)
        assert (
            optimizer.state_dict()["param_groups"][0]["larc_measure"][1]["layerwise_history"][
                "steps"
            ]
            == 4
        )
        return optimizer, scaler.get_scale()

    compare(run)


@every_option
def test_a_list_of_optimizers_gives_the_same_bits(options, compare):
    def run(params):
        members = optim.Adagrad(params[:4]), optim.AdamW(params[4:5]), optim.NAdam(params[5:])
        return [take_steps(LARC(members, **options))]

    compare(run)


@pytest.mark.parametrize("cls", [optim.SGD, optim.SparseAdam, optim.Adagrad])
def test_sparse_gradients_give_the_same_bits(cls, compare):
    def run(params):
        optimizer = LARC(cls(params, lr=0.1), max_grad_norm=1.0)
        for _ in range(3):
            give_gradients(params)
            for param in params if cls is optim.SparseAdam else params[3:5]:
                param.grad = param.grad.relu().to_sparse()
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
        return [optimizer]

    compare(run)


@every_option
def test_other_layouts_and_changes_between_steps_give_the_same_bits(options, compare):
    def run(params):
        params[0].data = params[0].data.T.contiguous().T
        params[1].data = params[1].data.bfloat16()
        params[4].data = torch.randn(6, 12)[:, ::2]
        params[5].data = torch.zeros(9, 2, dtype=torch.float64)
        optimizer = LARC(rmsprop(params), limit="published", **options)
        train(optimizer, steps=2)
        params[3].data = params[3].data.T.contiguous().T
        optimizer.add_param_group({"params": make_params([(3, 16, 16), (0,), ()])})
        train(optimizer, steps=2)
        optimizer.load_state_dict(optimizer.state_dict())
        return [take_steps(optimizer)]

    compare(run)


def test_hooks_and_the_closure_run_once_and_see_the_whole_groups(compare):
    def run(params):
        inner, seen = rmsprop(params), []

        def look(*_):
            seen.append([(len(g["params"]), g["weight_decay"]) for g in inner.param_groups])

        def closure():
            look()
            give_gradients(params)
            return len(seen)

        inner.register_step_pre_hook(look)
        inner.register_step_post_hook(look)
        schedule = optim.lr_scheduler.ExponentialLR(inner, 0.5)
        optimizer = LARC(inner, measure="gradient")
        for loss in (2, 5):
            assert optimizer.step(closure) == loss
            schedule.step()
        assert seen == [[(2, 0.1), (3, 0.1), (2, 0.1)]] * 6
        return [optimizer]

    compare(run)


def test_a_first_step_on_zeros_only_makes_the_state(compare):
    def run(params):
        optimizer, before = LARC(rmsprop(params)), clone_params(params)
        give_gradients(params, scale=0.0)
        optimizer.step()
        assert_identical(params, before)
        assert [state["step"] for state in optimizer.state.values()] == [0] * len(params)
        return [take_steps(optimizer)]

    compare(run)


@pytest.mark.parametrize("kind", ["subclass", "patched object", "patched class"])
def test_a_step_that_is_not_torchs_own_sees_all_the_parameters(kind, monkeypatch):
    counts, own_step = [], optim.RMSprop.step

    def step(self):
        counts.append(len(params_of(self)))
        own_step(self)

    cls = type("RMSprop", (optim.RMSprop,), {"step": step}) if kind == "subclass" else optim.RMSprop
    if kind == "patched class":
        monkeypatch.setattr(cls, "step", step)
    inner = cls(make_params(SHAPES))
    if kind == "patched object":
        inner.step = lambda: step(inner)
    train(LARC(inner), steps=2)
    assert counts == [len(SHAPES)] * 2


@every_option
def test_bad_input_in_the_last_bucket_is_refused_before_the_first_steps(options):
    params = make_params(SHAPES)
    optimizer = LARC(rmsprop(params), **options)
    train(optimizer, steps=1)
    params[-1].data = params[0].data[:5]
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"parameter 1 of group 2 .*share memory"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@every_option
def test_the_tables_are_built_once(options):
    optimizer = LARC(rmsprop(make_params(SHAPES)), **options)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(optimizer, steps=1)
    executors = [outcome.executors for outcome in optimizer._stepper.outcomes]
    schedule.step()
    take_steps(optimizer)
    assert [outcome.executors for outcome in optimizer._stepper.outcomes] == executors


@pytest.mark.parametrize(("case", "copies"), [("update", 1), ("gradient", 1), ("clip", 2)])
def test_each_kind_of_copy_takes_the_room_of_the_largest_tensor(case, copies):
    params = make_params([(256, 256), *[(128, 256)] * 20])
    frozen = torch.randn(1024, 1024)
    optimizer = LARC(optim.Adagrad([*params, frozen], fused=True), **LARC_OPTIONS[case])
    give_gradients(params)
    peak = peak_bytes(lambda: [optimizer.step() for _ in range(2)], torch.device("cpu"))
    assert copies <= peak / params[0].nbytes < copies + 0.1


@pytest.mark.slow
@pytest.mark.parametrize("case", ["update", "clip"])
@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_in_any_bucket_keeps_the_bound_and_the_groups(case, earlier_steps):
    def ready_to_step():
        inner = optim.RMSprop(make_params([(7, 5), (6, 6)]), lr=1.0)
        optimizer = LARC(inner, limit="published", **LARC_OPTIONS[case])
        train(optimizer, steps=earlier_steps)
        give_gradients(params_of(optimizer))
        return optimizer

    for moment in moments_to_interrupt(ready_to_step):
        optimizer = ready_to_step()
        groups, params = optimizer.param_groups, params_of(optimizer)
        gradients, before = [param.grad for param in params], clone_params(params, torch.float64)
        line = lines_run_by(optimizer.step, interrupt_at=moment)[-1]
        assert is_bounded(moves(params, before)), line
        assert optimizer.param_groups is groups, line
        assert all(p.grad is g for p, g in zip(params, gradients, strict=True)), line
        if not earlier_steps:
            optimizer.state.clear()  # torch's own step may have been stopped with half of it made
        before = clone_params(params, torch.float64)
        optimizer.step()
        assert moves(params, before) == pytest.approx([0.02, 0.02], rel=1e-4), line
