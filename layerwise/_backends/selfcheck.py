"""A tiny step on a newly compiled kernel, compared with plain torch on the CPU.

A fault of the compiler, the driver or an unfamiliar card then stops a run before it spoils it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .interface import Controls, Decay, Executor, Family, Measure, Pass, Rule, Slot, Trust
from .plain import PLAIN
from .precision import REMAINDER_DTYPES, join_weight

MakeExecutor = Callable[[Family, Sequence[Slot], Sequence[Tensor]], Executor]

_MEASURES = {
    Family.SGD: (Measure.GRADIENT, Measure.JOINT, Measure.UPDATE),
    Family.ADAM: (Measure.UPDATE, Measure.GRADIENT, Measure.NONE),
    Family.RESCALE_GRADIENT: (Measure.GRADIENT, Measure.NONE),
    Family.RESCALE_UPDATE: (Measure.UPDATE, Measure.NONE),
}


def check_against_torch(
    make: MakeExecutor, family: Family, device: torch.device, chunk: int, *, rowwise: bool = False
) -> None:
    def plain(family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> Executor:
        return PLAIN.rowwise(family, slots) if rowwise else PLAIN.dense(family, slots, gradients)

    actual = _trial(make, family, device, chunk, rowwise)
    expected = _trial(plain, family, torch.device("cpu"), chunk, rowwise)
    for got, wanted in zip(actual, expected, strict=True):
        # Results stored in 16 bits may round the other way.
        tolerance = max(1e-5, 2 * torch.finfo(wanted.dtype).eps) * wanted.abs().max()
        if not (got.cpu() - wanted).abs().max() <= tolerance:
            raise RuntimeError(
                f"layerwise's CUDA kernel failed its self-check on {device}: its results differ "
                'from plain torch. No weight was changed. Pass backend="torch" to go on, and '
                "please report this with the output of `python -m layerwise`"
            )


def _trial(
    make: MakeExecutor, family: Family, device: torch.device, chunk: int, rowwise: bool
) -> list[Tensor]:
    """Steps twice, with and without the global clip, and returns all that the steps wrote."""
    generator = torch.Generator().manual_seed(0)  # the user's random state is left alone

    def random(size: int, dtype: torch.dtype) -> Tensor:
        shape = (3, size % 200 + 1) if rowwise else (size,)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(device, dtype)

    decay = Decay.DECOUPLED if family is Family.ADAM else Decay.COUPLED
    rules = [
        Rule(
            lr=0.1,
            weight_decay=0.1,
            decay=Decay.COUPLED if measure is Measure.GRADIENT else decay,
            trust=Trust(measure, coefficient=0.5),
            momentum=0.9,
            dampening=0.9,
            beta2=0.99,
            eps=1e-3,
        )
        for measure in _MEASURES[family]
    ]
    shapes = [(2 * chunk + 5, torch.float32), (chunk + 1, torch.float32), (7, torch.float32)]
    shapes += [(chunk + 3, dtype) for dtype in REMAINDER_DTYPES]
    slots = [
        _slot(family, random(size, dtype), index % len(rules))
        for index, (size, dtype) in enumerate(shapes)
    ]
    gradients = [random(size, dtype) for size, dtype in shapes]
    if rowwise:
        # As an embedding makes them. In some versions of torch the sparse constructor warns.
        rows = torch.tensor([2, 0, 2], device=device)
        as_rows = torch.ops.aten.embedding_sparse_backward
        gradients = [as_rows(values, rows, len(values), -1, False) for values in gradients]
    executor = make(family, slots, gradients)
    clip = None if family is Family.RESCALE_UPDATE else 1.0
    for controls in (Controls(), Controls(max_grad_norm=clip)):
        executor.run(tuple(Pass), rules, gradients, controls)

    written = [join_weight(slot.weight, slot.remainder) for slot in slots if slot.step is not None]
    for slot in slots:
        streams = (slot.weight, slot.step, slot.first, slot.second, slot.output)
        written += [stream for stream in streams if stream is not None]
    return written


def _slot(family: Family, weight: Tensor, group: int) -> Slot:
    slot = Slot(weight, group)
    if family is Family.RESCALE_GRADIENT:
        slot.output = torch.zeros_like(weight)
    if family in (Family.SGD, Family.ADAM):
        slot.step = weight.new_zeros((), dtype=torch.float32)
        slot.first = torch.zeros_like(weight, dtype=torch.float32)
        if weight.dtype in REMAINDER_DTYPES:
            slot.remainder = torch.zeros_like(weight, dtype=REMAINDER_DTYPES[weight.dtype])
    if family is Family.ADAM:
        slot.second = torch.zeros_like(weight, dtype=torch.float32)
    return slot
