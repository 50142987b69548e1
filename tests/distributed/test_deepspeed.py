"""The real DeepSpeed, on gloo. ZeRO hands the optimizer flat pieces in place of the layers."""

import copy
import json
import os
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import layerwise
from layerwise._layers import exchange
from layerwise._step import buckets, table
from tests.support.cases import CASES, assert_identical
from tests.support.processes import ROOT

from . import flat
from .layouts import backward, two_nets
from .ranks import on_ranks, run_on_ranks

pytestmark = pytest.mark.slow

with_deepspeed = on_ranks(2, pool="deepspeed")

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "hysteresis": 1}}
BF16_WRAPPER = {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
SUB_GROUPS = {"sub_group_size": 200}


def import_deepspeed():
    """Only ranks call this, since the import patches torch."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed

    # A faster all-reduce, which would take minutes to compile.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # It asks oneDNN, whose answer depends on the CPU. Plain float16 operations run on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def configuration(stage, settings, **zero):
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **zero},
        "zero_force_ds_cpu_optimizer": False,
        **settings,
    }


def loss_of(model, step, share):
    """The loss of `layouts.backward`, whose backward pass DeepSpeed must run itself."""
    batch = torch.randn(8, 4, 4, generator=torch.Generator().manual_seed(step))
    batch = batch.chunk(share[1])[share[0]].to(next(model.parameters()).dtype)
    return (model(batch[..., :3]) - batch[..., 3:]).square().mean()


def train_in_deepspeed(net, optimizer, stage, settings, steps):
    config = configuration(stage, settings)
    engine, *_ = import_deepspeed().initialize(model=net, optimizer=optimizer, config=config)
    for step in range(steps):
        engine.backward(loss_of(engine, step, (dist.get_rank(), 2)))
        engine.step()


def check_matches_one_process(case, stage):
    net, twin_net = two_nets()
    optimizer, twin = (case.make(layerwise.param_groups(n, 0.1)) for n in (net, twin_net))
    train_in_deepspeed(net, optimizer, stage, {}, steps=3)
    for step in range(3):
        backward(twin_net, step)
        twin.step()
    with import_deepspeed().zero.GatheredParameters(list(net.parameters())):
        weights = [param.detach().clone() for param in net.parameters()]
    torch.testing.assert_close(weights, list(twin_net.parameters()), rtol=0, atol=2e-5)


@pytest.mark.parametrize("stage", [1, 2, 3])
@with_deepspeed
def test_plain_adamw_works_under_zero(stage):
    check_matches_one_process(CASES["adamw"], stage)


@with_deepspeed
def test_every_rule_works_at_stage_0():
    for case in CASES.values():
        check_matches_one_process(case, stage=0)


@pytest.mark.parametrize("settings", [BF16, FP16], ids=["bf16", "fp16"])
@with_deepspeed
def test_master_weights_at_stage_0_keep_their_layers(settings):
    net = two_nets()[0]
    # DeepSpeed first takes a step on zero gradients, in which the decay must not move the weights.
    optimizer = layerwise.LAMB(net.parameters(), lr=0.01, weight_decay=0.1)
    dtype = torch.bfloat16 if "bf16" in settings else torch.float16
    before = list(copy.deepcopy(net).to(dtype).float().parameters())
    train_in_deepspeed(net, optimizer, 0, settings, steps=1)
    masters = optimizer.param_groups[0]["params"]
    moves = [
        ((master - old).norm() / old.norm()).item()
        for master, old in zip(masters, before, strict=True)
        if old.any()
    ]
    assert moves == pytest.approx([0.01] * 9, rel=1e-4), moves


@with_deepspeed
def test_param_groups_of_a_model_made_under_zero_init():
    with import_deepspeed().zero.Init(config_dict_or_path=configuration(3, {})):
        model = torch.nn.Linear(4, 4)
    assert model.weight.shape == (0,)
    names = [group["param_names"] for group in layerwise.param_groups(model, 0.1)]
    assert names == [["weight"], ["bias"]]


class Run:
    """`flat.Net` under ZeRO, in two groups."""

    def __init__(self, make, stage, settings=None, **zero):
        self.net, self.twin = flat.two_nets()
        self.optimizer = make(layerwise.param_groups(self.net, 0.1))
        self.engine, *_ = import_deepspeed().initialize(
            model=self.net,
            optimizer=self.optimizer,
            lr_scheduler=flat.schedule(self.optimizer),
            config=configuration(stage, settings or {}, **zero),
        )

    def train(self, steps, first=0, factor=1.0):
        for step in range(first, first + steps):
            self.engine.backward(factor * self.engine(flat.batch(step)))
            self.engine.step()

    def weights(self):
        full = import_deepspeed().utils.safe_get_full_fp32_param
        return {name: full(param).clone() for name, param in self.net.named_parameters()}

    def twin_optimizer(self, make):
        return make(layerwise.param_groups(self.twin, 0.1))


def check_rules(stage, zero, names):
    for name in names:
        make = flat.MAKERS[name]
        run = Run(make, stage, **zero)
        run.train(4)
        flat.train_alone(run.twin, run.twin_optimizer(make), 4)
        flat.assert_same_weights(run.weights(), run.twin, name)
        assert "torch" not in run.optimizer.backends_in_use


@pytest.mark.parametrize(
    ("ranks", "stage", "zero"),
    [
        *[(ranks, stage, {}) for ranks in (2, 3) for stage in (1, 2, 3)],
        (3, 2, OFFLOAD),
        (3, 3, SUB_GROUPS),
        (2, 3, OFFLOAD | SUB_GROUPS),
    ],
    ids=str,
)
def test_zero_takes_the_step_of_one_process(ranks, stage, zero):
    names = list(flat.MAKERS) if ranks == 3 and zero else ["LARCAdamW", "lamb", "lars"]
    run_on_ranks(ranks, check_rules, "deepspeed", stage=stage, zero=zero, names=names)


SIXTEEN_BITS = {
    **{f"bf16-{stage}": (stage, BF16, {}) for stage in (1, 2, 3)},
    **{f"fp16-{stage}": (stage, FP16, {}) for stage in (1, 2, 3)},
    "bf16-wrapper": (1, BF16_WRAPPER, {}),
    "bf16-2-offload": (2, BF16, OFFLOAD),
    "fp16-3-offload": (3, FP16, OFFLOAD | SUB_GROUPS),
}
in_sixteen_bits = pytest.mark.parametrize(
    ("stage", "settings", "zero"), SIXTEEN_BITS.values(), ids=SIXTEEN_BITS
)


@in_sixteen_bits
@on_ranks(3, pool="deepspeed")
def test_master_weights_take_the_step_of_one_process(stage, settings, zero):
    """The twin is given DeepSpeed's gradients, whose rounding is not ours."""
    for name in ("LARCAdamW", "lamb"):
        run = Run(flat.MAKERS[name], stage, settings, **zero)
        run.twin.load_state_dict(run.weights(), strict=False)
        twin = run.twin_optimizer(flat.MAKERS[name])
        scheduler = flat.schedule(twin)
        for step in range(4):
            run.engine.backward(run.engine(flat.batch(step)))
            scale = getattr(run.engine.optimizer, "loss_scale", 1)
            for param, other in zip(run.net.parameters(), run.twin.parameters(), strict=True):
                other.grad = import_deepspeed().utils.safe_get_full_grad(param).float() / scale
            run.engine.step()
            twin.step()
            scheduler.step()
        flat.assert_same_weights(run.weights(), run.twin, name)


@pytest.mark.parametrize("name", ["larc-rmsprop", "larc-rmsprop-gradient"])
@with_deepspeed
def test_buckets_of_partitions_give_the_same_bits(name):
    """Only the bfloat16 wrapper shows the optimizer several partitions at once."""
    runs = []
    for size in (10**9, 1):
        with mock.patch.object(buckets, "LARGEST_BYTES", size):
            runs.append(Run(flat.MAKERS[name], 1, BF16_WRAPPER))
            runs[-1].train(4)
    assert [run.optimizer._stepper.outcomes[-1].section for run in runs] == [0, 1]
    assert_identical(*(run.weights() for run in runs))


@in_sixteen_bits
@with_deepspeed
def test_an_overflow_on_one_rank_skips_on_all(stage, settings, zero):
    run = Run(partial(flat.MAKERS["LARCAdamW"], skip_nonfinite=True), stage, settings, **zero)
    run.train(1)
    before = run.weights()
    run.train(1, factor=torch.inf if dist.get_rank() else 1.0)
    assert_identical(run.weights(), before)
    run.train(1)
    assert {state["step"].item() for state in run.optimizer.state.values()} == {2}
    assert all(weight.isfinite().all() for weight in run.weights().values())


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("clipping", [0.05, 50.0])
@with_deepspeed
def test_the_tighter_of_the_two_clips_holds(stage, clipping):
    make = partial(flat.MAKERS["larc-sgd"], max_grad_norm=0.2)
    run = Run(make, stage, {"gradient_clipping": clipping})
    run.train(3)
    flat.train_alone(run.twin, run.twin_optimizer(make), 3, clip=clipping)
    flat.assert_same_weights(run.weights(), run.twin, clipping)


@with_deepspeed
def check_resumes(stage, settings, zero, folder):
    for name in ("LARCAdamW", "lamb", "larc-rmsprop"):
        unbroken, resumed = (Run(flat.MAKERS[name], stage, settings, **zero) for _ in range(2))
        unbroken.train(3)
        unbroken.engine.save_checkpoint(folder, name)
        unbroken.train(3, first=3)
        resumed.engine.load_checkpoint(folder, name)
        resumed.train(3, first=3)
        assert_identical(resumed.weights(), unbroken.weights())


@pytest.mark.parametrize(
    ("stage", "settings", "zero"),
    [(1, {}, {}), (2, BF16, OFFLOAD), (3, BF16, SUB_GROUPS), (1, BF16_WRAPPER, {})],
    ids=str,
)
def test_a_resumed_run_equals_the_unbroken_one(stage, settings, zero, tmp_path):
    check_resumes(stage=stage, settings=settings, zero=zero, folder=str(tmp_path))


@pytest.mark.parametrize(("stage", "zero"), [(2, {}), (3, SUB_GROUPS)], ids=str)
@pytest.mark.parametrize("name", ["LARCAdamW", "lars", "larc-rmsprop"])
@on_ranks(3, pool="deepspeed")
def test_the_monitor_logs_the_true_layers(name, stage, zero):
    run, rows, expected = Run(flat.MAKERS[name], stage, **zero), flat.Rows(), flat.Rows()
    with layerwise.NormMonitor(run.engine.optimizer, rows, every=2):
        run.train(4)
    twin = run.twin_optimizer(flat.MAKERS[name])
    with layerwise.NormMonitor(twin, expected, every=2):
        flat.train_alone(run.twin, twin, 4)
    flat.assert_same_log(rows, expected)


@pytest.mark.parametrize(("stage", "zero"), [(2, {}), (3, SUB_GROUPS)], ids=str)
@with_deepspeed
def test_each_call_reuses_its_table_and_makes_one_all_reduce(stage, zero):
    run = Run(flat.MAKERS["LARCAdamW"], stage, **zero)
    run.train(1)
    calls = []
    run.optimizer.register_step_post_hook(lambda *_: calls.append(None))
    with (
        mock.patch.object(table, "make_slot", side_effect=AssertionError),
        mock.patch.object(exchange, "dist", wraps=dist) as spy,
    ):
        run.train(2)
    assert spy.all_reduce.call_count == len(calls) >= 4


@pytest.mark.parametrize("stage", [2, 3])
@with_deepspeed
def test_what_pieces_cannot_do_is_refused(stage):
    def two_optimizers(groups):
        return layerwise.LARC([torch.optim.SGD([group], lr=0.1) for group in groups])

    for make, message in [
        (lambda groups: layerwise.LARC(torch.optim.Adafactor(groups)), "needs whole tensors"),
        (partial(layerwise.LARCAdamW, moments="int8"), "compact moments"),
        (two_optimizers, "a list of optimizers"),
    ]:
        run = Run(make, stage)
        before = run.weights()
        with pytest.raises(ValueError, match=message):
            run.train(1)
        assert_identical(run.weights(), before)


@with_deepspeed
def test_stage_3_is_found_after_a_matrix_has_been_added():
    run = Run(flat.MAKERS["lamb"], 3)
    run.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(3, 3))]})
    run.engine.lr_scheduler = None  # it knows only the first two groups
    run.train(1)
    flat.train_alone(run.twin, run.twin_optimizer(flat.MAKERS["lamb"]), 1)
    flat.assert_same_weights(run.weights(), run.twin, "lamb")


