"""The drop-in classes, each against its own formula in float64."""

import copy
import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from layerwise import LAMB, LARC, LossScaler, NormMonitor
from layerwise.compat import apex, onnxruntime
from tests.support import oracle
from tests.support.cases import assert_identical, clone_params, give_gradients, make_params, train
from tests.support.logs import Log
from tests.support.saving import continue_both, through_a_file

FLAGS = (False, True)
COMMON = {"lr": 0.05, "eps": 1e-2, "weight_decay": 0.1}


def two_groups(device="cpu"):
    params = make_params(device=device)
    return [{"params": params[::2]}, {"params": params[1:2], "weight_decay": 0.0}]


def check(optimizer, rule, backend, max_grad_norm=None):
    optimizer._stepper.options = type(optimizer._stepper.options)(
        **{**vars(optimizer._stepper.options), "backend": backend.option}
    )
    follower = oracle.Oracle(rule, optimizer, max_grad_norm)
    train(optimizer, follower, steps=4)
    follower.check()
    assert optimizer.backends_in_use == (backend.executor,)


def adam(variant):
    return lambda w, g, state, o: oracle.adamw(w, g, state, {**o, "variant": variant})


@pytest.mark.parametrize(
    ("adam_w_mode", "corrected", "capturable"), list(itertools.product(FLAGS, repeat=3))
)
def test_apex_fused_adam(adam_w_mode, corrected, capturable, backend):
    options = {"adam_w_mode": adam_w_mode, "bias_correction": corrected, "capturable": capturable}
    optimizer = apex.FusedAdam(two_groups(backend.device), **options, **COMMON)
    assert torch.is_tensor(optimizer.param_groups[0]["lr"]) == capturable
    check(optimizer, adam("torch" if adam_w_mode else "l2"), backend)


@pytest.mark.parametrize("mode", onnxruntime.AdamWMode)
@pytest.mark.parametrize("corrected", FLAGS)
def test_onnxruntime_fused_adam(mode, corrected, backend):
    def l2(w, g, state, o):
        m, v, c1, c2 = oracle.moments(g + o["weight_decay"] * w, state, o)
        return w - o["lr"] * np.sqrt(c2) / c1 * m / (np.sqrt(v) + o["eps"]), 1.0

    options = {"adam_w_mode": mode.value, "bias_correction": corrected}
    optimizer = onnxruntime.FusedAdam(two_groups(backend.device), **options, **COMMON)
    check(optimizer, [l2, adam("transformers"), adam("torch")][mode], backend)


@pytest.mark.parametrize(
    ("adam_w_mode", "nvlamb", "plain"), list(itertools.product(FLAGS, repeat=3))
)
def test_apex_fused_lamb(adam_w_mode, nvlamb, plain, backend):
    def rule(w, g, state, o):
        decay = o["weight_decay"]
        m, v, c1, c2 = oracle.moments(g if adam_w_mode else g + decay * w, state, o)
        u = m / c1 / (np.sqrt(v / c2) + o["eps"]) + adam_w_mode * decay * w
        ratio = oracle.norm(w) / oracle.norm(u) if nvlamb or decay else 1.0
        return w - o["lr"] * ratio * u, ratio

    options = {"adam_w_mode": adam_w_mode, "use_nvlamb": nvlamb, "grad_averaging": plain}
    optimizer = apex.FusedLAMB(
        two_groups(backend.device), bias_correction=plain, **options, **COMMON
    )
    check(optimizer, rule, backend, max_grad_norm=1.0)


def test_apex_larc(backend):
    optimizer = apex.LARC(inner := apex.FusedAdam(two_groups(backend.device), **COMMON))
    assert (optimizer.optim, optimizer.trust_coefficient, optimizer.clip) == (inner, 0.02, True)
    optimizer.trust_coefficient, optimizer.clip, optimizer.eps = 0.5, False, 0.1
    with pytest.raises(ValueError, match="trust_coefficient"):
        optimizer.trust_coefficient = -1
    written = {"larc_trust_coefficient": 0.5, "larc_clip": False, "larc_eps": 0.1}
    rule = oracle.larc(adam("torch"))
    check(
        optimizer,
        lambda w, g, s, o: rule(w, g, s, {**o, **written, "larc_measure": "gradient"}),
        backend,
    )
    assert [outcome.table.rule.name for outcome in optimizer._stepper.outcomes] == ["Adam"]  # fused


