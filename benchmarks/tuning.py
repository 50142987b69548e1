"""Sweeps the CUDA kernel's chunk size, blocks per multiprocessor and lag."""

from __future__ import annotations

import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import torch

from layerwise._backends import selection
from layerwise._backends.cuda import CudaBackend, Tuning
from layerwise._backends.gpu import Gpu

from . import measure
from .contenders import OURS
from .models import MODELS, make_params
from .steps import Row

CHUNKS = (4096, 8192, 16384, 32768)
BLOCKS_PER_SM = (2, 3, 4)
LAGS = (0.5, 1.0, 2.0)


def tuning(args: Namespace) -> Iterator[Row]:
    """The CUDA kernel alone, replayed as a graph, for each setting. The best comes first."""
    gpu = Gpu(torch.cuda.current_device())
    models = {name: make_params(MODELS[name](), args.device) for name in ("resnet50", "gpt2")}
    rows = []
    for chunk, blocks_per_sm in itertools.product(CHUNKS, BLOCKS_PER_SM):
        backend = CudaBackend(gpu, Tuning(chunk=chunk, blocks_per_sm=blocks_per_sm))
        for lag in LAGS:
            backend.tuning = replace(backend.tuning, lag=lag)  # needs no new compilation
            with mock.patch.object(selection, "fused_backend", return_value=backend):
                times = {f"{name}_ms": _replay_ms(params, args) for name, params in models.items()}
            rows.append({"chunk": chunk, "blocks_per_sm": blocks_per_sm, "lag": lag, **times})
    rows.sort(key=lambda row: math.prod(row[f"{name}_ms"] for name in models))
    for rank, row in enumerate(rows):
        yield {**row, "best": rank == 0}


def _replay_ms(params: list[torch.Tensor], args: Namespace) -> float:
    optimizer = OURS["layerwise LARC(AdamW)"].make(params)
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return measure.interleave({"replay": graph.replay}, args.device, args.rounds)["replay"].ms