@with_deepspeed
def test_a_missing_private_field_names_the_supported_version():
    run = Run(layerwise.LAMB, 2)
    run.engine.backward(run.engine(flat.batch(0)))
    del run.net.mix.weight._hp_mapping
    with pytest.raises(RuntimeError, match=r"no _hp_mapping.*DeepSpeed 0\.20"):
        run.engine.step()


@on_ranks(2, pool="deepspeed-trainer")
def check_the_example(output):
    import_deepspeed()
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2")
    sys.path.insert(0, str(ROOT / "examples"))
    from with_deepspeed import make_trainer

    losses = []
    for checkpoint in (None, str(output / "checkpoint-40")):
        trainer = make_trainer(output, stage=3)
        trainer.train(resume_from_checkpoint=checkpoint)
        losses.append([row["loss"] for row in trainer.state.log_history if "loss" in row])
        dist.barrier()
    assert losses[0][-1] < losses[0][0] - 0.3
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


def test_the_trainer_example_learns_resumes_and_logs_whole_layers(tmp_path):
    check_the_example(output=tmp_path)
    rows = list(map(json.loads, (tmp_path / "norms.jsonl").read_text().splitlines()))
    assert rows[-1]["step"] == 60
    assert 0 < rows[-1]["trust_ratio/model.layers.0.self_attn.q_proj.weight"] < 1
