"""LAMB under FSDP2, with a norm monitor and a distributed checkpoint.

    torchrun --nproc-per-node 2 examples/fsdp2.py --out build/fsdp2

Run it again with more `--steps`, on any number of ranks, and it resumes.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import layerwise


def checkpoint_of(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/fsdp2"))
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(32, 1))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    # Made after sharding. Its norms and its clip cover whole layers, with nothing more to set up.
    optimizer = layerwise.LAMB(layerwise.param_groups(model, 0.01), lr=0.02, max_grad_norm=1.0)

    start, folder = 0, args.out / "checkpoint"
    if folder.exists():
        saved = checkpoint_of(model, optimizer, start)
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        start = saved["step"]

    with layerwise.NormMonitor(optimizer, args.out / "norms.jsonl", every=10, start_step=start):
        for step in range(start + 1, args.steps + 1):
            torch.manual_seed(step * ranks + dist.get_rank())
            inputs = torch.randn(256, 32, device=device)
            loss = nn.functional.mse_loss(model(inputs), inputs[:, :2].prod(1, keepdim=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 and dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.4f}")

    dcp.save(checkpoint_of(model, optimizer, max(start, args.steps)), checkpoint_id=folder)
    dist.destroy_process_group()
    # gloo's threads outlive that call. One that frees a tensor while Python exits aborts the job.
    time.sleep(0.5)


if __name__ == "__main__":
    main()
