"""Hooks on an optimizer that steps itself see and change its groups as they would around SGD.

Under the gradient measure LARC applies the decay, and turns the optimizer's own off meanwhile.
"""

import pytest
import torch

from layerwise import LARC
from tests.support.cases import clone_params, give_gradients, make_params, train


class OwnStepSGD(torch.optim.SGD):
    """A subclass, so LARC leaves the step to it."""


class OverridingSGD(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


every_class = pytest.mark.parametrize("cls", [torch.optim.SGD, OwnStepSGD, OverridingSGD])
either_hook = pytest.mark.parametrize("when", ["pre", "post"])


def hooked(cls, params, when, hook):
    inner = cls(params, lr=0.5, momentum=0.9, weight_decay=0.1)
    getattr(inner, f"register_step_{when}_hook")(lambda optimizer, *_: hook(optimizer))
    return LARC(inner)


@every_class
@either_hook
def test_a_hook_and_a_checkpoint_taken_in_it_see_the_true_decay(cls, when):
    seen = set()

    def hook(optimizer):
        seen.add(optimizer.param_groups[0]["weight_decay"])
        seen.add(optimizer.state_dict()["param_groups"][0]["weight_decay"])

    train(hooked(cls, make_params(), when, hook))
    assert seen == {0.1}


@every_class
@either_hook
@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize(
    "edit", [{"weight_decay": 0.5}, {"weight_decay": 0.0}, {"lr": 0.001}], ids=str
)
def test_a_hooks_edits_are_kept_and_take_effect_as_around_sgd(cls, when, edit, with_closure):
    def hook(optimizer):
        optimizer.param_groups[0].update(edit)

    params = make_params()
    twins = clone_params(params)
    optimizer, fused = hooked(cls, params, when, hook), hooked(torch.optim.SGD, twins, when, hook)
    for _ in range(3):
        give_gradients(params, twins)
        optimizer.step((lambda: 0.0) if with_closure else None)
        fused.step()
        assert edit.items() <= optimizer.param_groups[0].items()
    torch.testing.assert_close(params, twins)
