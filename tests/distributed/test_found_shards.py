"""`find_shards`, under the real FullyShardedDataParallel and on marked tensor-parallel shards."""

import copy
import os
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import layerwise
from tests.support.cases import assert_identical

from . import flat
from .layouts import grid
from .ranks import on_ranks, run_on_ranks

pytestmark = pytest.mark.slow

NESTED = {"auto_wrap_policy": ModuleWrapPolicy({flat.Experts, nn.LayerNorm})}
either_form = pytest.mark.parametrize("use_orig_params", [False, True])


class Run:
    """`flat.Net` under FSDP. Only the original parameters can be sorted into groups."""

    def __init__(self, make, use_orig_params, *, finds=True, frozen=(), **options):
        warnings.simplefilter("ignore", FutureWarning)
        net, self.twin = flat.two_nets()
        for name in frozen:
            for each in (net, self.twin):
                each.get_submodule(name).requires_grad_(False)
        self.model = FullyShardedDataParallel(
            net, device_id=torch.device("cpu"), use_orig_params=use_orig_params, **NESTED | options
        )
        groups_of = partial(layerwise.param_groups, weight_decay=0.1)
        groups_of = groups_of if use_orig_params else nn.Module.parameters
        self.optimizer, self.twin_optimizer = (make(groups_of(m)) for m in (self.model, self.twin))
        if finds:
            layerwise.find_shards(self.optimizer, self.model)
        self.scheduler = flat.schedule(self.optimizer)

    def train(self, steps, first=0, factor=1.0):
        for step in range(first, first + steps):
            self.optimizer.zero_grad()
            (factor * self.model(flat.batch(step))).backward()
            self.optimizer.step()
            self.scheduler.step()

    def weights(self):
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            return {name: param.detach().clone() for name, param in self.model.named_parameters()}


def check_every_rule(use_orig_params, layout):
    options = {
        "nested": dict,
        "one-unit": lambda: {"auto_wrap_policy": None},
        "gradients-only": lambda: {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
        "unsharded": lambda: {"sharding_strategy": ShardingStrategy.NO_SHARD},
        "frozen": lambda: {"frozen": ["norm", "mix"] if use_orig_params else ["norm"]},
        "hybrid": lambda: {
            "sharding_strategy": ShardingStrategy.HYBRID_SHARD,
            "device_mesh": grid(),
        },
    }[layout]()
    for name, make in flat.MAKERS.items():
        run = Run(make, use_orig_params, **options)
        run.train(4)
        flat.train_alone(run.twin, run.twin_optimizer, 4)
        flat.assert_same_weights(run.weights(), run.twin, name)
        assert run.optimizer.backends_in_use == ("cpu",)


@either_form
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "nested"),
        (3, "nested"),
        (3, "one-unit"),
        (3, "frozen"),
        (2, "gradients-only"),
        (2, "unsharded"),
        (4, "hybrid"),
    ],
)
def test_fsdp_takes_the_step_of_one_process(ranks, layout, use_orig_params):
    run_on_ranks(ranks, check_every_rule, use_orig_params=use_orig_params, layout=layout)


@either_form
@on_ranks(3)
def test_the_torch_backend_takes_it_too(use_orig_params):
    run = Run(partial(flat.MAKERS["LARCAdamW"], backend="torch"), use_orig_params)
    run.train(3)
    flat.train_alone(run.twin, run.twin_optimizer, 3)
    flat.assert_same_weights(run.weights(), run.twin, "torch")


@either_form
@on_ranks(3)
def test_an_overflow_on_one_rank_skips_on_all(use_orig_params):
    run = Run(partial(flat.MAKERS["LARCAdamW"], skip_nonfinite=True), use_orig_params)
    run.train(1)
    before = run.weights()
    run.model(flat.batch(0)).backward()
    if dist.get_rank() == 1:
        max(run.model.parameters(), key=torch.numel).grad[0] = torch.nan
    run.optimizer.step()
    assert_identical(run.weights(), before)


