"""The two options add no key when they are off, and a warning says when one is needed."""

import warnings

import pytest
import torch
from torch.nn import Parameter

from layerwise import LARC, AdamW, LARCAdamW
from layerwise.compat import apex, onnxruntime
from tests.support.cases import make_params, train

from .rules import every_constructor

NEEDS = {
    "weight_floor": lambda: Parameter(torch.zeros(4, 3)),
    "split": lambda: Parameter(torch.randn(2, 16, 16)),
}
either_option = pytest.mark.parametrize("option", NEEDS)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught]


@every_constructor
def test_an_option_that_is_off_adds_no_key(make):
    optimizer = make(make_params())
    optimizer.add_param_group({"params": make_params()})
    train(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    for keys in (optimizer.defaults, *optimizer.state_dict()["param_groups"]):
        assert not NEEDS.keys() & keys


@every_constructor
def test_the_options_reach_later_groups_and_add_no_state(make):
    optimizer = make(make_params([(6, 2)]), weight_floor=0.1, split=3)
    optimizer.add_param_group({"params": make_params([(6, 2)])})
    optimizer.add_param_group({"params": make_params([(6, 2)]), "split": 2, "weight_floor": 0})
    chosen = [(group["weight_floor"], group["split"]) for group in optimizer.param_groups]
    assert chosen == [(0.1, 3), (0.1, 3), (0, 2)]
    plain = make(make_params([(6, 2)]))
    train(optimizer)
    train(plain)
    assert optimizer.state_dict()["state"][0].keys() == plain.state_dict()["state"][0].keys()


@every_constructor
@either_option
def test_one_warning_names_the_tensor_and_the_fix(make, option):
    def build_and_train():
        named = [[(name, NEEDS[option]())] for name in ("first", "second", "third")]
        optimizer = make([{"params": named[0]}, {"params": named[1]}])
        optimizer.add_param_group({"params": named[2]})
        train(optimizer)

    (message,) = warnings_of(build_and_train)
    assert "'first'" in message
    assert f"Pass {option}=" in message


@every_constructor
@either_option
def test_a_group_that_is_added_later_warns(make, option):
    optimizer = make(make_params())
    with pytest.warns(UserWarning, match=f"Pass {option}="):
        optimizer.add_param_group({"params": [NEEDS[option]()]})


@every_constructor
@pytest.mark.parametrize(("option", "value"), [("weight_floor", 0), ("split", 1)])
def test_an_explicit_value_says_that_it_is_meant(make, option, value):
    assert warnings_of(lambda: make([NEEDS[option]()], **{option: value})) == []
    assert warnings_of(lambda: make([{"params": [NEEDS[option]()], option: value}])) == []


@every_constructor
def test_tensors_that_need_neither_get_no_warning(make):
    nearly_zero = torch.zeros(4, 3)
    nearly_zero[-1, -1] = 1
    harmless = [torch.zeros(5), nearly_zero, torch.randn(1, 16, 16), torch.randn(32, 32, 3)]
    frozen = [need().requires_grad_(False) for need in NEEDS.values()]
    groups = [
        {"params": [*map(Parameter, harmless), *frozen]},
        {"params": [need() for need in NEEDS.values()], "adapt": False},
    ]
    assert warnings_of(lambda: make(groups)) == []


@pytest.mark.parametrize(
    "make",
    [
        AdamW,
        LARCAdamW,
        apex.FusedLAMB,
        apex.FusedAdam,
        onnxruntime.FusedAdam,
        lambda params: apex.LARC(torch.optim.SGD(params, lr=0.1)),
    ],
)
def test_drop_ins_and_classes_that_need_no_advice_are_silent(make):
    assert warnings_of(lambda: train(make([need() for need in NEEDS.values()]))) == []


@either_option
def test_a_list_of_optimizers_warns_once(option):
    members = [torch.optim.SGD([NEEDS[option]()], lr=0.1) for _ in range(2)]
    assert len(warnings_of(lambda: LARC(members))) == 1
