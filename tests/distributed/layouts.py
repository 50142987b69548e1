"""One small model, and the ways of spreading it over ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    """`stem` shards unevenly, and `head` leaves all but one rank with nothing."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(3, 7)
        self.norm = nn.LayerNorm(7)
        self.up = nn.Linear(7, 12)
        self.down = nn.Linear(12, 7)
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        return self.head(self.down(self.up(self.norm(self.stem(x))).tanh()))


def two_nets(dtype=torch.float32):
    torch.manual_seed(0)
    net = Net().to(dtype)
    return net, copy.deepcopy(net)


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def backward(model, step, share=(0, 1)):
    """On one of several equal shares of a batch."""
    generator = torch.Generator().manual_seed(step)
    batch = torch.randn(8, 4, 4, generator=generator).to(next(model.parameters()).dtype)
    batch = batch.chunk(share[1])[share[0]]
    model.zero_grad()
    (model(batch[..., :3]) - batch[..., 3:]).square().mean().backward()


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


TENSOR_PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}


def layout_for(ranks):
    """A layout returns the model, its share of the batch, and how many axes split its tensors."""

    def decorate(layout):
        layout.ranks = ranks
        return layout

    return decorate


@layout_for(ranks=2)
def ddp(net):
    model = DistributedDataParallel(net, gradient_as_bucket_view=True)
    return model, (dist.get_rank(), dist.get_world_size()), 0


@layout_for(ranks=2)
def fsdp2(net):
    return fully_shard(net, mesh=line()), (dist.get_rank(), dist.get_world_size()), 1


@layout_for(ranks=2)
def tensor_parallel(net):
    return parallelize_module(net, line(), TENSOR_PLAN), (0, 1), 1


@layout_for(ranks=2)
def sequence_parallel(net):
    mesh = line()
    plan = {
        **TENSOR_PLAN,
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
    }
    parallelize_module(net, mesh, plan)
    split = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
    hooks = net.norm._forward_pre_hooks
    parallelize_module(net.norm, mesh, split)
    hooks.move_to_end(next(reversed(hooks)), last=False)
    return net, (0, 1), 1


@layout_for(ranks=4)
def hsdp(net):
    return fully_shard(net, mesh=grid()), (dist.get_rank(), 4), 1


@layout_for(ranks=4)
def fsdp2_with_tensor_parallel(net):
    mesh = grid()
    parallelize_module(net, mesh["inner"], TENSOR_PLAN)
    return fully_shard(net, mesh=mesh["outer"]), (mesh["outer"].get_local_rank(), 2), 2


LAYOUTS = [ddp, fsdp2, tensor_parallel, sequence_parallel, hsdp, fsdp2_with_tensor_parallel]
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
