"""Runs the recipe as a cluster's job: a process for each rank, which a signal may reach.

The ranks are forked from a server that has imported torch, which would take each of them seconds.
"""

import multiprocessing
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.support.processes import LOOPBACK

from .models import add_models
from .runs import arguments, imagenet, ranks

PATIENCE = 240  # seconds, after which a rank that hangs is ended


def launch(folder, options="", out="run", count=1, prepare=None, status=0):
    """Each rank calls `prepare` first, and must exit with `status`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    store = folder.parent / "store"
    store.unlink(missing_ok=True)
    outputs = [folder.parent / f"rank{rank}.txt" for rank in range(count)]
    argv = arguments(folder, out, options)
    processes = [
        context.Process(target=run_rank, args=(rank, count, store, output, argv, prepare))
        for rank, output in enumerate(outputs)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    statuses = [process.exitcode for process in processes]
    assert statuses == [status] * count, "\n".join(output.read_text() for output in outputs)
    return folder.parent / out


def run_rank(rank, count, store, output, argv, prepare):
    os.setsid()  # as under torchrun, a rank and its workers are a process group of their own
    signal.alarm(PATIENCE)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(LOOPBACK)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    add_models(pytest.MonkeyPatch())
    ranks.RANK, ranks.COUNT, ranks.DEVICE = rank, count, torch.device("cpu")
    dist.init_process_group = partial(
        dist.init_process_group, init_method=store.as_uri(), rank=rank, world_size=count
    )
    if prepare:
        prepare()
    imagenet.main(argv)


def signal_in_step(step, number, only_rank=None):
    """Sends it to the rank and its loader's workers, in the middle of that step, counted from 1."""
    learning_rate = imagenet.learning_rate

    def signal_and_learning_rate(recipe, steps_done, steps_per_epoch):
        if steps_done + 1 == step and only_rank in (None, ranks.RANK):
            os.killpg(os.getpid(), number)
        return learning_rate(recipe, steps_done, steps_per_epoch)

    imagenet.learning_rate = signal_and_learning_rate


def signal_as_workers_start(number):
    """Sends it from the worker, just after torch has given that its own handler for SIGTERM."""
    handling = torch.utils.data._utils.signal_handling
    set_handlers, group = handling._set_worker_signal_handlers, os.getpid()

    def set_handlers_and_signal():
        set_handlers()
        os.killpg(group, number)

    handling._set_worker_signal_handlers = set_handlers_and_signal


def note_reductions(path):
    """Rank 0 appends a character to the file for each all-reduce of gradients."""
    wrap = imagenet.DistributedDataParallel

    def note_and_reduce(group, bucket):
        if ranks.RANK == 0:
            with path.open("a") as file:
                file.write(".")
        return allreduce_hook(group, bucket)

    def wrap_with_hook(model):
        network = wrap(model)
        network.register_comm_hook(None, note_and_reduce)
        return network

    imagenet.DistributedDataParallel = wrap_with_hook
