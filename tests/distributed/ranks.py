"""Runs the body of a test on several gloo processes, on loopback.

Starting ranks is slow, so they are kept from one test to the next. After a failure they may be
stuck in a collective, so they are replaced.
"""

import functools
import importlib
import os
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.processes import LOOPBACK, ROOT

PATIENCE = 300  # seconds of silence after which the ranks are taken to hang


class Ranks:
    def __init__(self, count):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "output")
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = Pipe()
            arguments = map(str, (rank, count, self.folder.name, theirs.fileno()))
            with theirs, self.log.open("a") as log:
                process = subprocess.Popen(
                    [sys.executable, "-X", "faulthandler", "-m", __name__, *arguments],
                    cwd=ROOT,
                    env={**os.environ, **LOOPBACK},
                    pass_fds=[theirs.fileno()],
                    stdout=log,
                    stderr=log,
                )
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, function, arguments):
        """Returns the first failure on any rank, or None once all have finished."""
        self.log.write_text("")
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        busy = list(self.pipes)
        while busy:
            ready = wait(busy, PATIENCE)
            if not ready:
                return f"ranks {list(map(self.pipes.index, busy))} hang"
            for pipe in ready:
                rank = self.pipes.index(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = f"exit status {self.processes[rank].wait()}"
                if failure:
                    return f"rank {rank}: {failure}"
                busy.remove(pipe)
        return None

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self.folder.cleanup()


_idle = {}  # by their number and pool


def run_on_ranks(count, function, pool="shared", **arguments):
    """Calls a module-level function on every rank, and fails if it raises on any.

    Tests of a library that patches torch name a pool of their own, which no others run on.
    """
    ranks = _idle.pop((count, pool), None) or Ranks(count)
    try:
        if failure := ranks.run(function, arguments):
            pytest.fail(f"{failure}\n{ranks.log.read_text()}", pytrace=False)
    except BaseException:
        ranks.stop()
        raise
    _idle[count, pool] = ranks


def stop_all_ranks():
    while _idle:
        _idle.popitem()[1].stop()


def on_ranks(count=None, pool="shared"):
    """Decorates a test whose arguments can be pickled. By default its `layout` gives the count."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_on_ranks(count or arguments["layout"].ranks, body, pool, **arguments)

        return test

    return decorate


def serve(rank, count, folder, pipe):
    store = dist.FileStore(f"{folder}/store", count)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)
    while True:
        module, name, arguments = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            getattr(function, "__wrapped__", function)(**arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Connection(int(sys.argv[4])))
