"""Whatever options are given as, `weights_only=True` can load them."""

import enum
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from layerwise import LAMB, LARC, LARS, AdamW, LossScaler
from layerwise.compat import apex, onnxruntime
from tests.support.cases import assert_identical, every_case, make_params, train
from tests.support.saving import continue_both, through_a_file


class Word(str, enum.Enum):
    JOINT = "joint"
    L2 = "l2"
    UPDATE = "update"


class Mode(enum.Enum):
    SLOW = 1
    FAST = 2


class Name(str):
    def __str__(self):
        return "something else"


class Betas(NamedTuple):
    first: float
    second: float


def config(value):
    from omegaconf import OmegaConf

    return OmegaConf.create(value)


def foreign_and_plain():
    pairs = {
        "omegaconf": (config({"a": [1, "${b}"], "b": 2}), {"a": [1, 2], "b": 2}),
        "numpy": ([np.float32(0.5), np.bool_(1), np.arange(2)], [0.5, True, [0, 1]]),
        "long": (np.longdouble(0.5), 0.5),
        "enums": ([Word.L2, Mode.FAST, onnxruntime.AdamWMode(1)], ["l2", 2, 1]),
        "numbers": ((Fraction(1, 4), Decimal("0.5")), (0.25, 0.5)),
        "containers": ([range(2), frozenset([1]), Betas(0.5, 0.6)], [[0, 1], {1}, (0.5, 0.6)]),
        Name("text"): ({Name("a"): np.str_("b"), "c": Path("d")}, {"a": "b", "c": "d"}),
    }
    return ({key: pair[index] for key, pair in pairs.items()} for index in range(2))


@every_case
def test_any_key_of_a_group(case):
    foreign, plain = foreign_and_plain()
    optimizer = case.make([{"params": make_params(), **foreign}])
    (saved,) = through_a_file(optimizer.state_dict())["param_groups"]
    assert repr([saved[key] for key in plain]) == repr(list(plain.values()))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: LAMB(p, betas=config([0.8, 0.9]), trust_bounds=config([0, 2])),
        lambda p: LAMB(p, Fraction(1, 10), Betas(0.8, 0.9), trust_bounds=range(1, 3)),
        lambda p: LARS(p, np.float32(0.5), denominator=Word.JOINT, nesterov=np.True_),
        lambda p: AdamW(p, variant=Word.L2, betas=np.array([0.8, 0.9])),
        lambda p: apex.FusedLAMB(p, betas=config([0.8, 0.9])),
        lambda p: apex.LegacyFusedAdam(p, betas=config([0.8, 0.9])),
        lambda p: LARC(torch.optim.AdamW(p, betas=config([0.8, 0.9])), Fraction(1, 50)),
        lambda p: LARC(torch.optim.NAdam(p, betas=config([0.8, 0.9])), measure=Word.UPDATE),
    ],
)
def test_a_run_resumes(make):
    source = make(make_params())
    train(source)
    assert_identical(*continue_both(source, make))


def test_a_wrapped_optimizer_gets_its_own_types_back():
    def make(mode, betas):
        return LARC(torch.optim.NAdam([{"params": make_params(), "mode": mode, "betas": betas}]))

    optimizer = make(Mode.SLOW, Betas(0.1, 0.2))
    optimizer.load_state_dict(through_a_file(make(Mode.FAST, Betas(0.3, 0.4)).state_dict()))
    (group,) = optimizer.param_groups
    assert (group["mode"], group["betas"].second) == (Mode.FAST, 0.4)


def test_groups_that_a_wrapper_nests():
    class Nesting(torch.optim.NAdam):
        def state_dict(self):
            return {"inner": super().state_dict()}

    saved = LARC(Nesting(make_params(), lr=np.float64(0.5))).state_dict()
    assert through_a_file(saved)["inner"]["param_groups"][0]["lr"] == 0.5


def test_the_loss_scaler():
    scaler = LossScaler(np.float32(8), Fraction(3), np.float64(0.25), np.int64(7))
    assert through_a_file(scaler.state_dict()) == LossScaler(8, 3, 0.25, 7).state_dict()


def test_fp16_optimizer():
    inner = torch.optim.NAdam(make_params(dtype=torch.float16), betas=config([0.8, 0.9]))
    settings = {
        "init_scale": np.float32(8),
        "scale_factor": Fraction(4),
        "scale_window": np.int8(3),
    }
    saved = through_a_file(apex.FP16_Optimizer(inner, 1.0, np.True_, settings).state_dict())
    assert [saved["loss_scaler"][key] for key in settings] == [8, 4, 3]
    assert list(saved["optimizer_state_dict"]["param_groups"][0]["betas"]) == [0.8, 0.9]
