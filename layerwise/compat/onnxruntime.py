"""In place of `onnxruntime.training.optim`."""

from __future__ import annotations

from enum import IntEnum

from torch.optim.optimizer import ParamsT

from .._options import StepOptions
from ._base import ONNXRUNTIME_L2, DropInAdam

__all__ = ["AdamWMode", "FusedAdam"]


class AdamWMode(IntEnum):
    ADAM_L2_REGULARIZATION = 0
    ADAMW_TRANSFORMERS = 1
    ADAMW_TORCH = 2


_VARIANTS = {
    AdamWMode.ADAM_L2_REGULARIZATION: ONNXRUNTIME_L2,
    AdamWMode.ADAMW_TRANSFORMERS: "transformers",
    AdamWMode.ADAMW_TORCH: "torch",
}


class FusedAdam(DropInAdam):
    """ONNX Runtime's Adam. Two of its modes are variants of `layerwise.AdamW`, and the third is::

    ADAM_L2_REGULARIZATION   g ← g + λw; w ← w − lr · (√c₂/c₁) · m / (√v + eps)
    """

    _is_plain_rule = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adam_w_mode: AdamWMode = AdamWMode.ADAMW_TRANSFORMERS,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        if adam_w_mode not in _VARIANTS:
            raise ValueError(f"adam_w_mode must be an AdamWMode, not {adam_w_mode!r}")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "variant": _VARIANTS[adam_w_mode],
        }
        super().__init__(params, defaults, StepOptions(), set_grad_none=set_grad_none)
