"""Each scenario runs on every rank, beside an unsharded twin that sees the whole batch."""

import contextlib
import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import layerwise
from layerwise import LARS, LossScaler, NormMonitor
from layerwise._backends import selection
from tests.support.cases import CASES, FUSED_CASES, Case, assert_identical, own
from tests.support.emulator import emulated_backend
from tests.support.logs import Log

from . import layouts
from .layouts import LAYOUTS, backward, two_nets, whole

RULES = {
    **CASES,
    "lars-joint": own(LARS, None, lr=0.5, trust_coefficient=0.1, denominator="joint"),
}
STOCK = Case(lambda groups, **_: torch.optim.SGD(groups, lr=0.1), None)


def make(case, model, **options):
    return case.make(layerwise.param_groups(model, 0.1), **options)


def assert_matches(model, twin):
    # The gradients are summed in another order, and Adam's first steps magnify that.
    actual = [whole(param) for param in model.parameters()]
    torch.testing.assert_close(actual, list(twin.parameters()), rtol=0, atol=2e-5)


def assert_same_on_all_ranks(values):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, values)
    assert_identical(everyones, [values] * len(everyones))


def spoil_one_rank(model, name):
    gradient = next(p for n, p in model.named_parameters() if n.endswith(name)).grad
    if dist.get_rank() == 1:
        (gradient.to_local() if isinstance(gradient, DTensor) else gradient).view(-1)[0] = torch.inf


def matches_one_process(layout, backend, scratch):
    emulation = mock.patch.object(selection, "fused_backend", return_value=emulated_backend())
    for case in RULES.values():
        for max_grad_norm in (None, 0.3):
            net, twin_net = two_nets()
            model, share, _ = layout(net)
            option = "torch" if backend == "torch" else "fused"
            optimizer = make(case, model, max_grad_norm=max_grad_norm, backend=option)
            twin = make(case, twin_net, max_grad_norm=max_grad_norm)
            for step in range(3):
                backward(model, step, share)
                with emulation if backend == "cuda" else contextlib.nullcontext():
                    optimizer.step()
                backward(twin_net, step)
                twin.step()
            assert optimizer.backends_in_use == (backend,)
            assert_matches(model, twin_net)
            assert_same_on_all_ranks([whole(param) for param in model.parameters()])


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(cls, DTensor) for cls in types):
            return NotImplemented  # comes back as operations on local tensors
        self.count += "c10d" in function.namespace and "wait" not in function.name()
        return function(*args, **(kwargs or {}))


def counts_collectives(layout, scratch):
    # The phases whose sums must travel, without and with a global clip.
    phases = {"adamw": (0, 1), "lamb": (1, 2), "larc-adamw": (1, 2), "lars-joint": (1, 2)}
    phases |= {"lars": (1, 1), "larc-sgd": (1, 1), "larc-rmsprop": (1, 2)}
    model, share, axes = layout(two_nets()[0])
    backward(model, 0, share)
    partial_sums = layout is layouts.sequence_parallel  # all of them in one more
    for name, counts in phases.items():
        for max_grad_norm, count in zip((None, 1.0), counts, strict=True):
            if name == "larc-rmsprop" and partial_sums:
                continue  # RMSprop reduces those itself
            optimizer = make(RULES[name], model, max_grad_norm=max_grad_norm)
            with Collectives() as collectives:
                optimizer.step()
            assert collectives.count == axes * count + partial_sums, (name, max_grad_norm)


def skips_together(layout, scratch):
    spoiled = {layouts.tensor_parallel: ["up.weight", "head.weight"]}.get(layout, ["up.weight"])
    for case in (*CASES.values(), STOCK):
        net, twin_net = two_nets()
        model, share, _ = layout(net)
        optimizer, twin, scaler = make(case, model), make(case, twin_net), LossScaler(1.0)
        for name in spoiled:
            if layout in (layouts.ddp, layouts.hsdp):  # replicas agree only through backward
                factor = torch.inf if dist.get_rank() == 1 else 1.0
                with model.register_forward_hook(lambda _, __, output, f=factor: f * output):
                    backward(model, 0, share)
            else:
                backward(model, 0, share)
                spoil_one_rank(model, name)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 0.5 ** len(spoiled)
        backward(model, 1, share)
        for param in model.parameters():
            param.grad.mul_(scaler.get_scale())
        scaler.step(optimizer)
        backward(twin_net, 1)
        twin.step()
        assert_matches(model, twin_net)


def monitors(layout, scratch):
    for case in (*CASES.values(), STOCK):
        net, twin_net = two_nets()
        model, share, _ = layout(net)
        compare_logs(make(case, model), model, share, make(case, twin_net), twin_net)


def compare_logs(optimizer, model, share, twin, twin_net):
    logs = []
    for stepped, net, net_share in [(optimizer, model, share), (twin, twin_net, (0, 1))]:
        inner = getattr(net, "module", net)
        with NormMonitor(stepped, log := Log(), every=1, model=inner):
            backward(net, 0, net_share)
            inner.up.bias.grad = None
            stepped.step()
        logs.append(log)
    assert [list(log) for log in logs] == [[1] * (dist.get_rank() == 0)] * 2
    if dist.get_rank() == 0:
        assert logs[0][1] == pytest.approx(logs[1][1], rel=1e-4)


