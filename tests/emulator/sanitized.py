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
from layerwise._engine import checks

from ..cases import CASES, make_params, train
from ..oracle import Oracle
from . import SMALL, emulated_backend


def exercise(names, dtypes=(torch.float32,)):
    for name in names:
        for max_grad_norm in (None, 1.0):
            shapes = [(3 * SMALL.chunk + 1,), (0,), (5,), (SMALL.chunk,)]
            params = [p for dtype in dtypes for p in make_params(shapes, dtype=dtype)]
            params.append(torch.randn(SMALL.chunk + 2)[1:].requires_grad_())  # misaligned
            optimizer = CASES[name].make(params, max_grad_norm=max_grad_norm, backend="fused")
            follower = Oracle(CASES[name].rule, optimizer, max_grad_norm)
            train(optimizer, follower, steps=2)
            if len(dtypes) == 1:
                follower.check()


def exercise_rows():
    checks._check_rows = lambda gradient: None  # as on a GPU, where bad indices reach the kernel
    for name in ("lars", "lamb"):
        for dtype in (torch.float32, torch.bfloat16):
            (table,) = make_params([(6, 131)], dtype=dtype)
            rows, values = torch.tensor([[5, 0, 6, 5, -1, 2]]), torch.randn(6, 131, dtype=dtype)
            table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)
            group = {"params": [table], "rowwise": True}
            CASES[name].make([group], max_grad_norm=1.0, backend="fused").step()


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
        exercise(CASES)
        exercise_rows()
        exercise(CASES, (torch.bfloat16, torch.float16))

    def damaged(site):
        file, line = site.split(":")
        backend.gpu.omit(file, int(line))
        exercise(["lamb"])

    results = {"intact": complaint_about(intact)}
    results.update({site: complaint_about(lambda site=site: damaged(site)) for site in omissions})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
