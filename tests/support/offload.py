"""A stand-in for FSDP2's CPU offload, which needs no card.

There the shards are on the CPU while their mesh says "cuda". Here it says "meta", so whatever
follows the mesh and not the shard loses its memory. It needs a process of its own,
with a process group of one rank.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import DTensor, Shard


def offloaded(values):
    """A DTensor with a copy of the values as its shard."""
    # DTensor's cost model asks for the number of cards, which "meta" cannot give.
    _mesh_resources.num_devices_per_host = lambda device_type: 1
    mesh = DeviceMesh.from_group(dist.group.WORLD, "meta")
    spec = DTensor.from_local(values.detach().to("meta"), mesh, [Shard(0)])._spec
    return DTensor(values.detach().clone(), spec, requires_grad=False)


def offloaded_params(params):
    return [torch.nn.Parameter(offloaded(param)) for param in params]


def shard(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor
