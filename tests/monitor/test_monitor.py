import importlib
import math

import numpy as np
import pytest
import torch

from layerwise import LAMB, LARC, LossScaler, NormMonitor
from layerwise._monitor.report.log import read_log
from tests.support import oracle
from tests.support.card import captured, no_sync
from tests.support.cases import (
    CASES,
    Case,
    assert_identical,
    clone_params,
    every_case,
    give_gradients,
    make_params,
    train,
)
from tests.support.logs import Log
from tests.support.tensors import full_value

STOCK = {
    "stock-adamw": Case(lambda p, backend: torch.optim.AdamW(p, lr=0.05), oracle.adamw),
    # This one overwrites the gradients.
    "stock-nesterov": Case(
        lambda p, backend: torch.optim.SGD(p, 0.1, 0.9, nesterov=True, foreach=True), oracle.sgd
    ),
}
WATCHED = {**CASES, **STOCK}
every_watched = pytest.mark.parametrize("case", WATCHED.values(), ids=WATCHED)


def step_and_recompute(follower, step, number, starts, loss_scale=1.0):
    """Takes a step, and returns what a monitor should say of it, from float64.

    `starts` keeps each tensor's values from before the first step.
    """
    optimizer = follower.optimizer
    members = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    before = {p: oracle.as_array(p) for p, _ in members}
    gradients = {p: oracle.as_array(p.grad) / loss_scale for p in before if p.grad is not None}
    follower.step(loss_scale)
    step()

    expected, ratios, clipped = {}, [], []
    for name, (param, group) in enumerate(members):
        expected[f"weight_norm/{name}"] = oracle.norm(before[param])
        start = starts.setdefault(param, before[param])
        expected[f"drift/{name}"] = oracle.norm(oracle.as_array(param) - start) / oracle.norm(start)
        if param in gradients:
            ratio = follower.ratios[param]
            expected[f"grad_norm/{name}"] = oracle.norm(gradients[param])
            expected[f"peak_grad_norm/{name}"] = expected[f"grad_norm/{name}"]
            expected[f"peak_step/{name}"] = number
            expected[f"update_norm/{name}"] = oracle.norm(oracle.as_array(param) - before[param])
            expected[f"trust_ratio/{name}"] = ratio
            expected[f"lr/{name}"] = float(group["lr"]) * ratio
            if group.get("adapt") and "adapt" in optimizer.defaults:
                ratios.append(ratio)
                clipped += [ratio < 1] * bool(group.get("larc_clip"))
    for kind in ("weight_norm", "grad_norm", "update_norm"):
        norms = [value for key, value in expected.items() if key.startswith(kind)]
        expected[f"global/{kind}"] = oracle.norm(norms)
    for statistic in (np.min, np.median, np.max):
        expected[f"global/trust_ratio_{statistic.__name__}"] = statistic(ratios or [1])
    expected["global/clipped_fraction"] = np.mean(clipped or [0])
    expected["global/peak_grad_norm"] = expected["global/grad_norm"]
    expected["global/peak_step"] = number
    expected["global/drift_median"] = np.median(
        [expected[f"drift/{n}"] for n in range(len(before))]
    )
    return expected | {f"global/{k}": 0 for k in ("nonfinite_tensors", "skipped", "skipped_steps")}


def grouped(device):
    params = make_params([(7, 5), (2500,), (3, 3), (5,), (4,)], device)
    params[2].data *= 100  # too large for the published rules to clip
    return params, [{"params": params[:3]}, {"params": params[3:], "adapt": False}]


