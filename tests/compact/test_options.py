"""The `moments` option: what it saves, how it can be edited, and where it is refused."""

import numpy as np
import pytest
import torch

from layerwise import LAMB, LARC, LARS, AdamW
from layerwise.compat import apex, onnxruntime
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
from tests.support.compact import (
    COMPACT_CASES,
    FORMATS,
    assert_within_rounding,
    checked_step,
    decoded_moments,
    every_compact_case,
    every_format,
    format_of,
)
from tests.support.saving import continue_both


@every_compact_case
@every_format
@pytest.mark.parametrize("shape", [(4097,), (300, 70), (17, 16, 17)], ids=str)
def test_bytes_of_state(case, moments, shape):
    (param,) = make_params([shape])
    group = {"params": [param], "split": "stacks"}
    optimizer = case.make([group], moments=moments)
    train(optimizer, steps=1)
    state = optimizer.state[param]
    held = sum(value.untyped_storage().nbytes() for value in state.values())
    for_each_moment = (held - state["step"].nbytes) / len(decoded_moments(state))
    assert for_each_moment <= {"bfloat16": 2, "int8": 1.125}[moments] * param.numel()


@every_compact_case
def test_float32_adds_no_key_and_changes_no_bit(case):
    params = make_params([(5000,)])
    twins = clone_params(params)
    give_gradients(params, twins)
    named, default = case.make(params, moments="float32"), case.make(twins)
    named.step()
    default.step()
    assert named.state_dict()["param_groups"] == default.state_dict()["param_groups"]
    assert "moments" not in named.param_groups[0]
    assert_identical([params, named.state[params[0]]], [twins, default.state[twins[0]]])


@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_a_groups_format_and_split_may_change_between_steps(name, backend):
    case, params = COMPACT_CASES[name], make_params([(6, 701)], backend.device)
    twins, start = clone_params(params), clone_params(params)
    optimizer, twin = (case.make(each, backend=backend.option) for each in (params, twins))
    edits = [(None, 1), ("int8", 1), ("int8", 3), ("bfloat16", 3), ("int8", 2), ("float32", 2)]
    for moments, split in [*edits, ("bfloat16", 1), (None, 1)]:
        optimizer.param_groups[0] |= {"moments": moments, "split": split}
        twin.param_groups[0]["split"] = split
        give_gradients(params, twins)
        optimizer.step()
        twin.step()
        state = optimizer.state[params[0]]
        assert format_of(state) == (moments or "float32")
        assert (state.keys() == twin.state[twins[0]].keys()) == (moments != "int8")
        give_gradients(params, twins)
        checked_step(optimizer, case.rule)
        twin.step()
    assert_within_rounding(params, twins, start)


@every_format
def test_a_resume_is_exact_after_parameters_have_changed_places(moments, backend):
    def make(params):
        return LAMB(params, moments=moments, backend=backend.option)

    optimizer = make(make_params([(4100,)] * 3, backend.device))
    train(optimizer, steps=1)
    del optimizer.state[optimizer.param_groups[0]["params"].pop(0)]
    assert_identical(*continue_both(optimizer, make))


def test_an_assigned_moment_replaces_the_codes():
    params = make_params([(4100,)])
    optimizer = LARS(params, lr=0.1, moments="int8")
    train(optimizer, steps=1)
    optimizer.state[params[0]]["momentum_buffer"] = torch.full((4100,), 10.0)
    train(optimizer, steps=1)
    assert format_of(optimizer.state[params[0]]) == "int8"
    assert np.mean(decoded_moments(optimizer.state[params[0]])["buffer"]) == pytest.approx(9, 0.01)


def test_lars_without_momentum_keeps_no_codes():
    params = make_params([(4100,)])
    twins = clone_params(params)
    give_gradients(params, twins)
    optimizer = LARS(params, lr=0.1, momentum=0, moments="int8")
    optimizer.step()
    LARS(twins, lr=0.1, momentum=0).step()
    assert_identical(params, twins)
    assert optimizer.state[params[0]].keys() == {"step"}


