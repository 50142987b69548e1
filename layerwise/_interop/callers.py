"""Libraries that need something special of a call, and do not say so in its arguments."""

import traceback

from torch.optim import Optimizer


def _is_called_from(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(None))


def is_in_distributed_checkpoint() -> bool:
    """Whether `get_optimizer_state_dict`, or one of its siblings, is among the callers."""
    return _is_called_from("torch.distributed.checkpoint.state_dict")


def is_dummy_step(optimizer: Optimizer) -> bool:
    """That library steps a new optimizer on zero gradients, only to see what state it keeps."""
    return not optimizer.state and is_in_distributed_checkpoint()


def is_in_nested_backward() -> bool:
    """Whether a backward pass was started by another's Function, as a reentrant checkpoint's is."""
    in_a_pass = False
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__")
        in_a_pass |= module == "torch.autograd"
        if in_a_pass and module == "torch.autograd.function":
            return True
    return False
