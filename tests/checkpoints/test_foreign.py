"""Every checkpoint of lightly, timm and pytorch_optimizer either continues or is refused."""

import contextlib
import copy
import importlib
import inspect
import io
import warnings

import pytest
import torch

from layerwise import LAMB, LARC, LARS, AdamW
from layerwise.compat import apex, onnxruntime
from tests.support.cases import clone_params, give_gradients, make_params, train
from tests.support.saving import continue_both

SHAPES = ((6, 5), (5,))
# Each has settings of its own, which the checkpoint must replace.
TARGETS = {
    "LARS": lambda groups: LARS(groups, 9.0, clip=True, denominator="joint", lr_in_momentum=True),
    "LAMB": lambda groups: LAMB(groups, trust_bounds=(0, 0.1)),
    "clipping LAMB": lambda groups: LAMB(groups, trust_bounds=(0, 0.1), max_grad_norm=1.0),
    "AdamW": lambda groups: AdamW(groups, variant="transformers"),
    "FusedAdam": lambda groups: apex.FusedAdam(groups, bias_correction=False, adam_w_mode=False),
    "FusedLAMB": lambda groups: apex.FusedLAMB(groups, adam_w_mode=False),
    "LegacyFusedAdam": apex.LegacyFusedAdam,
    "onnxruntime": onnxruntime.FusedAdam,
    "LARC(SGD)": lambda groups: LARC(torch.optim.SGD(groups), 1e9),
    "LARC(Adam)": lambda groups: LARC(torch.optim.Adam(groups), 1e9),
    "LARC(AdamW)": lambda groups: LARC(torch.optim.AdamW(groups), 1e9),
}
# All of their classes that some target accepts, apart from torch's own.
ACCEPTED = {
    "lightly.utils.lars": {"LARS"},
    "timm.optim": {"AdamWLegacy", "Lamb", "Lars"},
    "pytorch_optimizer": {"LARS"},
}


def apart(params, **vector_keys):
    return [{"params": params[:1]}, {"params": params[1:], **vector_keys}]


def settings_to_try(cls):
    """Ordinary settings, and then each switch thrown in turn."""
    arguments = inspect.signature(cls).parameters
    usual = {"lr": 0.05, "weight_decay": 0.1, "momentum": 0.8}
    usual = {key: value for key, value in usual.items() if key in arguments}
    yield usual
    for name, argument in arguments.items():
        if isinstance(argument.default, bool):
            yield {**usual, name: not argument.default}
        elif name in ("clipping_threshold", "dampening", "eps", "trust_coeff", "trust_coefficient"):
            yield {**usual, name: 0.03}
        elif name in ("foreach", "max_grad_norm"):
            yield {**usual, name: None if argument.default else True}


def trained_sources(library):
    for name, cls in vars(importlib.import_module(library)).items():
        if not (inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)):
            continue
        for settings in settings_to_try(cls):
            for vector_keys in ({}, {"weight_decay": 0.0, "adapt": False}):
                params = make_params(SHAPES, dtype=torch.float64)
                try:
                    with contextlib.redirect_stdout(io.StringIO()):
                        source = cls(apart(params, **vector_keys), **settings)
                        train(source, steps=2)
                        saved = copy.deepcopy(source.state_dict())
                except Exception:  # it needs a closure, a model or other arguments
                    continue
                yield name, settings, source, params, saved


@pytest.mark.parametrize("library", ACCEPTED)
def test_whatever_is_accepted_stays_on_its_trajectory(library):
    warnings.simplefilter("ignore")  # the libraries' advice on their own options
    accepted = set()
    for name, settings, source, params, saved in trained_sources(library):
        followers = {}
        for target, make in TARGETS.items():
            optimizer = make(apart(twins := clone_params(params)))
            # pytorch_optimizer does not save this option.
            for group in optimizer.param_groups:
                if "maximize" in group:
                    group["maximize"] = getattr(source, "maximize", False)
            with contextlib.suppress(ValueError, TypeError):
                optimizer.load_state_dict(saved)
                followers[target] = optimizer, twins
        if not followers:
            continue
        if not type(source).__module__.startswith("torch."):
            accepted.add(name)
        for _ in range(3):
            give_gradients(params, *(twins for _, twins in followers.values()))
            for optimizer in (source, *(optimizer for optimizer, _ in followers.values())):
                optimizer.step()
        for target, (_, twins) in followers.items():
            error = max((a - b).abs().max() for a, b in zip(twins, params, strict=True))
            # timm's clip lacks our 1e-6, and its Lamb corrects the bias in float32.
            assert error < (1e-5 if name == "Lamb" else 1e-12), (name, settings, target)
    assert accepted == ACCEPTED[library]


def test_pytorch_optimizers_lars_is_refused_where_it_has_no_equivalent():
    import pytorch_optimizer

    mixed = pytorch_optimizer.LARS(make_params(SHAPES))
    train(mixed)
    with pytest.raises(ValueError, match="vectors apart"):
        continue_both(mixed, lambda params: LARS(params, 1.0))
    unstarted = pytorch_optimizer.LARS(make_params(SHAPES[:1]), dampening=0.5)
    with pytest.raises(ValueError, match="dampening"):
        continue_both(unstarted, lambda params: LARS(params, 1.0))


@pytest.mark.parametrize("target", [AdamW, TARGETS["LARC(AdamW)"]])
def test_a_checkpoint_that_does_not_tell_its_algorithm_can_be_told(target):
    source = torch.optim.AdamW(make_params(), lr=0.05)
    train(source)
    saved = source.state_dict()
    common = ("params", "lr", "betas", "eps", "weight_decay")
    saved["param_groups"] = [group := {key: saved["param_groups"][0][key] for key in common}]
    source.state_dict = lambda: saved
    with pytest.raises(ValueError, match="layerwise_rule"):
        continue_both(source, target)
    group["layerwise_rule"] = "adamw"
    torch.testing.assert_close(*continue_both(source, target))