@every_compact_case
@pytest.mark.parametrize("value", ["int4", "float16", torch.bfloat16, 8, True], ids=str)
def test_a_bad_value_is_refused(case, value):
    with pytest.raises((ValueError, TypeError), match=r"moments.*bfloat16.*int8"):
        case.make(make_params(), moments=value)


@every_compact_case
@every_format
def test_rowwise_groups_and_complex_weights_are_refused(case, moments):
    with pytest.raises(ValueError, match=rf"moments='{moments}'.*rowwise"):
        case.make([{"params": make_params([(70, 70)]), "rowwise": True}], moments=moments)
    params = make_params([(4100,)], dtype=torch.complex64)
    optimizer = case.make([("spectrum", params[0])], moments=moments)
    give_gradients(params)
    with pytest.raises(ValueError, match=r"spectrum.*complex.*compact moments"):
        optimizer.step()
    assert not optimizer.state


WITHOUT_COMPACT_MOMENTS = {
    "larc-sgd": lambda groups: LARC(torch.optim.SGD(groups, lr=0.1, momentum=0.9)),
    "larc-adamw": lambda groups: LARC(torch.optim.AdamW(groups)),
    "larc-amsgrad": lambda groups: LARC(torch.optim.AdamW(groups, amsgrad=True)),
    "larc-rmsprop": lambda groups: LARC(torch.optim.RMSprop(groups)),
    "apex-adam": apex.FusedAdam,
    "apex-lamb": apex.FusedLAMB,
    "onnxruntime-adam": onnxruntime.FusedAdam,
}


@pytest.mark.parametrize("make", WITHOUT_COMPACT_MOMENTS.values(), ids=WITHOUT_COMPACT_MOMENTS)
@every_format
def test_an_optimizer_that_cannot_keep_them_says_so(make, moments):
    with pytest.raises(ValueError, match=f"cannot keep moments='{moments}'"):
        train(make([{"params": make_params(), "moments": moments}]), steps=1)


@pytest.mark.parametrize("cls", [AdamW, LAMB])
@pytest.mark.parametrize("moments", FORMATS)
def test_larc_leaves_the_format_to_our_own_optimizers(cls, moments):
    optimizer = LARC(cls(make_params([(4100,)]), moments=moments))
    train(optimizer, steps=2)
    assert format_of(optimizer.state[params_of(optimizer)[0]]) == moments


DAMAGE = {
    "short codes": ("exp_avg_codes", lambda codes: codes[:-1]),
    "cast codes": ("exp_avg_codes", torch.Tensor.float),
    "no codes": ("exp_avg_sq_codes", lambda codes: None),
    "short exponents": ("exp_avg_sq_exponents", lambda exponents: exponents[:-1]),
    "cast exponents": ("exp_avg_exponents", torch.Tensor.float),
    "no exponents": ("exp_avg_exponents", lambda exponents: None),
    "no blocks": ("code_blocks", lambda blocks: None),
    "empty blocks": ("code_blocks", lambda blocks: blocks[:0]),
    "cast blocks": ("code_blocks", torch.Tensor.float),
    "negative layers": ("code_blocks", torch.Tensor.neg),
    "a repeated dimension": ("code_blocks", torch.ones_like),
}


@pytest.mark.parametrize(("key", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_state_is_refused_in_a_load_and_in_a_step(key, damage):
    (param,) = make_params([(70, 70)])
    optimizer = LAMB([("table", param)], moments="int8")
    train(optimizer, steps=1)
    before, saved = snapshot(optimizer), optimizer.state_dict()
    saved["state"][0][key] = damage(saved["state"][0][key])
    with pytest.raises(ValueError, match=r"table.*exp_avg"):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)

    optimizer = LAMB([("table", param)], moments="int8")
    optimizer.state[param] = saved["state"][0]
    with pytest.raises(ValueError, match=r"table.*exp_avg"):
        optimizer.step()
    assert_identical([param], before["weights"])
