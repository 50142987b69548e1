"""Libraries that need something special of a call, and do not say so in its arguments."""

from __future__ import annotations

import traceback


def is_in_distributed_checkpoint() -> bool:
    """Whether `get_optimizer_state_dict`, or one of its siblings, is among the callers."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.distributed.checkpoint.state_dict" in modules