@every_watched
@pytest.mark.parametrize("clips", [False, True])
def test_every_value_matches_float64(case, clips, backend):
    params, groups = grouped(backend.device)
    guards = {"max_grad_norm": 5.0} if clips and case in CASES.values() else {}
    optimizer, follower = case.follow(groups, backend, **guards)
    optimizer.param_groups[1]["lr"] = torch.tensor(0.02, device=backend.device)
    log, expected, starts = Log(), {}, {}
    with NormMonitor(optimizer, log, every=1):
        for step in (1, 2, 3):
            give_gradients(params)
            params[step].grad = None
            expected[step] = step_and_recompute(follower, optimizer.step, step, starts)
    for step, values in expected.items():
        # The ratio of the large tensor comes from a difference of float32 weights.
        loose = {key for key in values if key.endswith("/2") and "norm" not in key}
        assert log[step].keys() == values.keys()
        for key, value in values.items():
            assert log[step][key] == pytest.approx(value, rel=1e-3 if key in loose else 1e-5), key


@every_watched
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_training_is_bit_identical(case, dtype, backend):
    params = make_params(device=backend.device, dtype=dtype)
    twins = clone_params(params)
    optimizer, twin = (case.make(p, backend=backend.option) for p in (params, twins))
    with NormMonitor(optimizer, log := Log(), every=2):
        for _ in range(4):
            give_gradients(params, twins)
            optimizer.step()
            twin.step()
    assert list(log) == [2, 4]
    assert_identical(params, twins)
    assert_identical(optimizer.state_dict()["state"], twin.state_dict()["state"])


@every_watched
@pytest.mark.parametrize("keyword", [False, True])
def test_gradients_made_in_a_closure(case, keyword):
    params = make_params()
    give_gradients(params)  # stale
    optimizer = case.make(params, backend="auto")

    def closure():
        optimizer.zero_grad()
        (3 * params[1].sum()).backward()

    with NormMonitor(optimizer, log := Log(), every=1):
        optimizer.step(closure=closure) if keyword else optimizer.step(closure)
    assert log[1]["global/grad_norm"] == pytest.approx(3 * 5**0.5)
    assert "grad_norm/0" not in log[1]


@pytest.mark.parametrize("wrap", [LARC, lambda optimizer: optimizer])
def test_a_line_search_reports_its_first_gradient_and_its_whole_move(wrap):
    (param,) = make_params([(6,)])
    before = param.detach().clone()
    optimizer = wrap(torch.optim.LBFGS([param]))

    def closure():
        optimizer.zero_grad()
        loss = param.square().sum()
        loss.backward()
        return loss

    with NormMonitor(optimizer, log := Log(), every=1):
        optimizer.step(closure)
    assert log[1]["grad_norm/0"] == pytest.approx(2 * before.norm().item())
    assert log[1]["weight_norm/0"] == pytest.approx(before.norm().item())
    assert log[1]["update_norm/0"] == pytest.approx((param - before).norm().item(), rel=1e-5)


@every_case
@pytest.mark.parametrize("scaler_name", ["ours", "torch", "torch fused"])
def test_values_are_unscaled_and_skips_are_marked(case, scaler_name, backend):
    params = make_params(device=backend.device)
    optimizer, follower = case.follow(params, backend, fused_unscale=scaler_name == "torch fused")
    ours = scaler_name == "ours"
    scaler = LossScaler(1024.0) if ours else torch.amp.GradScaler(backend.device, 1024.0)
    scaler.scale(params[0].sum())
    with NormMonitor(optimizer, log := Log(), every=1) as monitor:
        give_gradients(params, scale=1024)
        expected = step_and_recompute(follower, lambda: scaler.step(optimizer), 1, {}, 1024)
        scaler.update()
        give_gradients(params, scale=1024)
        params[1].grad[0] = torch.inf
        scaler.step(optimizer)
    assert log[1] == pytest.approx(expected, rel=1e-5)
    if scaler_name == "torch":  # it never calls step() on an overflow
        assert list(log) == [1]
        return
    assert monitor.first_nonfinite == (2, ["1"])
    assert "global/first_nonfinite_step" not in log[2]  # to the report, an overflow is routine
    assert log[2]["global/skipped"] == log[2]["global/nonfinite_tensors"] == 1
    assert log[2]["global/update_norm"] == 0
    assert log[2]["grad_norm/1"] == math.inf
    assert log[2]["grad_norm/0"] == pytest.approx(params[0].grad.norm().item() / 1024)
    assert log[2]["weight_norm/2"] == pytest.approx(params[2].norm().item())
    assert "trust_ratio/0" not in log[2]


