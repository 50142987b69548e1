"""An overflow on one rank skips the step on all."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from layerwise import LossScaler
from tests.support.cases import CASES

from . import layouts
from .layouts import backward, every_layout, two_nets
from .ranks import on_ranks
from .twins import STOCK, assert_matches, make


def spoil_one_rank(model, name):
    gradient = next(p for n, p in model.named_parameters() if n.endswith(name)).grad
    if dist.get_rank() == 1:
        (gradient.to_local() if isinstance(gradient, DTensor) else gradient).view(-1)[0] = torch.inf


@every_layout
@on_ranks()
def test_ranks_skip_together(layout):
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
