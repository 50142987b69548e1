"""What the engine and the backends say to each other. The enums match kernels/abi.h."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Family(IntEnum):
    """What a step does to each element."""

    SGD = 0
    ADAM = 1
    RESCALE_GRADIENT = 2  # writes the adapted gradient out, for an optimizer that steps itself
    RESCALE_UPDATE = 3  # shrinks a step already taken; its "gradient" is the weight from before


class Pass(IntEnum):
    """A step reads each tensor up to three times. Each pass needs sums from those before it."""

    SURVEY = 0  # gradient norms: all that the global clip and the skip depend on
    MEASURE = 1  # norms that depend on the clip
    APPLY = 2


class Sum(IntEnum):
    """The sums of squares that a pass takes over a tensor."""

    WEIGHT = 0
    GRADIENT = 1  # unscaled, before the clip
    RESULT = 2  # the measured vector, or in APPLY the change made


class Measure(IntEnum):
    """The denominator of the trust ratio."""

    NONE = 0
    GRADIENT = 1  # ‖g‖ + λ‖w‖
    JOINT = 2  # ‖g + λw‖
    UPDATE = 3  # the norm of the step, per unit of learning rate


class Decay(IntEnum):
    COUPLED = 0  # added to the gradient
    DECOUPLED = 1  # added to the step
    AFTER_STEP = 2  # shrinks the weight that the step produced
    CORRECTED = 3  # added to the step before Adam's bias correction


class EpsPlacement(IntEnum):
    AFTER_CORRECTION = 0  # √(v/c₂) + eps
    BEFORE_CORRECTION = 1  # (√v + eps) / √c₂
    INSIDE_ROOT = 2  # √(v + eps) / √c₂


class Trust(NamedTuple):
    """How a group's trust ratios are formed."""

    measure: Measure = Measure.NONE
    coefficient: float = 1.0
    eps: float = 0.0
    clip: bool = False
    bounds: tuple[float, float] = (0.0, math.inf)
    bare_at_zero: bool = False  # no decay when the ratio falls back to 1

    @property
    def ratio_pass(self) -> Pass | None:
        """The pass whose sums give the ratio."""
        if self.measure is Measure.NONE:
            return None
        return Pass.SURVEY if self.measure is Measure.GRADIENT else Pass.MEASURE


class Rule(NamedTuple):
    """The options of one parameter group, for one step."""

    lr: float | Tensor
    weight_decay: float = 0.0
    decay: Decay = Decay.COUPLED
    maximize: bool = False
    trust: Trust = Trust()
    momentum: float = 0.0  # or β₁
    dampening: float = 0.0  # the first moment takes 1 − dampening of the gradient
    nesterov: bool = False
    lr_in_momentum: bool = False
    beta2: float = 0.0
    eps: float = 0.0
    eps_placement: EpsPlacement = EpsPlacement.AFTER_CORRECTION
    bias_correction: bool = True
    rowwise: bool = False  # each row of a table is a tensor of its own


class Controls(NamedTuple):
    """The settings of one step that apply to all groups. The tensors are scalars."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    loss_scale: Tensor | None = None
    found_inf: Tensor | None = None  # a loss scaler's own verdict
    observe: bool = False  # also take the sums that only a monitor needs

    @property
    def guarded(self) -> bool:
        """Whether every gradient is surveyed before anything is written."""
        if self.max_grad_norm is not None or self.skip_nonfinite:
            return True
        return self.observe and self.found_inf is not None  # a skipped step has no other norms

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.found_inf is not None

    def skips(self, gradient_total: Tensor) -> Tensor:
        """Whether the step is skipped, given the sum of all squared gradients."""
        skipped = ~gradient_total.isfinite() & self.skip_nonfinite
        if self.found_inf is None:
            return skipped
        return skipped | (scalar_on(self.found_inf, gradient_total.device) != 0)


@dataclass(slots=True)
class Slot:
    """The tensors of one parameter that stay put between steps.

    The moments and the remainder are dense, and laid out as `layout.working_strides` says.
    """

    weight: Tensor
    group: int
    step: Tensor | None = None
    first: Tensor | None = None
    second: Tensor | None = None
    remainder: Tensor | None = None
    output: Tensor | None = None  # receives the new weight, or the rescaled gradient


class Executor(ABC):
    """Runs passes over a fixed list of slots on one device.

    After a run, and with no sync:
    `sums[pass, slot]` holds each `Sum`, `ratios[slot]` the trust ratio, and `gradient_total` the
    squared norm of a guarded survey. The engine may overwrite them between passes.
    """

    name: str  # of its backend

    def __init__(self, family: Family, slots: Sequence[Slot]) -> None:
        self.family = family
        self.slots = slots
        self.device = device = slots[0].weight.device
        self.captured = False  # a CUDA graph refers to this executor's buffers
        wide = torch.float32 if device.type == "mps" else torch.float64
        self.sums = torch.zeros(len(Pass), len(slots), len(Sum), dtype=wide, device=device)
        self.ratios = torch.ones(len(slots), dtype=torch.float32, device=device)
        self.gradient_total = torch.zeros((), dtype=wide, device=device)

    @abstractmethod
    def run(
        self,
        passes: tuple[Pass, ...],
        rules: Sequence[Rule],
        gradients: list[Tensor],
        controls: Controls,
    ) -> None: ...


class Backend(Protocol):
    """Makes the executors of one kind of kernel."""

    name: str

    def dense(self, family: Family, slots: Sequence[Slot], gradients: Sequence[Tensor]) -> Executor:
        """Later gradients must have the layouts of those given here."""

    def rowwise(self, family: Family, slots: Sequence[Slot]) -> Executor: ...


def takes_part(rule: Rule, pass_: Pass, guarded: bool) -> bool:
    """Whether a pass reads the tensors of a group."""
    if pass_ is Pass.APPLY or (pass_ is Pass.SURVEY and guarded):
        return True
    return rule.trust.ratio_pass is pass_


def moved(value: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor on `device`, with no sync unless that is the host."""
    return value.detach().to(device, dtype, non_blocking=device.type == "cuda")


def scalar_on(value: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return moved(value, device, dtype).reshape(())