def test_apex_larc_rescales_before_fused_lamb_clips():
    params = make_params(dtype=torch.float64)
    optimizer = apex.LARC(apex.FusedLAMB(params, **COMMON), trust_coefficient=0.1, clip=False)
    weights, states = list(map(oracle.as_array, params)), [{} for _ in params]
    options = {**optimizer.param_groups[0]}
    decay, lr, eps = COMMON["weight_decay"], COMMON["lr"], COMMON["eps"]
    for _ in range(5):
        give_gradients(params)
        rescaled = []
        for w, g in zip(weights, (oracle.as_array(p.grad) for p in params), strict=True):
            rate = 0.1 * oracle.norm(w) / (oracle.norm(g) + decay * oracle.norm(w) + 1e-8)
            rescaled.append(rate * (g + decay * w))
        total = oracle.norm([oracle.norm(g) for g in rescaled])
        assert total > 1  # or the clip would do nothing
        for index, g in enumerate(rescaled):
            m, v, c1, c2 = oracle.moments(g / (total + 1e-6), states[index], options)
            # LARC has turned the decay off, and with it FusedLAMB's own ratio.
            weights[index] = weights[index] - lr * m / c1 / (np.sqrt(v / c2) + eps)
        optimizer.step()
    torch.testing.assert_close(list(map(oracle.as_array, params)), weights, rtol=0, atol=1e-12)


@pytest.mark.parametrize("route", ["argument", "unscaled first", "GradScaler.step"])
def test_fused_adam_with_a_grad_scaler(route):
    params, scaler = make_params(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    twins = clone_params(params)
    optimizer, twin = (apex.FusedAdam(p, capturable=True, **COMMON) for p in (params, twins))
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    for step, factor in enumerate([1.0, torch.inf, 1.0]):
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(params, step)).backward()
        if route == "unscaled first":
            scaler.unscale_(optimizer)
        if route == "GradScaler.step":
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                scaler.step(optimizer)
        else:
            optimizer.step(grad_scaler=scaler)
        scaler.update()
        if factor == 1:
            twin.zero_grad()
            loss_of(twins, step).backward()
            twin.step()
    assert (scaler.get_scale(), len(steps)) == (512, 3)
    assert_identical(params, twins)


def test_fused_adam_takes_apexs_other_arguments():
    params = make_params()
    twins = clone_params(params)
    give_gradients(params, twins)
    optimizer = apex.FusedAdam(params)
    for name in ("grads", "output_params", "scale", "grad_norms"):
        with pytest.raises(RuntimeError, match="LegacyFusedAdam"):
            optimizer.step(**{name: 1.0})
    with pytest.raises(TypeError, match="scalar"):
        optimizer.step(scalar=None)
    # Without capturable, apex ignores the scaler.
    assert optimizer.step(lambda: 7, None, None, None, None, torch.amp.GradScaler("cpu")) == 7
    apex.FusedAdam(twins).step()
    assert_identical(params, twins)


@pytest.mark.parametrize(("inside", "corrected", "given"), list(itertools.product(FLAGS, repeat=3)))
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_legacy_fused_adam(inside, corrected, given, half, backend):
    groups, scale = two_groups(backend.device), 64.0
    groups[1]["max_grad_norm"] = 0.0
    options = {"eps_inside_sqrt": inside, "bias_correction": corrected, "max_grad_norm": 3.0}
    optimizer = apex.LegacyFusedAdam(groups, **options, **COMMON)
    optimizer._stepper.options = type(optimizer._stepper.options)(backend=backend.option)
    follower = oracle.Oracle(None, optimizer)
    outputs = [[torch.zeros_like(p, dtype=half) for p in group["params"]] for group in groups]
    outputs[0][0] = outputs[0][0].t().contiguous().t()
    for _ in range(3):
        grads = [[scale * torch.randn_like(output) for output in group] for group in outputs]
        norms = [
            (2 if given else 1) * oracle.norm([g.double().norm().item() for g in gs])
            for gs in grads
        ]
        optimizer.step(
            grads=grads, output_params=outputs, scale=scale, grad_norms=norms if given else None
        )
        for o, gradients, norm in zip(groups, grads, norms, strict=True):
            excess = (norm / scale + 1e-6) / o["max_grad_norm"] if o["max_grad_norm"] else 1
            for param, gradient in zip(o["params"], gradients, strict=True):
                g, w = oracle.as_array(gradient) / (scale * max(1, excess)), follower.weights[param]
                m, v, c1, c2 = oracle.moments(g, follower.states[param], o)
                root = np.sqrt(v + o["eps"]) if inside else np.sqrt(v) + o["eps"]
                step = o["lr"] * np.sqrt(c2) / c1 * (m / root + o["weight_decay"] * w)
                follower.weights[param] = w - step
    follower.check()
    assert_identical(outputs, [[p.detach().to(half) for p in group["params"]] for group in groups])


