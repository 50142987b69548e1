"""Layer-wise adaptive rate optimizers for PyTorch, on fused CPU and CUDA kernels."""

from .adamw import AdamW
from .backward import step_in_backward
from .groups import param_groups
from .lamb import LAMB
from .larc import LARC
from .larc_adamw import LARCAdamW
from .lars import LARS
from .monitor import NormMonitor
from .scaler import LossScaler

__version__ = "0.2.0"
__all__ = [
    "LAMB",
    "LARC",
    "LARS",
    "AdamW",
    "LARCAdamW",
    "LossScaler",
    "NormMonitor",
    "param_groups",
    "step_in_backward",
]
