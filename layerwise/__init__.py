"""Layer-wise adaptive rate optimizers for PyTorch, on fused CPU and CUDA kernels."""

from .adamw import AdamW
from .groups import param_groups
from .lamb import LAMB
from .larc import LARC
from .lars import LARS

__version__ = "0.1.0"
__all__ = ["LAMB", "LARC", "LARS", "AdamW", "param_groups"]
