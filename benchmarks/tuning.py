"""Sweeps the CUDA kernel's chunk size, blocks per multiprocessor and lag.

Run as a module with a chunk size and a count of blocks, it only compiles that setting.
"""

from __future__ import annotations

import gc
import itertools
import math
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from layerwise._backends import selection
from layerwise._backends.cuda import CudaBackend

from . import measure
from .contenders import OURS
from .models import MAIN_MODELS, make_params
from .results_file import Row, describe

CHUNKS = (4096, 8192, 16384, 32768)
BLOCKS_PER_SM = (2, 3, 4)
LAGS = (0.1, 0.25, 0.5, 1.0, 2.0)
OPTIMIZER = OURS["layerwise LAMB"]  # it always takes two passes, so the lag between them counts


def tuning(args: Namespace) -> Iterator[Row]:
    """The CUDA kernel alone, replayed as a graph, for each setting. The last row is the best."""
    builds, lags = list(itertools.product(CHUNKS, BLOCKS_PER_SM)), LAGS
    if args.tiny:
        builds = [(_default_backend().tuning.chunk, blocks) for blocks in BLOCKS_PER_SM[:2]]
        lags = LAGS[:2]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        errors = dict(zip(builds, pool.map(_compile_in_a_process, builds), strict=True))

    models = {name: make_params(args.sizes.model(name), args.device) for name in MAIN_MODELS}
    rows = []
    for (chunk, blocks_per_sm), lag in itertools.product(builds, lags):
        setting = {"chunk": chunk, "blocks_per_sm": blocks_per_sm, "lag": lag}
        error = errors[chunk, blocks_per_sm]
        rows.append(setting | ({"error": error} if error else _times(setting, models, args)))
        yield rows[-1]

    if timed := [row for row in rows if "error" not in row]:
        best = min(timed, key=lambda row: math.prod(row[f"{name}_ms"] for name in models))
        yield {**best, "best": True}
    if len(timed) < len(rows):
        raise RuntimeError(f"{len(rows) - len(timed)} of {len(rows)} settings failed")


def _default_backend() -> CudaBackend:
    backend = selection.fused_backend(torch.device("cuda", torch.cuda.current_device()))
    if isinstance(backend, str):
        raise RuntimeError(f"there is no CUDA kernel to tune, because {backend}")
    return backend


def _kernel_with(**setting: Any) -> AbstractContextManager[object]:
    default = _default_backend()
    backend = CudaBackend(default.gpu, replace(default.tuning, **setting))
    return mock.patch.object(selection, "fused_backend", return_value=backend)


def _compile_in_a_process(build: tuple[int, int]) -> str | None:
    """Fills CuPy's disk cache, and returns the error if any. Threads would share NVRTC's locks."""
    command = [sys.executable, "-m", __name__, *map(str, build)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if result.returncode == 0:
        return None
    print(result.stderr, file=sys.stderr)
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"


def _times(setting: Row, models: dict[str, list[torch.Tensor]], args: Namespace) -> Row:
    try:
        with _kernel_with(**setting):
            return {f"{name}_ms": _replay_ms(params, args) for name, params in models.items()}
    except Exception as error:  # the other settings may still work
        return {"error": describe(error)}
    finally:
        gc.collect()  # each optimizer holds up to a gigabyte of state


def _replay_ms(params: list[torch.Tensor], args: Namespace) -> float:
    optimizer = OPTIMIZER.make(params)
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    timing = measure.interleave({"replay": graph.replay}, args.device, args.rounds)["replay"]
    return timing.kernel_ms or timing.ms


if __name__ == "__main__":
    with _kernel_with(chunk=int(sys.argv[1]), blocks_per_sm=int(sys.argv[2])):
        OPTIMIZER.make(make_params([(8,)], torch.device("cuda"))).step()
