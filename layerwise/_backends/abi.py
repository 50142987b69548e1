"""NumPy mirrors of the records in kernels/. A test checks every offset against the compiler's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .interface import Controls, Pass, Rule

POINTER = "u8"
STREAMS = ("weight", "remainder", "gradient", "first", "second", "output")
DTYPE_CODES = {None: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.int16: 4}


def record(**fields: Any) -> np.dtype[np.void]:
    """A dtype with the padding that a C++ compiler gives a struct."""
    return np.dtype(list(fields.items()), align=True)


RULE = record(
    lr_pointer=POINTER,
    lr="f4",
    weight_decay="f4",
    momentum="f4",
    gradient_share="f4",
    beta2="f4",
    square_share="f4",
    log_beta1="f4",
    log_beta2="f4",
    eps="f4",
    trust_coefficient="f4",
    trust_eps="f4",
    trust_low="f4",
    trust_high="f4",
    measure="u1",
    decay="u1",
    eps_placement="u1",
    clip="?",
    maximize="?",
    nesterov="?",
    lr_in_momentum="?",
    bare_at_zero="?",
)

TENSOR = record(
    data=(POINTER, len(STREAMS)),
    step=POINTER,
    size="i8",
    first_chunk="i4",
    chunk_count="i4",
    group="i4",
    format=("u1", len(STREAMS)),
)

STEP = record(
    tensors=POINTER,
    partials=POINTER,
    sums=POINTER,
    ratios=POINTER,
    gradient_total=POINTER,
    loss_scale=POINTER,
    found_inf=POINTER,
    max_grad_norm="f8",
    tensor_count="i4",
    passes="i4",
    guarded="?",
    skip_nonfinite="?",
    observe="?",
)

CPU_LAUNCH = record(
    step=STEP,
    rules=POINTER,
    gradients=POINTER,
    by_size=POINTER,
    chunk_size="i4",
    threads="i4",
    family="i4",
    portable="?",
)

ROW_LAUNCH = record(
    step=STEP,
    rule=RULE,
    table=TENSOR,
    rows=POINTER,
    order=POINTER,
    merged=POINTER,
    sums=POINTER,
    count="i8",
    height="i8",
)

CPU_ROW_LAUNCH = record(rows=ROW_LAUNCH, threads="i4", family="i4", portable="?")

ITEM = record(tensor="i4", chunk="i4", **{"pass": "i4"})


def cuda_launch(payload_words: int) -> np.dtype[np.void]:
    return record(
        step=STEP,
        items=POINTER,
        counters=POINTER,
        uploaded=POINTER,
        item_count="u4",
        payload=("u8", payload_words),
    )


def cuda_upload(payload_words: int) -> np.dtype[np.void]:
    return record(destination=POINTER, count="i4", payload=("u8", payload_words))


_FLOAT32_MAX = float(np.finfo(np.float32).max)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def tensor_fields(
    streams: Sequence[Tensor | None], step: Tensor | None, size: int, group: int
) -> tuple[Any, ...]:
    """One row of `TENSOR`, without its chunks."""
    dtypes = [DTYPE_CODES[None if stream is None else stream.dtype] for stream in streams]
    return list(map(address, streams)), address(step), size, 0, 0, group, dtypes


def step_fields(
    pointers: Sequence[int], tensor_count: int, passes: Sequence[Pass], controls: Controls
) -> tuple[Any, ...]:
    """One row of `STEP`."""
    return (
        *pointers,
        controls.max_grad_norm or 0.0,
        tensor_count,
        sum(1 << pass_ for pass_ in passes),
        controls.guarded,
        controls.skip_nonfinite,
        controls.observe,
    )


def rule_fields(rule: Rule, lr_pointer: int) -> tuple[float, ...]:
    """One row of `RULE`."""
    trust = rule.trust
    corrected = rule.bias_correction
    return (
        lr_pointer,
        0.0 if isinstance(rule.lr, Tensor) else rule.lr,
        rule.weight_decay,
        rule.momentum,
        1 - rule.dampening,
        rule.beta2,
        1 - rule.beta2,
        math.log(rule.momentum) if corrected and rule.momentum else -math.inf,
        math.log(rule.beta2) if corrected and rule.beta2 else -math.inf,
        rule.eps,
        min(trust.coefficient, _FLOAT32_MAX),
        trust.eps,
        trust.bounds[0],
        trust.bounds[1] if trust.bounds[1] <= _FLOAT32_MAX else math.inf,
        trust.measure,
        rule.decay,
        rule.eps_placement,
        trust.clip,
        rule.maximize,
        rule.nesterov,
        rule.lr_in_momentum,
        trust.bare_at_zero,
    )