@either_form
@pytest.mark.parametrize("full_state_dict", [False, True])
@on_ranks(3)
def test_a_resumed_run_equals_the_unbroken_one(use_orig_params, full_state_dict):
    options = checkpoints.StateDictOptions(full_state_dict=full_state_dict)
    for name in ("LARCAdamW", "lamb", "lars", "larc-rmsprop"):
        unbroken = Run(flat.MAKERS[name], use_orig_params)
        unbroken.train(2)
        run, logs = unbroken, [flat.Rows(), flat.Rows()]
        for first in (2, 4):  # a resumed run must be able to save, too
            weights, state = checkpoints.get_state_dict(run.model, run.optimizer, options=options)
            scheduler, run = run.scheduler, Run(flat.MAKERS[name], use_orig_params)
            checkpoints.set_state_dict(
                run.model,
                run.optimizer,
                model_state_dict=weights,
                optim_state_dict=copy.deepcopy(state) if full_state_dict else state,
                options=options,
            )
            run.scheduler.load_state_dict(scheduler.state_dict())
            for each, log in zip((run, unbroken), logs, strict=True):
                with layerwise.NormMonitor(each.optimizer, log, every=2):
                    each.train(2, first)
        assert_identical(run.weights(), unbroken.weights())
        assert logs[0] == logs[1]


@either_form
@pytest.mark.parametrize("name", ["LARCAdamW", "lars", "larc-rmsprop"])
@on_ranks(3)
def test_the_monitor_logs_the_true_layers(name, use_orig_params):
    run = Run(flat.MAKERS[name], use_orig_params, frozen=["norm"])
    rows, expected = flat.Rows(), flat.Rows()
    with layerwise.NormMonitor(run.optimizer, rows, every=2):
        run.train(4)
    with layerwise.NormMonitor(run.twin_optimizer, expected, every=2, model=run.twin):
        flat.train_alone(run.twin, run.twin_optimizer, 4)
    flat.assert_same_log(rows, expected)


@either_form
@on_ranks(3)
def test_without_the_call_every_rank_refuses_and_the_call_then_mends_it(use_orig_params):
    for name, make in flat.MAKERS.items():
        run = Run(make, use_orig_params, finds=False)
        before = run.weights()
        with pytest.raises(ValueError, match="find_shards"):
            run.train(1)
        assert_identical(run.weights(), before)
        layerwise.find_shards(run.optimizer, run.model)
        run.train(2)
        flat.train_alone(run.twin, run.twin_optimizer, 2)
        flat.assert_same_weights(run.weights(), run.twin, name)


@on_ranks(2)
def test_what_pieces_cannot_do_is_refused():
    with pytest.raises(ValueError, match="Adafactor needs whole tensors"):
        Run(lambda params: layerwise.LARC(torch.optim.Adafactor(params)), True)
    with pytest.raises(ValueError, match="compact moments"):
        Run(partial(layerwise.LARCAdamW, moments="bfloat16"), False).train(1)
    with pytest.raises(ValueError, match="more than once"):
        Run(partial(layerwise.LARCAdamW, process_group=dist.group.WORLD), False).train(1)
    run = Run(layerwise.LAMB, False, finds=False)
    with pytest.raises(ValueError, match="outermost module"):
        layerwise.find_shards(run.optimizer, run.model.experts)
    with pytest.raises(ValueError, match="use_orig_params=True"):
        layerwise.param_groups(run.model, 0.1)
    with pytest.raises(TypeError, match="one of layerwise's"):
        layerwise.find_shards(torch.optim.SGD(run.model.parameters()), run.model)


CUTS = {"embed.weight": 0, "experts.stack": 0, "experts.gate": 1, "mix.weight": 1, "mix.bias": 0}


def share_of(name, tensor):
    if name not in CUTS:
        return tensor.clone()
    return tensor.tensor_split(dist.get_world_size(), CUTS[name])[dist.get_rank()].clone()


def marked_like(twin):
    """As Megatron marks them. The shares are unequal, and the gradients come from the twin."""
    net = copy.deepcopy(twin)
    for name, param in net.named_parameters():
        param.data = share_of(name, param.data)
        param.tensor_model_parallel, param.partition_dim = name in CUTS, CUTS.get(name, -1)
    return net