def test_a_stock_fused_optimizer_under_grad_scaler():
    (param,) = make_params([(4,)])
    optimizer, scaler = torch.optim.AdamW([param], fused=True), torch.amp.GradScaler("cpu")
    with NormMonitor(optimizer, log := Log(), every=1):
        for factor in (1.0, torch.inf):
            optimizer.zero_grad()
            scaler.scale(factor * param.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (log[1]["grad_norm/0"], log[1]["global/skipped"], log[2]["global/skipped"]) == (2, 0, 1)


def test_the_loss_is_the_mean_of_the_finite_ones_since_the_last_sample():
    optimizer, buffer = torch.optim.SGD(make_params()), torch.zeros((), requires_grad=True)
    with NormMonitor(optimizer, log := Log(), every=100) as monitor:
        for step in range(1, 401):
            if step <= 100:  # one tensor that is written again and again
                buffer.data.fill_(step)
                monitor.record_loss(buffer)
            elif step <= 300:
                monitor.record_loss(-2 if step == 150 else torch.tensor([math.nan]).half())
            optimizer.step()
    assert (log[100]["global/loss"], log[200]["global/loss"]) == (50.5, -2)
    assert math.isnan(log[300]["global/loss"])
    assert "global/loss" not in log[400]


@pytest.mark.gpu
def test_a_card_is_not_waited_for_and_a_graph_holds_nothing_of_the_monitor():
    params = [*make_params([(20, 20)] * 4, "cuda"), *make_params([(3,)], "cuda", torch.float64)]
    optimizer, loss = LAMB(params, max_grad_norm=1.0), torch.ones((), device="cuda")
    train(optimizer, steps=1)
    with NormMonitor(optimizer, Log()) as earlier:  # a kernel checks itself once, with a sync
        earlier.record_micro_batch(1, 2, 1.0)
    with NormMonitor(optimizer, log := Log(), every=1, start_step=0) as monitor:

        def step(factor=1):
            monitor.record_loss(factor * loss)
            monitor.record_loss(3.0)
            monitor.record_micro_batch(1, 2, 1.0)
            optimizer.step()

        with no_sync():
            step()
        captured(lambda: step(100))
        step(5)
    assert {step: each["global/loss"] for step, each in log.items()} == {1: 2, 2: 4}
    assert 0 < log[1]["drift/0"] < log[2]["drift/0"]


def test_what_is_no_loss_is_refused():
    monitor = NormMonitor(LAMB(make_params()), Log())
    with pytest.raises(ValueError, match=r"shape \(2,\): pass its mean"):
        monitor.record_loss(torch.ones(2))
    with pytest.raises(TypeError, match="not dict"):
        monitor.record_loss({"loss": 1.0})


@pytest.mark.parametrize("moving", [(slice(None), 0), (slice(-8, None),), (...,)], ids=str)
def test_the_drift_of_a_large_tensor_is_estimated_from_all_over_it(moving):
    weight = torch.nn.Parameter(1 + torch.rand(64, 64, 8, 8))
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    optimizer, start = torch.optim.SGD([weight], 1.0), weight.detach().clone()
    weight.grad = torch.zeros_like(weight)
    weight.grad[moving] = 1
    with NormMonitor(optimizer, log := Log(), every=1):
        optimizer.step()
    assert log[1]["drift/0"] == pytest.approx(
        float((weight.data - start).norm() / start.norm()), 0.1
    )


def test_drift_starts_at_the_first_step_and_leaves_out_what_is_frozen_or_zero():
    loaded, zero, frozen, thawed = params = make_params([(3,)] * 4)
    optimizer = torch.optim.SGD(params, 1.0)
    with NormMonitor(optimizer, log := Log(), every=2):
        for param, value in zip(params, (4, 0, 1, 2), strict=True):
            param.requires_grad_(param is loaded or param is zero).data.fill_(value)
        loaded.grad = zero.grad = torch.ones(3)
        optimizer.step()
        thawed.requires_grad_().grad = torch.full((3,), 0.5)
        optimizer.step()
    drifts = {key: value for key, value in log[2].items() if "drift" in key}
    assert drifts == {"drift/0": 0.5, "drift/3": 0.25, "global/drift_median": 0.375}
    assert frozen.grad is None


def test_names_come_from_the_model_then_the_groups_then_positions():
    def names(params, **options):
        optimizer = LAMB(params)
        with NormMonitor(optimizer, log := Log(), every=1, **options):
            optimizer.step()
        return [key.removeprefix("weight_norm/") for key in log[1] if key.startswith("weight_")]

    model = torch.nn.Linear(2, 2)
    named = [("a", model.weight), ("b", model.bias)]
    assert names(named, model=model) == ["weight", "bias"]
    assert names(named) == ["a", "b"]
    assert names(model.parameters()) == ["0", "1"]
    assert names([("a", model.weight), ("a", model.bias)]) == ["a", "a#1"]
    clashing = zip(["w#2", "w", "w"], make_params(), strict=True)
    assert names(list(clashing)) == ["w#2", "w", "w#2#2"]


def test_names_that_no_longer_line_up_with_the_tensors_are_not_used():
    optimizer = LAMB(list(zip("abc", make_params(), strict=True)))
    del optimizer.param_groups[0]["params"][0]
    with NormMonitor(optimizer, log := Log(), every=1):
        optimizer.step()
    assert [key for key in log[1] if key.startswith("weight_")] == [
        "weight_norm/0",
        "weight_norm/1",
    ]


def test_a_complex_weight_with_no_gradient():
    optimizer = LAMB([torch.tensor([3 + 4j])])
    with NormMonitor(optimizer, log := Log(), every=1):
        optimizer.step()
    assert log[1]["weight_norm/0"] == 5


@pytest.mark.parametrize("cls", [LAMB, torch.optim.SGD])
def test_tensors_that_train_without_a_monitor_train_with_one(cls):
    weight, frozen = make_params([(3,), (3,)])
    shared = [
        frozen.requires_grad_(cls is not LAMB),
        torch.nn.Parameter(frozen.data, cls is not LAMB),
    ]
    odd = [torch.zeros(2, dtype=torch.float8_e4m3fn), torch.zeros(2, device="meta")]
    optimizer = cls([weight, *shared, *odd, torch.nn.UninitializedParameter()])
    give_gradients([weight])
    with NormMonitor(optimizer, log := Log(), every=1):
        optimizer.step()
    assert [key for key in log[1] if key.startswith("weight_")] == [
        f"weight_norm/{n}" for n in "012"
    ]


def test_which_steps_are_sampled():
    class Nested(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD(make_params())  # from now on the parent's step fires the hooks too
    optimizer = Nested(make_params())
    monitor = NormMonitor(optimizer, log := Log(), every=4, start_step=10)
    train(optimizer, steps=7)
    monitor.close()
    train(optimizer, steps=7)
    assert list(log) == [12, 16]


@every_watched
@pytest.mark.parametrize("loads_first", [True, False])
def test_a_resumed_run_is_one_run(case, loads_first, tmp_path):
    path, params = tmp_path / "norms.jsonl", make_params()
    first, second = (case.make(params, backend="auto") for _ in range(2))
    with NormMonitor(first, path, every=3):
        train(first, steps=7)
    if loads_first:
        second.load_state_dict(first.state_dict())
    with NormMonitor(second, path, every=3):
        if not loads_first:
            second.load_state_dict(first.state_dict())
        train(second, steps=5)
    run, dropped = read_log(path)
    keeps_no_count = case is STOCK["stock-nesterov"]  # so it goes on from the log's last step
    assert (run.steps, dropped) == ([3, 6, 9] if keeps_no_count else [3, 6, 9, 12], None)


def test_a_new_optimizer_and_a_given_start_do_not_go_on_from_the_log(tmp_path):
    path = tmp_path / "norms.jsonl"
    for steps in (6, 2):
        optimizer = torch.optim.SGD(make_params(), momentum=0.9)
        with NormMonitor(optimizer, path, every=2):
            train(optimizer, steps=steps)
    assert read_log(path)[0].steps == [2]
    with NormMonitor(optimizer, path, every=2, start_step=0):
        train(optimizer, steps=4)
    assert read_log(path)[0].steps == [2, 4]


def test_two_monitors_and_a_step_that_raises():
    optimizer = LAMB(make_params())
    with (
        NormMonitor(optimizer, often := Log(), every=1),
        NormMonitor(optimizer, rare := Log(), every=2),
    ):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(optimizer)
    assert (list(often), list(rare)) == ([1, 2, 3], [2])
    for key, value in rare[2].items():
        if "peak_grad_norm" in key:
            assert value == max(often[1][key], often[2][key])
        elif "peak_step" not in key:
            assert value == often[2][key]


def test_the_norm_of_a_transposed_bfloat16_table(backend):
    table = torch.nn.Parameter(torch.randn(24, 50).to(backend.device, torch.bfloat16).T)
    optimizer = LAMB([{"params": [table], "rowwise": True}], lr=0.01, backend=backend.option)
    train(optimizer)  # so that the weights have remainders
    expected = oracle.norm(full_value(optimizer)(table))
    with NormMonitor(optimizer, log := Log(), every=1):
        optimizer.step()
    assert log[4]["weight_norm/0"] == pytest.approx(expected, rel=1e-6)


def test_a_sample_takes_no_launch_of_its_own(emulate):
    gpu = emulate()
    optimizer = LAMB(make_params())
    train(optimizer, steps=1)
    gpu.launches.clear()
    with NormMonitor(optimizer, Log(), every=1):
        train(optimizer, steps=2)
    assert gpu.launches == ["layerwise_step"] * 2


class Bare(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults

    def step(self):
        self.inner.step()


class Forwarding(Bare):
    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("library", ["none", "timm"])
def test_a_wrapper_that_runs_no_hooks_is_refused_and_its_optimizer_is_taken(library):
    cls = Bare if library == "none" else importlib.import_module("timm.optim").Lookahead
    wrapper = cls(inner := torch.optim.AdamW(make_params()))
    with pytest.raises(TypeError, match=f"{cls.__name__} does not call Optimizer.__init__"):
        NormMonitor(wrapper, Log())
    with NormMonitor(inner, log := Log(), every=1):
        train(wrapper, steps=2)
    assert list(log) == [1, 2]


def test_a_wrapper_that_forwards_its_hooks_is_monitored():
    wrapper = Forwarding(LAMB(params := make_params()))
    with NormMonitor(wrapper, log := Log(), every=1):
        train(wrapper, steps=1)
    assert log[1]["grad_norm/0"] == pytest.approx(params[0].grad.norm().item())


def test_bad_arguments(tmp_path):
    optimizer = LAMB(make_params())
    for name, bad in [
        ("every", 0),
        ("every", 1.5),
        ("start_step", -1),
        ("model", []),
        ("process_group", 0),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            NormMonitor(optimizer, Log(), **{name: bad})
    with pytest.raises(TypeError, match="sink must be"):
        NormMonitor(optimizer, 3)
    with pytest.raises(IsADirectoryError):
        NormMonitor(optimizer, tmp_path)
    with pytest.raises(TypeError, match="optimizer must be"):
        NormMonitor(torch.nn.Linear(2, 2), Log())
    wrapper = LARC(torch.optim.SGD(make_params()))
    with pytest.raises(ValueError, match="wrapped in a LARC"):
        NormMonitor(wrapper.optim, Log())
    assert not optimizer._optimizer_step_pre_hooks
