"""Notices which groups and which parameters have changed since the last step.

A fingerprint holds all that a slot assumes: which objects are the weight and its state, where their
elements lie, and how the gradient is laid out. The extension takes and compares those of ordinary
tensors, as bytes. The others, and all of them if there is no extension, are tuples made here.
"""

import ctypes
from collections.abc import Callable, Collection
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _options as options
from .._backends import abi
from .._backends.cpu import native
from .._layers import dtensor, layout
from .._layers.params import PLACE_KEY, State
from .._options import Group
from .._rules import history
from .._rules.history import HISTORY_KEY
from .._rules.rule import Rule
from .._rules.settings import Pass, Settings

_GETTERS = ("data_ptr", "storage_size", "storage_offset", "dim", "sizes", "strides", "dtype")


def _torch_record() -> bytes | None:
    """The `Torch` of kernels/python/tensors.h, if this torch has all that goes in it."""
    library, probe = ctypes.CDLL(torch._C.__file__), torch.empty(0, device="cpu")
    names = [f"aoti_torch_get_{name}" for name in (*_GETTERS, "device_type", "device_index")]
    # Where a tensor object points to its body differs between versions, so look for the pointer.
    words = list((ctypes.c_uint64 * 4).from_address(id(probe) + object.__basicsize__))
    if probe._cdata not in words or not all(hasattr(library, name) for name in names):
        return None
    functions = [ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in names]
    offset = object.__basicsize__ + 8 * words.index(probe._cdata)
    objects = map(id, (Tensor, torch.nn.Parameter, torch.strided))
    return np.array([*functions, offset, *objects], np.uint64).tobytes()


TORCH_RECORD = None if native is None else _torch_record()


class Sources(NamedTuple):
    """Where to find the tensors of each parameter."""

    keys: tuple[str, ...]
    state: State
    params: list[Tensor]
    gradients: list[Tensor | None] | None


def scan(
    sources: Sources, fingerprints: list[object], addresses: bytearray
) -> tuple[list[Tensor | None], list[Tensor], list[int]]:
    """Returns the gradients, the parameters that have one, and the indices that Python must check.

    It also writes the address of each gradient whose parameter matches its fingerprint.
    """
    if TORCH_RECORD is not None and isinstance(sources.state, dict):
        arguments = (TORCH_RECORD, dtensor.dtensor_type(), *sources)
        return native.scan(arguments, fingerprints, addresses)
    np.frombuffer(addresses, np.uint64).fill(abi.NO_GRADIENT)
    gradients = sources.gradients or [param.grad for param in sources.params]
    stepped = [p for p, g in zip(sources.params, gradients, strict=True) if g is not None]
    unmatched = [i for i, g in enumerate(gradients) if g is not None or fingerprints[i]]
    return gradients, stepped, unmatched


def take(sources: Sources, index: int, gradient: Tensor | None) -> object:
    """With no gradient, it covers only the weight and its state."""
    if TORCH_RECORD is not None and isinstance(sources.state, dict) and gradient is not None:
        alone = (sources.keys, sources.state, [sources.params[index]], [gradient])
        arguments = (TORCH_RECORD, dtensor.dtensor_type(), *alone)
        if fingerprint := native.fingerprint(arguments, gradient.element_size()):
            return fingerprint
    return _take_in_python(sources, index, gradient)


def matches(sources: Sources, index: int, gradient: Tensor | None, expected: object) -> bool:
    """For the parameters that `scan` leaves to Python. With no gradient, that part is ignored."""
    if not isinstance(expected, tuple):
        return False
    taken = _take_in_python(sources, index, gradient)
    return taken == expected[: len(taken)]


def _take_in_python(sources: Sources, index: int, gradient: Tensor | None) -> tuple[object, ...]:
    param = sources.params[index]
    state = sources.state.get(param) or {}
    held = (param, *map(state.get, sources.keys))
    if gradient is None:
        return (*map(_place, held),)
    is_usable = not layout.has_own_memory(gradient) or layout.is_backed(gradient)
    return (*map(_place, held), _layout(gradient), is_usable, gradient._is_zerotensor())


def _layout(tensor: Tensor) -> object:
    strides = tensor.stride() if tensor.layout is torch.strided else tensor.layout
    return type(tensor), tensor.device, tensor.dtype, tensor.shape, strides, tensor.is_neg()


def _place(value: Any) -> object:
    if not isinstance(value, Tensor):
        return id(value)
    shard = dtensor.local(value)
    if not layout.has_own_memory(shard):
        return id(value), id(shard), _layout(shard)
    return id(value), id(shard), _layout(shard), shard.data_ptr(), shard.untyped_storage().nbytes()


