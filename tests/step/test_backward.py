"""step_in_backward."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerwise
from layerwise import LAMB, LARC, LARS, LossScaler, NormMonitor, step_in_backward
from tests.support.cases import assert_identical, every_case, every_fused_case, make_params
from tests.support.saving import through_a_file


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.last.weight = self.first.weight

    def forward(self, x, use_rare=True):
        x = self.first(x).tanh()
        return self.last(self.rare(x) if use_rare else x).square().mean()


def two_runs(case, backend):
    net = Net().to(backend.device)
    nets = (net, copy.deepcopy(net))
    return nets, [case.make(layerwise.param_groups(n, 0.1), backend=backend.option) for n in nets]


def assert_same(nets):
    assert_identical(*(list(net.parameters()) for net in nets))


@every_case
def test_it_equals_an_ordinary_step_with_ties_schedules_and_accumulation(case, backend):
    (net, twin), optimizers = two_runs(case, backend)
    handle = step_in_backward(optimizers[0])
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]
    for step in range(4):
        if step == 2:
            checkpoint = through_a_file(optimizers[0].state_dict())
            optimizers[0].state.clear()
            optimizers[0].load_state_dict(checkpoint)
        x, y = torch.randn(2, 5, 4, device=backend.device)
        with handle.paused():
            net(x).backward()
        net(y, use_rare=step % 2).backward()
        assert all(param.grad is None for param in net.parameters())

        twin.zero_grad()
        twin(x).backward()
        twin(y, use_rare=step % 2).backward()
        optimizers[1].step()
        for scheduler in schedulers:
            scheduler.step()  # a warning about the order of calls would fail the test
    assert_same((net, twin))
    assert optimizers[0].state[net.first.weight]["step"] == 4


def test_a_gradient_is_freed_before_the_next_layers_is_made():
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(4)))
    alive = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    step_in_backward(LAMB(model.parameters()))
    gc.collect()  # the handle has been dropped
    model(torch.ones(3)).sum().backward()
    assert alive == [1] * 4


def test_activation_checkpoints_with_a_shared_layer():
    layer = nn.Linear(3, 3)
    twin = copy.deepcopy(layer)
    step_in_backward(LAMB(layer.parameters()))

    def backward(net, use_reentrant):
        hidden = checkpoint(net, torch.ones(3, requires_grad=True), use_reentrant=use_reentrant)
        checkpoint(net, hidden, use_reentrant=use_reentrant).sum().backward()

    for net in (layer, twin):
        backward(net, use_reentrant=False)
    LAMB(twin.parameters()).step()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        backward(layer, use_reentrant=True)
    assert_same((layer, twin))


def test_scaled_gradients_never_pass_for_real_ones():
    (param,) = make_params([(3,)])
    expected = param.detach() - 1
    optimizer, scaler = LARS([{"params": [param], "adapt": False}], lr=1.0), LossScaler()
    handle = step_in_backward(optimizer, scaler=scaler)
    with handle.paused():
        scaler.scale(param.sum()).backward()
    optimizer.step()
    assert_identical(param.detach(), expected)
    with pytest.raises(ValueError, match="pass this scaler"):
        LossScaler().step(optimizer)


def test_sparse_gradients_under_sgd_and_reordered_groups():
    net = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
    twin = copy.deepcopy(net)
    optimizers = [
        LARC(
            torch.optim.SGD(
                [{"params": n[i].parameters(), "lr": i + 0.5} for i in (0, 1)], momentum=0.9
            )
        )
        for n in (net, twin)
    ]
    step_in_backward(optimizers[0])
    for _ in range(3):
        for model, optimizer in zip((net, twin), optimizers, strict=True):
            optimizer.param_groups.reverse()
            model(torch.tensor([1, 1, 4])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(list(net.parameters()), list(twin.parameters()))


@every_case
def test_only_the_tensor_that_overflows_is_skipped(case, backend):
    (net, twin), (optimizer, ordinary) = two_runs(case, backend)
    scaler = LossScaler(256.0)
    step_in_backward(optimizer, scaler=scaler)
    for spoiled in (True, False):
        x = torch.randn(5, 4, device=backend.device)
        with net.rare.weight.register_hook(lambda g, s=spoiled: g * torch.inf if s else g):
            scaler.scale(net(x)).backward()
        scaler.update()
        twin.zero_grad()
        twin(x).backward()
        if spoiled:
            twin.rare.weight.grad = None
        ordinary.step()
        assert scaler.get_scale() == 128
        assert_same((net, twin))


@every_fused_case
def test_rowwise_tables(case, backend):
    table = nn.Embedding(9, 4, sparse=True).to(backend.device)
    twin = copy.deepcopy(table)
    optimizers = [
        case.make([{"params": [t.weight], "rowwise": True}], backend=backend.option)
        for t in (table, twin)
    ]
    step_in_backward(optimizers[0])
    for rows in ([1, 1, 2], [2, 7]):
        twin.zero_grad()
        for layer in (table, twin):
            layer(torch.tensor(rows, device=backend.device)).square().sum().backward()
        optimizers[1].step()
    assert_same((table, twin))


@pytest.mark.parametrize("make", [LAMB, lambda params: LARC(torch.optim.AdamW(params))])
def test_thawed_and_added_parameters_step_until_the_handle_is_removed(make):
    params = make_params()
    optimizer = make([params[0], params[1].requires_grad_(False)])
    handle = step_in_backward(optimizer)
    assert not params[1].requires_grad
    params[1].requires_grad_()
    optimizer.add_param_group({"params": params[2:]})
    for _ in range(2):
        sum(param.sum() for param in params).backward()
        handle.remove()
    assert [optimizer.state[param]["step"] for param in params] == [1] * 3
    assert all(param.grad is not None for param in params)


def test_what_cannot_be_right_is_refused_with_the_reason():
    class Custom(torch.optim.SGD):
        pass

    for name in ("max_grad_norm", "skip_nonfinite", "fused_unscale"):
        with pytest.raises(ValueError, match=f"{name} cannot work in backward"):
            step_in_backward(LAMB(make_params(), **{name: 1}))
    for cls in (torch.optim.LBFGS, Custom):
        with pytest.raises(ValueError, match="one at a time"):
            step_in_backward(LARC(cls(make_params())))
    with pytest.raises(TypeError, match="optimizer must be"):
        step_in_backward(torch.optim.SGD(make_params()))

    wrapper = LARC(LAMB(make_params()))
    with pytest.raises(ValueError, match="wrapped in a LARC"):
        step_in_backward(wrapper.optim)
    with pytest.raises(ValueError, match="lazy"):
        step_in_backward(LAMB(nn.LazyLinear(2).parameters()))

    optimizer = LAMB(make_params())
    with pytest.raises(TypeError, match="LossScaler"):
        step_in_backward(optimizer, scaler=torch.amp.GradScaler("cpu"))
    with NormMonitor(optimizer, print), pytest.raises(ValueError, match="NormMonitor"):
        step_in_backward(optimizer)
    step_in_backward(optimizer)
    with pytest.raises(ValueError, match="already"):
        step_in_backward(optimizer)
    with pytest.raises(ValueError, match="steps in backward"):
        NormMonitor(optimizer, print)
