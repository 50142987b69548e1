"""Which of torchrun's processes this is, and how it talks to the others."""

from __future__ import annotations

import os
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
DEVICE = torch.device("cuda", LOCAL_RANK) if torch.cuda.is_available() else torch.device("cpu")

# What srun and mpirun tell each of their tasks. A batch script has SLURM_NTASKS, but runs once.
TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

T = TypeVar("T")


def check_launcher() -> None:
    is_one_of_several = any(int(os.environ.get(name, 1)) > 1 for name in TASK_COUNTS)
    is_later_task = int(os.environ.get("SLURM_PROCID", 0)) > 0
    if (is_one_of_several or is_later_task) and "WORLD_SIZE" not in os.environ:
        raise SystemExit(
            "error: srun or mpirun started several tasks, and each would train alone as rank 0. "
            "Start one torchrun on each node, or set WORLD_SIZE=1 if they are separate runs"
        )


def total(values: Tensor) -> list[Any]:
    """Sums over the ranks, in place."""
    if COUNT > 1:
        dist.all_reduce(values)
    return values.tolist()


def highest(*values: int) -> list[int]:
    """Each value's maximum over the ranks. No rank returns until all have called it."""
    if COUNT == 1:
        return list(values)
    tensor = torch.tensor(values, device=DEVICE)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def gather(value: T) -> list[T]:
    values = [value] * COUNT
    if COUNT > 1:
        dist.all_gather_object(values, value)
    return values


def settle() -> None:
    """gloo's threads enter Python just after a collective, to release its tensors.

    If Python exits at that moment, it aborts. Under 3.11.7, a worker that is forked then hangs.
    """
    if COUNT > 1:
        time.sleep(0.1)


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(message)