def zero(scratch):
    for case in RULES.values():
        net, twin_net = two_nets()
        model, share, _ = layouts.ddp(net)
        guards = {"max_grad_norm": 0.3, "skip_nonfinite": True}
        factory = partial(case.make, process_group=dist.group.WORLD, **guards)
        optimizer = ZeroRedundancyOptimizer(layerwise.param_groups(model, 0.1), factory)
        twin = make(case, twin_net, **guards)
        assert copy.deepcopy(optimizer.optim)._options.process_group is None
        compare_logs(optimizer, model, share, twin, twin_net)
        for step, kept in enumerate([None, "head.weight", None], start=1):
            backward(model, step, share)
            backward(twin_net, step)
            for one in (net, twin_net):  # then one rank has nothing to step
                for name, param in one.named_parameters():
                    param.grad = param.grad if kept in (None, name) else None
            optimizer.step()
            twin.step()
        backward(model, 9, share)
        if dist.get_rank() == 1:
            optimizer.optim.param_groups[0]["params"][0].grad.fill_(torch.inf)
        optimizer.step()
        assert_matches(model, twin_net)


def checkpoint_cases():
    for name, case in CASES.items():
        for dtype in [torch.float32, *[torch.bfloat16] * (name in FUSED_CASES)]:
            yield f"{name}-{dtype}", case, dtype


def give_shared_gradients(model, step):
    """The same values however the model is split, so that runs can be compared exactly."""
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        gradient = torch.randn(param.shape, generator=generator).to(param.dtype)
        if isinstance(param, DTensor):
            mesh = param.device_mesh
            gradient = torch.distributed.tensor.distribute_tensor(gradient, mesh, param.placements)
        param.grad = gradient


def step_through(model, optimizer, steps):
    for step in steps:
        give_shared_gradients(model, step)
        optimizer.step()
        optimizer.zero_grad()


def resumed(case, model, folder):
    optimizer = make(case, model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step_through(model, optimizer, (2, 3))
    return [whole(param) for param in model.parameters()]


def saves_and_resumes(layout, scratch):
    for name, case, dtype in checkpoint_cases():
        net, fresh = two_nets(dtype)
        model = layout(net)[0]
        optimizer = make(case, model)
        step_through(model, optimizer, (0, 1))
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=scratch / name)
        step_through(model, optimizer, (2, 3))
        expected = [whole(param) for param in model.parameters()]
        assert_identical(resumed(case, layout(fresh)[0], scratch / name), expected)
        if dist.get_rank() == 0:
            torch.save(expected, scratch / f"{name}.pt")
    dist.barrier()


def check_resumes_elsewhere(layout, saved):
    for name, case, dtype in checkpoint_cases():
        model = layout(two_nets(dtype)[0])[0]
        expected = torch.load(saved / f"{name}.pt")
        torch.testing.assert_close(resumed(case, model, saved / name), expected)


def resumes_from_four_ranks(scratch):
    check_resumes_elsewhere(layouts.fsdp2, scratch.parent.parent / "4" / SAVED_ON_FOUR)


def loads_an_unsharded_checkpoint(scratch):
    net, twin_net = two_nets(torch.bfloat16)
    twin = make(CASES["lamb"], twin_net)
    step_through(twin_net, twin, (0, 1))
    net.load_state_dict(twin_net.state_dict())
    optimizer = make(CASES["lamb"], layouts.fsdp2(net)[0])
    optimizer.load_state_dict(twin.state_dict())
    step_through(net, optimizer, (2,))
    step_through(twin_net, twin, (2,))
    torch.testing.assert_close([whole(p) for p in net.parameters()], list(twin_net.parameters()))


def gathers_a_full_checkpoint(scratch):
    full = StateDictOptions(full_state_dict=True)
    models = [layouts.fsdp2(net)[0] for net in two_nets(torch.bfloat16)]
    optimizers = [make(CASES["lamb"], model) for model in models]
    step_through(models[0], optimizers[0], (0, 1))
    weights, state = get_state_dict(models[0], optimizers[0], options=full)
    set_state_dict(
        models[1], optimizers[1], model_state_dict=weights, optim_state_dict=state, options=full
    )
    for model, optimizer in zip(models, optimizers, strict=True):
        step_through(model, optimizer, (2, 3))
    assert_identical(*([whole(param) for param in model.parameters()] for model in models))


def refuses_fsdp1(scratch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(
            two_nets()[0], device_id=cpu, use_orig_params=use_orig_params
        )
        for name in ("lamb", "larc-sgd", "larc-rmsprop"):
            with pytest.raises(ValueError, match="fully_shard"):
                CASES[name].make(model.parameters())


def steps_in_backward(scratch):
    with pytest.raises(ValueError, match="not yet reduced across ranks"):
        layerwise.step_in_backward(make(CASES["lamb"], layouts.ddp(two_nets()[0])[0]))
    weights = []
    for early in (False, True):
        model, share, _ = layouts.fsdp2(two_nets()[0])
        optimizer = make(CASES["lamb"], model)
        if early:
            layerwise.step_in_backward(optimizer)
        for step in range(3):
            backward(model, step, share)
            assert (model.up.weight.grad is None) == early
            optimizer.step()
        weights.append([whole(param) for param in model.parameters()])
    assert_identical(*weights)


SAVED_ON_FOUR = "fsdp2_with_tensor_parallel-saves_and_resumes"


def scenarios(world_size):
    found = {}
    for layout in LAYOUTS[world_size]:
        tests = [counts_collectives, skips_together, monitors]
        tests += [saves_and_resumes] * layout.__name__.startswith("fsdp2")
        found |= {f"{layout.__name__}-{test.__name__}": partial(test, layout) for test in tests}
        for backend in ("cpu", "torch", "cuda") if layout is layouts.fsdp2 else ("cpu",):
            found[f"{layout.__name__}-matches-{backend}"] = partial(
                matches_one_process, layout, backend
            )
    if world_size == 2:
        others = (
            zero,
            resumes_from_four_ranks,
            loads_an_unsharded_checkpoint,
            gathers_a_full_checkpoint,
            refuses_fsdp1,
            steps_in_backward,
        )
        found |= {scenario.__name__: scenario for scenario in others}
    return found
