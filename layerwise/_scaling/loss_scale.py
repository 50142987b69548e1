"""The scale itself, and how it moves. All is in place, so that a CUDA graph can replay it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _options as options
from .._checkpoint import undo
from .._rules.settings import moved
from .gradients import LargestElement
from .limits import MAX_SCALE, PATIENCE, valid_scale, warn_of_stuck_scale
from .statistics import FRESH, Statistics

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


class LossScale:
    """Steps and backward hooks report to it, and `adapt` acts on all that they have reported."""

    def __init__(self, value: float, floor: float, *, dynamic: bool, policy: str) -> None:
        self.value = torch.tensor(value, dtype=torch.float32, device="cpu")
        self.floor, self.dynamic, self.policy = floor, dynamic, policy
        self._statistics = Statistics() if policy == "statistics" else None
        self._good_steps = torch.zeros_like(self.value, dtype=torch.int32)
        self._stuck_steps = self._stuck_steps_on_host = torch.zeros_like(self._good_steps)
        self._has_warned = False
        self._overflows: list[Tensor] = []
        self._largest = LargestElement()

    def set_growth_factor(self, factor: float) -> None:
        if not 1 < options.number("growth_factor", factor) < torch.inf:
            raise ValueError(f"growth_factor must be greater than 1, not {factor}")
        self.growth_factor = float(factor)

    def set_backoff_factor(self, factor: float) -> None:
        if not 0 < options.number("backoff_factor", factor) < 1:
            raise ValueError(f"backoff_factor must be between 0 and 1, not {factor}")
        self.backoff_factor = float(factor)

    def set_growth_interval(self, interval: int) -> None:
        self.growth_interval = options.count("growth_interval", interval, least=1)

    def configure(self, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        self.set_growth_factor(growth_factor)
        self.set_backoff_factor(backoff_factor)
        self.set_growth_interval(growth_interval)

    def on(self, device: torch.device) -> Tensor:
        """The value there. The state moves for good to the first accelerator that asks."""
        if self.value.is_cpu and device.type != "cpu":
            self.value = moved(self.value, device)
            self._good_steps = moved(self._good_steps, device)
            self._stuck_steps = moved(self._stuck_steps, device)
            if self._statistics is not None:
                self._statistics.values = moved(self._statistics.values, device)
            if device.type == "cuda":
                self._stuck_steps_on_host = self._stuck_steps_on_host.pin_memory()
        return moved(self.value, device)

    def report_overflow(self, overflowed: Tensor) -> None:
        self._overflows.append(overflowed)

    def report_gradients(self, params: Sequence[Tensor], group: ProcessGroup | None) -> None:
        """They must still be scaled. Only the statistics policy reads them."""
        if self._statistics is not None:
            self._largest.include(params, group)

    def set(self, value: float | Tensor) -> None:
        if not isinstance(value, Tensor):
            self.value.fill_(max(valid_scale("new_scale", value), self.floor))
        elif value.numel() != 1:
            raise ValueError(f"a tensor new_scale must have one element, not {value.numel()}")
        else:
            self.value.copy_(value.reshape(())).clamp_(min=self.floor)
        if self._statistics is not None:  # the user has overruled past overflows
            self._statistics.ceiling.clamp_(min=self.value)
        self._end_step()

    def adapt(self) -> None:
        if not self._overflows:
            raise RuntimeError("update() follows step(), and there has been none since the last")
        value, statistics = self.value, self._statistics
        overflowed = torch.stack([moved(each, value.device) for each in self._overflows]).any()
        is_stuck = overflowed & (value <= self.floor) if self.dynamic else overflowed
        self._stuck_steps.add_(1).mul_(is_stuck)
        if statistics is not None:
            self._back_off_or_grow(statistics.ceiling, overflowed)
            chosen = statistics.choose(value, self._largest.result(value.device), overflowed)
            value.copy_(chosen.clamp(max=MAX_SCALE).clamp(min=self.floor))
        elif self.dynamic:
            self._back_off_or_grow(value, overflowed)
        self._end_step()

    def _back_off_or_grow(self, bound: Tensor, overflowed: Tensor) -> None:
        """GradScaler's search. It moves the scale itself, or the ceiling above a chosen scale."""
        good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        is_due, grown = good_steps >= self.growth_interval, bound * self.growth_factor
        kept = torch.where(is_due & (grown <= MAX_SCALE), grown, bound)
        backed_off = (self.value * self.backoff_factor).clamp(min=self.floor)
        bound.copy_(torch.where(overflowed, backed_off, kept))
        self._good_steps.copy_(torch.where(is_due, 0, good_steps))

    def _end_step(self) -> None:
        self._overflows, self._largest = [], LargestElement()
        if self._stuck_steps.is_cuda:  # it arrives in time for some later update
            self._stuck_steps_on_host.copy_(self._stuck_steps, non_blocking=True)

    def warn_if_stuck(self) -> None:
        had_warned, self._has_warned = self._has_warned, int(self._stuck_steps_on_host) >= PATIENCE
        if self._has_warned and not had_warned:
            warn_of_stuck_scale()

    def read(self) -> float:
        """This waits for the device."""
        self._stuck_steps_on_host.copy_(self._stuck_steps)
        self.warn_if_stuck()
        return float(self.value)

    def state_dict(self) -> dict[str, Any]:
        settings = {key: getattr(self, key) for key in SETTINGS}
        saved = {"scale": self.read(), **settings, "_growth_tracker": int(self._good_steps)}
        if self._statistics is not None:
            saved["statistics"] = self._statistics.state_dict()
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if missing := {"scale", *SETTINGS, "_growth_tracker"} - saved.keys():
            raise ValueError(
                f"this is not a checkpoint of an enabled loss scaler: it lacks {sorted(missing)}"
            )
        scale = max(options.non_negative("scale", saved["scale"]), self.floor)
        good_steps = options.count("_growth_tracker", saved["_growth_tracker"], least=0)
        statistics = self._statistics

        def load() -> None:
            self.configure(*(saved[key] for key in SETTINGS))
            self.value.fill_(valid_scale("scale", scale))
            self._good_steps.fill_(good_steps)
            if statistics is not None:
                statistics.load_state_dict(saved.get("statistics", FRESH))

        learned = () if statistics is None else (statistics.values,)
        undo.all_or_nothing(self, load, overwritten=(self.value, self._good_steps, *learned))


def loss_scale_of(scaler: Any) -> LossScale | None:
    """None if there is no scaler, or it is disabled."""
    return scaler._scale if scaler is not None and scaler.is_enabled() else None
