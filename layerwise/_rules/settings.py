"""What a step is told: the settings of each group, and the controls that apply to all of them.

The enums match those in kernels/abi.h.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_MAX = torch.finfo(torch.float32).max


class Pass(IntEnum):
    """A step reads each layer up to three times. Each pass needs sums from those before it."""

    SURVEY = 0  # gradient norms: all that the global clip and the skip depend on
    MEASURE = 1  # norms that depend on the global clip
    APPLY = 2


class Sum(IntEnum):
    """The sums of squares that a pass takes over a layer."""

    WEIGHT = 0
    GRADIENT = 1  # unscaled, before the global clip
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
    caps_rate: bool = False  # no layer's rate exceeds the learning rate
    bounds: tuple[float, float] = (0.0, math.inf)
    bare_at_zero: bool = False  # no decay when the ratio falls back to 1
    weight_floor: float = 0.0
    zero_starts: tuple[int, ...] = ()  # the positions of the tensors that get a floor of their own
    peak_lr: float | Tensor | None = None  # the highest so far; None unless the limit is scheduled
    steps: Tensor | None = None  # the group's count, if that limit needs one and the rule has none

    @property
    def adapts(self) -> bool:
        return self.measure is not Measure.NONE

    @property
    def is_scheduled(self) -> bool:
        return self.peak_lr is not None

    @property
    def ratio_pass(self) -> Pass | None:
        """The pass whose sums give the ratio."""
        if self.measure is Measure.NONE:
            return None
        return Pass.SURVEY if self.measure is Measure.GRADIENT else Pass.MEASURE


class Settings(NamedTuple):
    """The options of one parameter group, once they have been read and checked."""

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
    rowwise: bool = False  # each row of an embedding table is a layer
    split: int | str = 1  # how many layers a tensor holds, or "stacks"
    moments: torch.dtype | None = None  # how they are stored, if in a compact format

    def takes_part(self, pass_: Pass, guarded: bool) -> bool:
        """Whether a pass reads the group's layers."""
        if pass_ is Pass.APPLY or (pass_ is Pass.SURVEY and guarded):
            return True
        return self.trust.ratio_pass is pass_


class Controls(NamedTuple):
    """What applies to all groups in one step. The tensors are scalars."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    loss_scale: Tensor | None = None
    found_inf: Tensor | None = None  # a loss scaler's own verdict
    observe: bool = False  # also take the sums that only a monitor needs
    track: bool = False  # take at least those of each weight and gradient, in one pass or another
    # Squares that overflow float32 would ruin Adam's second moment, unless they are clipped.
    skip_above: float = FLOAT32_MAX
    gradient_total: Tensor | None = None  # the result of a survey that has been run already

    @property
    def guarded(self) -> bool:
        """Whether every gradient is surveyed before anything is written."""
        if self.gradient_total is not None:
            return False
        if self.max_grad_norm is not None or self.skip_nonfinite:
            return True
        # A skipped step has no other norms for a monitor.
        return (self.observe or self.track) and self.found_inf is not None

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.found_inf is not None

    @property
    def has_scaler(self) -> bool:
        return self.loss_scale is not None or self.found_inf is not None

    def keeps_applied_sums(self, settings: Settings) -> bool:
        """Whether `Pass.APPLY` takes sums over a group's layers."""
        return self.observe or (self.track and settings.trust.ratio_pass is None)

    def skips(self, gradient_total: Tensor) -> Tensor:
        """Whether the step is skipped, given the sum of all squared gradients."""
        largest = min(self.skip_above, torch.finfo(gradient_total.dtype).max)
        skipped = ~(gradient_total <= largest) & self.skip_nonfinite
        if self.found_inf is None:
            return skipped
        return skipped | (scalar_on(self.found_inf, gradient_total.device) != 0)


def moved(value: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The tensor on `device`, with no sync unless that is the host."""
    return value.detach().to(device, dtype, non_blocking=device.type == "cuda")


def scalar_on(value: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return moved(value, device, dtype).reshape(())