OnEdit = Callable[[list[Group]], None]  # is given the edited groups, before they are read
_PARAM_KEYS = ("params", "param_names", PLACE_KEY)
_NOT_OPTIONS = (*_PARAM_KEYS, HISTORY_KEY)
_IMMUTABLE = (float, int, str, np.generic, Settings)


class GroupCache:
    """The settings of each group, which are read again only when the group has been edited.

    `is_reshaped` is set by any edit that a table's layout depends on. The table clears it.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._resize(0)

    def _resize(self, count: int) -> None:
        self.is_reshaped = True
        self.settings = [Settings(0.0)] * count
        self.packed = np.zeros(count, abi.SETTINGS)
        self._packed_rates, self._packed_peaks = self.packed["lr"], self.packed["peak_lr"]
        self.tensor_settings: dict[int, dict[str, Tensor]] = {}
        self.gradient_passes = [Pass.APPLY] * count  # that take the norms, if no survey does
        self.params: list[list[Tensor]] = [[]] * count
        self.slot_options: list[object] = [None] * count  # the settings that a slot is built from
        # Edits show against these. A group with a list or a tensor among its options, which could
        # be edited in place, has no copy, and so is read at every step.
        self._copies: list[Group | None] = [None] * count

    def refresh(
        self, groups: list[Group], read: Callable[[Group], Settings], on_edit: OnEdit | None
    ) -> None:
        if len(groups) != len(self._copies):
            self._resize(len(groups))
        if not (edited := self._edited(groups)):
            return
        if on_edit is not None:
            on_edit([groups[number] for number in edited])
        for number in edited:
            self._follow_schedule(number, groups[number])
        for number in self._edited(groups):  # those that had other edits
            group, self._copies[number] = groups[number], None
            if not _are_same(group["params"], self.params[number]):
                self.is_reshaped, self.params[number] = True, list(group["params"])
            self._store(number, read(group))
            if all(_is_immutable(group[key]) for key in group if key not in _NOT_OPTIONS):
                self._copies[number] = dict(group)

    def _edited(self, groups: list[Group]) -> list[int]:
        if native is not None and isinstance(groups, list):
            return native.edited_groups(groups, self._copies, self.params)
        are_unedited = map(_is_unedited, groups, self._copies, self.params)
        return [number for number, is_unedited in enumerate(are_unedited) if not is_unedited]

    def _follow_schedule(self, number: int, group: Group) -> None:
        """Puts a new rate and its peak in the settings and the copy, so they count as no edit."""
        copy, settings, lr = self._copies[number], self.settings[number], group.get("lr")
        if copy is None or type(lr) is not float or settings.lr is not copy.get("lr"):
            return  # a survey, for one, ignores the rate
        self._copies[number] = None  # in case of an error or an interrupt
        copy["lr"] = self._packed_rates[number] = options.non_negative("lr", lr)
        settings = Settings(lr, *settings[1:])
        if history.only_peak_differs(group, copy):
            copy[HISTORY_KEY] = group[HISTORY_KEY]
        if type(known := settings.trust.peak_lr) is float:
            peak = history.of(copy)["peak_lr"]
            if lr < peak != known:  # a step goes by the peak only once the rate has left it
                self._packed_peaks[number] = peak
                settings = settings._replace(trust=settings.trust._replace(peak_lr=peak))
        if PLACE_KEY in group:  # a part of a group is made anew for each step
            copy.update((key, group[key]) for key in _PARAM_KEYS)
        self.settings[number], self._copies[number] = settings, copy

    def _store(self, number: int, settings: Settings) -> None:
        slot_options = (
            self._rule.moments_kept(settings),
            bool(settings.weight_decay),
            settings.trust.measure,
            settings.trust.is_scheduled,
            settings.trust.zero_starts,
            settings.rowwise,
            settings.split,
            settings.moments,
        )
        if slot_options != self.slot_options[number]:
            self.is_reshaped, self.slot_options[number] = True, slot_options
        self.settings[number], self.packed[number] = settings, abi.settings_fields(settings)
        ratio_pass = settings.trust.ratio_pass
        self.gradient_passes[number] = Pass.APPLY if ratio_pass is None else ratio_pass
        self.tensor_settings.pop(number, None)
        if tensors := abi.tensor_settings(settings):
            self.tensor_settings[number] = tensors


def _is_unedited(group: Group, copy: Group | None, params: list[Tensor]) -> bool:
    """As in kernels/python/scan.h."""
    if copy is None or list(group) != list(copy):
        return False
    return _are_same(group.values(), copy.values()) and _are_same(group["params"], params)


def _are_same(these: Collection[object], those: Collection[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, _IMMUTABLE)
