"""Run as a module, with a sanitizer preloaded: steps the emulated kernel, whole and then damaged.

Prints JSON that maps "intact" and each FILE:LINE given to the sanitizer's or emulator's complaint.
"""

import json
import os
import re
import sys
import tempfile
import traceback

import torch

from layerwise._backends import selection
from layerwise._step import checks
from tests.support.cases import CASES, make_params, train
from tests.support.gpu_workload import exercise
from tests.support.oracle import Oracle

from . import SMALL, emulated_backend


def train_and_check():
    for name, size, max_grad_norm in [
        ("lamb", 3 * SMALL.chunk + 1, None),
        ("lamb", 3 * SMALL.chunk + 1, 1.0),
        ("larc-adamw", 8192, None),  # large enough to guess whether it will be clipped
    ]:
        params = make_params([(size,), (0,), (5,), (SMALL.chunk,)])
        optimizer = CASES[name].make(params, max_grad_norm=max_grad_norm, backend="fused")
        follower = Oracle(CASES[name].rule, optimizer, max_grad_norm)
        train(optimizer, follower, steps=2)
        follower.check()


def complaint_about(function):
    """Calls it in a child process, which the first report ends."""
    with tempfile.TemporaryFile("w+") as log:
        if not (child := os.fork()):
            os.dup2(log.fileno(), sys.stderr.fileno())
            try:
                function()
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        _, status = os.waitpid(child, 0)
        log.seek(0)
        text = log.read()
    found = re.search(r"SUMMARY.*|runtime error.*|\w+Error.*", text)
    return found[0] if found else f"status {status}: {text}" if status else None


def main(sanitizer, *omissions):
    torch.set_num_threads(1)
    backend = emulated_backend(sanitizer=sanitizer)
    selection.fused_backend = lambda device: backend
    CASES["lamb"].make(make_params())  # imports what every child would otherwise import again

    def intact():
        checks._check_rows = lambda gradient: None  # as on a GPU, bad indices reach the kernel
        train_and_check()
        exercise("cpu", SMALL.chunk)

    def damaged(site):
        file, line = site.split(":")
        backend.gpu.omit(file, int(line))
        train_and_check()

    results = {"intact": complaint_about(intact)}
    results.update({site: complaint_about(lambda site=site: damaged(site)) for site in omissions})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