def test_legacy_fused_adam_arguments():
    params = make_params()
    twins = clone_params(params)
    give_gradients(twins)
    apex.LegacyFusedAdam(params).step(grads=(twin.grad for twin in twins))
    scaler, optimizer = LossScaler(1.0), apex.LegacyFusedAdam(twins)
    scaler.step(optimizer)
    assert_identical(params, twins)

    optimizer = apex.LegacyFusedAdam([{"params": params[:2]}, {"params": params[2:]}])
    good = [twin.grad for twin in twins]
    for arguments, message in [
        ({"grads": good}, "one list for each"),
        ({"grads": [good[:1], good[1:]]}, "sizes"),
        ({"grads": [good[:2], good[:1]]}, "parameter 0 of group 1 has shape"),
        ({"grads": [good[:2], good[2:]], "output_params": [good[:2], good[:1]]}, "output_params"),
        ({"grad_norms": [1.0]}, "grad_norms"),
        ({"scale": 0}, "scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.step(**arguments)
    assert_identical(params, twins)


@pytest.mark.parametrize("cls", [apex.FusedAdam, apex.FusedLAMB, apex.LegacyFusedAdam])
def test_amsgrad_is_refused(cls):
    with pytest.raises(RuntimeError, match="amsgrad"):
        cls(make_params(), amsgrad=True)


@pytest.mark.parametrize("cls", [apex.FusedAdam, apex.FusedLAMB, onnxruntime.FusedAdam])
@pytest.mark.parametrize("set_grad_none", FLAGS)
def test_zero_grad(cls, set_grad_none):
    optimizer = copy.deepcopy(cls(make_params(), set_grad_none=set_grad_none))
    train(optimizer, steps=1)
    LARC(optimizer).zero_grad()
    assert (optimizer.param_groups[0]["params"][0].grad is None) == set_grad_none


@pytest.mark.parametrize(
    ("cls", "keys", "step_in_group"),
    [
        (apex.FusedAdam, {}, True),
        (onnxruntime.FusedAdam, {}, True),
        (apex.FusedLAMB, {"grad_averaging": True, "max_grad_norm": 1.0}, True),
        (apex.LegacyFusedAdam, {"max_grad_norm": 0.0}, False),
    ],
)
def test_checkpoints_in_the_originals_layout(cls, keys, step_in_group):
    source = cls(params := make_params(), **COMMON)
    train(source)
    group = {**COMMON, "bias_correction": True, "betas": (0.9, 0.999), "params": [0, 1, 2], **keys}
    states = {
        index: {key: source.state[param][key] for key in ("exp_avg", "exp_avg_sq")}
        for index, param in enumerate(params)
    }
    for holder in [group] if step_in_group else states.values():
        holder["step"] = 3
    source.state_dict = lambda: {"state": states, "param_groups": [group]}
    assert_identical(*continue_both(source, cls))


def test_a_lamb_checkpoint_continues_in_fused_lamb():
    source = LAMB(two_groups(), max_grad_norm=1.0)
    train(source)

    def target(params):
        return apex.FusedLAMB([{"params": params[:2]}, {"params": params[2:]}], adam_w_mode=False)

    assert_identical(*continue_both(source, target))


def test_apexs_own_lamb_checkpoint_needs_to_be_told_of_use_nvlamb():
    source = apex.FusedLAMB(two_groups())
    train(source)
    saved = source.state_dict()
    for group in saved["param_groups"]:
        for key in ("layerwise_rule", "layerwise_format", "use_nvlamb", "adam_w_mode"):
            del group[key]
        group["max_grad_norm"] = 1.0
    source.state_dict = lambda: saved

    def target(params, **keys):
        groups = [{"params": params[:2]}, {"params": params[2:], **keys}]
        return LAMB(groups, max_grad_norm=1.0, trust_bounds=(0, 0.1))

    with pytest.raises(ValueError, match="use_nvlamb"):
        continue_both(source, target)
    assert_identical(*continue_both(source, lambda params: target(params, adapt=False)))


@pytest.mark.parametrize(
    ("keys", "target", "found"),
    [
        ({}, LAMB, "adamw"),
        ({}, apex.LegacyFusedAdam, "adamw"),
        ({"max_grad_norm": 0.0}, apex.FusedAdam, "legacy-adam"),
    ],
)
def test_an_originals_checkpoint_is_refused_by_another_class(keys, target, found):
    group = {**COMMON, "bias_correction": True, "betas": (0.9, 0.999), "params": [0, 1, 2], **keys}
    with pytest.raises(ValueError, match=f"for the {found} algorithm"):
        target(make_params()).load_state_dict({"state": {}, "param_groups": [group]})


def test_a_fused_lamb_checkpoint_continues_in_lamb():
    source = apex.FusedLAMB(two_groups())
    train(source)
    target = lambda p: LAMB([{"params": p[:2]}, {"params": p[2:]}], max_grad_norm=1.0)  # noqa: E731
    assert_identical(*continue_both(source, target))


def mixed_model(device="cpu"):
    params = make_params([(7, 5), (40,)], device, torch.float16) + make_params([(5,)], device)
    return params, clone_params(params, torch.float32)


def loss_of(params, step):
    """Linear, with slopes that float16 holds exactly, so a float32 twin gets the same gradients."""
    generator = torch.Generator().manual_seed(step)
    slopes = [torch.randint(-64, 64, p.shape, generator=generator) / 4096 for p in params]
    return sum((p.float() * s.to(p.device)).sum() for p, s in zip(params, slopes, strict=True))


@pytest.mark.parametrize("update_each_time", FLAGS)
def test_fp16_optimizer_follows_float32(update_each_time, backend):
    def make(params):
        return LARC(torch.optim.AdamW(params, lr=0.01), backend=backend.option)

    def wrap(inner):
        settings = {"init_scale": 256.0, "scale_window": 3}
        return apex.FP16_Optimizer(inner, dynamic_loss_scale=True, dynamic_loss_args=settings)

    params, twins = mixed_model(backend.device)
    inner, twin = make(params), make(twins)
    for weights, early in [(params, inner), (twins, twin)]:  # state from before the wrapping
        loss_of(weights, 99).backward()
        early.step()
    optimizer = wrap(inner)
    assert optimizer.optimizer is inner
    for step in range(6):
        if step == 3:
            saved, optimizer = through_a_file(optimizer.state_dict()), wrap(make(params))
            optimizer.load_state_dict(saved)
        optimizer.zero_grad()
        twin.zero_grad()
        for part in (2 * step, 2 * step + 1):
            optimizer.backward(loss_of(params, part), update_master_grads=update_each_time)
            loss_of(twins, part).backward()
        if not update_each_time:
            optimizer.update_master_grads()
        assert optimizer.clip_master_grads(0.05) == torch.nn.utils.clip_grad_norm_(twins, 0.05)
        optimizer.step()
        twin.step()
    assert optimizer.loss_scale == (4096 if update_each_time else 1024)
    assert_identical(optimizer.param_groups[0]["params"], twins)
    assert_identical(
        params, [twin.to(param.dtype) for param, twin in zip(params, twins, strict=True)]
    )


def test_fp16_optimizer_skips_an_overflow(capsys):
    params, twins = mixed_model()
    optimizer = apex.FP16_Optimizer(LAMB(params), dynamic_loss_scale=True)
    optimizer.backward(1e3 * loss_of(params, 0))
    assert (optimizer.overflow, optimizer.clip_master_grads(1.0)) == (True, -1)
    optimizer.step()
    assert (optimizer.loss_scale, len(optimizer.state)) == (32768, 0)
    assert_identical(optimizer.param_groups[0]["params"], twins)
    assert "overflow" in capsys.readouterr().out


def test_fp16_optimizer_clamps_its_first_scale():
    def first_scale(*args):
        return apex.FP16_Optimizer(torch.optim.SGD(mixed_model()[0]), *args).loss_scale

    assert first_scale(1.0, True, {"init_scale": 2**32}) == 2**24
    assert first_scale(1.0, True, {"max_loss_scale": 8}) == 8
    assert first_scale(2**32) == 2**32


def test_fp16_optimizer_shows_its_master_gradients():
    params, twins = mixed_model()
    optimizer = apex.FP16_Optimizer(torch.optim.SGD(params), 128.0, verbose=False)
    optimizer.backward(loss_of(params[1:], 0))
    loss_of(twins[1:], 0).backward()
    assert_identical(optimizer.inspect_master_grad_data(), [[twin.grad for twin in twins]])
    assert_identical(params[2].grad, twins[2].grad)  # a float32 gradient is unscaled in place
    optimizer.backward(torch.inf * loss_of(params, 0))
    assert optimizer.inspect_master_grad_data() is None


def test_fp16_optimizer_copies_one_dtype_at_a_time(monkeypatch):
    def copy_as_old_cuda_does(targets, sources):
        for target, source in zip(targets, sources, strict=True):
            target.view(targets[0].dtype).copy_(source)

    monkeypatch.setattr(torch, "_foreach_copy_", copy_as_old_cuda_does)
    params = make_params([(3,)], dtype=torch.float16) + make_params([(3,)], dtype=torch.bfloat16)
    expected = [(param.detach().float() - 1).to(param.dtype) for param in params]
    optimizer = apex.FP16_Optimizer(torch.optim.SGD(params, lr=1.0))
    optimizer.backward(sum(param.sum() for param in params))
    optimizer.step()
    assert_identical(params, expected)


def test_fp16_optimizer_repeats_a_closure_that_overflows():
    params, _ = mixed_model()
    optimizer = apex.FP16_Optimizer(torch.optim.LBFGS(params), dynamic_loss_scale=True)

    def closure(factor=1.0):
        optimizer.zero_grad(set_grads_to_None=True)
        loss = factor * sum((param.float() - 1).square().sum() for param in params)
        optimizer.backward(loss)
        return loss

    optimizer.step(closure)
    assert optimizer.loss_scale < 65536
    assert max((param - 1).abs().max() for param in params) < 2e-3
    with pytest.raises(FloatingPointError, match="inf or NaN"):
        optimizer.step(lambda: closure(torch.nan))


@pytest.mark.parametrize("scaler", [{"_loss_scale": 512.0, "_unskipped": 7}, {"cur_scale": 512.0}])
def test_fp16_optimizer_reads_apexs_pickled_scaler(scaler):
    optimizer = apex.FP16_Optimizer(torch.optim.SGD(mixed_model()[0]))
    saved = {**optimizer.state_dict(), "loss_scaler": SimpleNamespace(**scaler)}
    with pytest.raises(ValueError, match="do not fit"):
        optimizer.load_state_dict({**saved, "fp32_from_fp16": [[]]})
    assert optimizer.loss_scale == 1
    optimizer.load_state_dict(saved)
    assert optimizer.loss_scale == 512


def test_fp16_optimizer_with_a_late_group_and_a_monitor():
    model = torch.nn.Linear(2, 1).half()
    expected = model.bias.detach() - 1
    optimizer = apex.FP16_Optimizer(torch.optim.SGD([model.weight], lr=1.0), 128.0)
    optimizer.optimizer.add_param_group({"params": [model.bias]})
    with NormMonitor(optimizer, log := Log(), every=1, model=model):
        optimizer.backward(model(torch.ones(2).half()).sum())
        optimizer.step()
    assert_identical(model.bias.detach(), expected)
    assert log[1]["grad_norm/weight"] == pytest.approx(2**0.5)