def give_shares(net, twin, step):
    twin.zero_grad()
    twin(flat.batch(step, whole=True)).backward()
    for name, param in net.named_parameters():
        param.grad = share_of(name, twin.get_parameter(name).grad)


def marked_optimizer(make, net):
    optimizer = make(layerwise.param_groups(net, 0.1))
    layerwise.find_shards(optimizer, net, dist.group.WORLD)
    return optimizer


@on_ranks(3)
def test_marked_shards_take_the_step_of_one_process():
    for rule, make in flat.MAKERS.items():
        twin = flat.two_nets()[1]
        net = marked_like(twin)
        optimizers = [marked_optimizer(make, net), make(layerwise.param_groups(twin, 0.1))]
        logs = [flat.Rows(), flat.Rows()]
        monitors = list(map(partial(layerwise.NormMonitor, every=3), optimizers, logs))
        for step in range(3):
            give_shares(net, twin, step)
            for optimizer in optimizers:
                optimizer.step()
        for monitor in monitors:
            monitor.close()
        expected = [share_of(name, param.detach()) for name, param in twin.named_parameters()]
        torch.testing.assert_close(list(net.parameters()), expected, rtol=0, atol=2e-5, msg=rule)
        if rule != "clipped-adamw":  # it has no ratios, and so does not split stacks
            flat.assert_same_log(*logs)


@pytest.mark.parametrize("rule", ["LARCAdamW", "lamb", "larc-rmsprop"])
@on_ranks(3)
def test_marked_shards_skip_together_and_resume_to_the_same_bits(rule):
    make, twin = partial(flat.MAKERS[rule], skip_nonfinite=True), flat.two_nets()[1]

    def train(optimizer, net, steps):
        for step in steps:
            give_shares(net, twin, step)
            optimizer.step()

    net = marked_like(twin)
    train(optimizer := marked_optimizer(make, net), net, range(2))
    resumed_net = marked_like(twin)
    resumed_net.load_state_dict(net.state_dict())
    resumed = marked_optimizer(make, resumed_net)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    if dist.get_rank() == 1:
        net.mix.weight.grad[0, 0] = torch.nan
    optimizer.step()  # the resumed run does not take this one
    train(optimizer, net, range(2, 4))
    train(resumed, resumed_net, range(2, 4))
    assert_identical(resumed_net.state_dict(), net.state_dict())


@on_ranks(2)
def test_marked_shards_need_the_call_and_their_group():
    net = marked_like(flat.two_nets()[0])
    optimizer = layerwise.LARCAdamW(net.parameters())
    for param in net.parameters():
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"tensor_model_parallel.*find_shards"):
        optimizer.step()
    with pytest.raises(ValueError, match="as process_group"):
        layerwise.find_shards(optimizer, net)


@on_ranks(2, pool="lightning")
def test_lightnings_fsdp_strategy():
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import FSDPStrategy

    class OnTheCpu(FSDPStrategy):
        """Lightning refuses its own class without a GPU."""

        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

    class Module(lightning.LightningModule):
        def training_step(self, tokens):
            return self.net(tokens)

        def configure_optimizers(self):
            optimizer = make(self.parameters())
            layerwise.find_shards(optimizer, self.trainer.model)
            schedule = {"scheduler": flat.schedule(optimizer), "interval": "step"}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", TORCHELASTIC_RUN_ID="test")
    make, module = flat.MAKERS["LARCAdamW"], Module()
    module.net, twin = flat.two_nets()
    strategy = OnTheCpu(cluster_environment=TorchElasticEnvironment())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_steps=3, **quiet
    )
    trainer.fit(module, map(flat.batch, range(3)))
    flat.train_alone(twin, make(twin.parameters()), 3)
    with FullyShardedDataParallel.summon_full_params(trainer.model, writeback=False):
        weights = {name: param.detach().clone() for name, param in module.net.named_parameters()}
    flat.assert_same_weights(weights, twin, "Lightning")
