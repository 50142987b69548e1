"""The host code that both kernels share: the table of layers, and copies of awkward layouts."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._layers import layout
from .._rules.compact import BLOCK_SIZE
from .._rules.rule import Rule
from .._rules.settings import Pass, Sum, scalar_on
from . import abi
from .executor import Executor, Inputs, Phase, Slot

FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Packed(NamedTuple):
    """A kernel walks all the tensors of a slot in one order. The others go through a copy."""

    rows: bytes  # of `abi.LAYER`
    gradient_copy: Tensor | None
    weight_copy: Tensor | None


def _pack(slot: Slot) -> Packed:
    weight, remainder, first, second, output = slot.streams
    weight_copy = None
    if not layout.is_laid_out(weight, slot.strides):
        weight_copy = layout.empty_beside(weight, weight.dtype, slot.strides)
    streams = weight if weight_copy is None else weight_copy, remainder, None, first, second, output
    rows = np.array([abi.layer_fields(streams, slot.step, weight.device)], abi.LAYER)
    rows["format"][0, abi.STREAMS.index("gradient")] = abi.DTYPE_CODES[slot.gradient_dtype]
    rows = rows.repeat(len(slot.pieces))
    rows["offset"], rows["size"], *_ = zip(*slot.pieces, strict=True)
    rows["whole_size"], rows["floor"], rows["ceiling"] = zip(*slot.extents, strict=True)
    rows["group"] = slot.group
    rows["counts_step"][0], rows["seed"] = slot.counts_steps, slot.seed or 0
    for moment, exponents in enumerate(slot.exponents):
        blocks = -(-rows["size"] // BLOCK_SIZE)
        start = abi.address(exponents, weight.device)
        rows["exponents"][:, moment] = start + np.cumsum(blocks) - blocks
    gradient_copy = None
    if slot.stages_gradient:
        gradient_copy = layout.empty_beside(weight, slot.gradient_dtype, slot.strides)
    return Packed(rows.tobytes(), gradient_copy, weight_copy)


class Launch(NamedTuple):
    """The arguments of one step's launches."""

    settings: NDArray[np.void]
    pointers: tuple[int, ...]  # those that `abi.STEP` starts with
    scalars: list[Tensor]  # that the kernel points at, and so must stay alive


class FusedExecutor(Executor):
    """Its table is never edited. A repair makes a new one, from the rows that the slots keep."""

    def __init__(
        self, rule: Rule, slots: Sequence[Slot], indices: Sequence[int], chunk_size: int
    ) -> None:
        super().__init__(rule, slots, indices)
        for slot in slots:
            slot.packed = slot.packed or _pack(slot)
        self._copying = [
            (position, slot.packed)
            for position, slot in enumerate(slots)
            if slot.stages_gradient or slot.packed.weight_copy is not None
        ]
        self.table = np.frombuffer(bytearray().join([s.packed.rows for s in slots]), abi.LAYER)
        chunk_counts = np.maximum(-(-self.table["size"] // chunk_size), 1)
        self.table["chunk_count"] = chunk_counts
        self.table["first_chunk"] = np.cumsum(chunk_counts) - chunk_counts
        self.table["parameter"] = np.arange(len(slots)).repeat(self.layer_counts)
        self.gradient_addresses = np.zeros(len(slots), np.uint64)
        partials = self.sums.new_empty(int(chunk_counts.sum()), len(Sum))
        self.stepped = torch.zeros(len(partials), dtype=torch.bool, device=self.device)
        table = self.to_device(self.table)
        self._buffers = (table, partials, self.stepped, self.sums, self.ratios, self.gradient_total)
        self._pointers = tuple(abi.address(buffer, self.device) for buffer in self._buffers)
        self._launch: Launch | None = None
        self._groups = {slot.group for slot in slots}
        self._pointing = np.empty(0, abi.SETTINGS)  # kept, so that its address stays the same

    def prepare(self, inputs: Inputs, phases: Sequence[Phase]) -> Launch:
        inputs.addresses.take(self.indices, out=self.gradient_addresses, mode="clip")
        for position, packed in self._copying:
            if (gradient := inputs.gradients[self.indices[position]]) is None:
                continue
            if packed.gradient_copy is not None:
                self.gradient_addresses[position] = packed.gradient_copy.copy_(gradient).data_ptr()
            if packed.weight_copy is not None:
                packed.weight_copy.copy_(self.slots[position].weight)

        settings, controls = inputs.packed_settings, inputs.controls
        if inputs.tensor_settings or controls.has_scaler:
            self._launch = self._launch_with_scalars(inputs)
        elif self._launch is None or self._launch.settings is not settings:
            self._launch = Launch(settings, (*self._pointers, 0, 0), [])
        return self._launch

    def _launch_with_scalars(self, inputs: Inputs) -> Launch:
        """The kernel reads these from tensors, so it gets settings that point at them."""
        if len(self._pointing) != len(inputs.packed_settings):
            self._pointing = inputs.packed_settings.copy()
        settings, controls, scalars = self._pointing, inputs.controls, list[Tensor]()
        settings.view(np.uint8)[:] = inputs.packed_settings.view(np.uint8)
        for group in self._groups.intersection(inputs.tensor_settings):
            for field, tensor in inputs.tensor_settings[group].items():
                settings[field][group] = self._scalar_address(tensor, scalars)
        loss_scale = self._scalar_address(controls.loss_scale, scalars)
        found_inf = self._scalar_address(controls.found_inf, scalars)
        return Launch(settings, (*self._pointers, loss_scale, found_inf), scalars)

    def run(self, passes: Phase, inputs: Inputs, prepared: Launch) -> None:
        step = abi.step_fields(prepared.pointers, len(self.table), passes, inputs.controls)
        self.launch(step, prepared.settings, passes, inputs)
        for position, packed in self._copying if Pass.APPLY in passes else ():
            has_gradient = inputs.gradients[self.indices[position]] is not None
            if has_gradient and packed.weight_copy is not None:
                self.slots[position].weight.copy_(packed.weight_copy)

    def _scalar_address(self, scalar: Tensor | None, kept: list[Tensor]) -> int:
        if scalar is None:
            return 0
        if scalar.device != self.device or scalar.dtype is not torch.float32:
            scalar = self.move_scalar(scalar)
        kept.append(scalar)
        return abi.address(scalar, self.device)

    def move_scalar(self, scalar: Tensor) -> Tensor:
        return scalar_on(scalar, self.device)

    def to_device(self, table: NDArray[Any]) -> Tensor:
        return torch.from_numpy(table.view(np.uint8))

    @abstractmethod
    def launch(
        self, step: tuple[Any, ...], settings: NDArray[np.void], passes: Phase, inputs: Inputs
    ) -> None:
        """Runs the kernel. `step` is a row of `abi.STEP`."""
