"""The wrappers that frameworks put around an optimizer."""

import traceback
from typing import Any


def is_named(value: object, *class_names: str) -> bool:
    """An isinstance for the classes of libraries that we do not import."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def calling_instance(module_part: str, *class_names: str) -> Any:
    """The nearest object of such a class whose method is among the callers, or None.

    Only the locals of modules with `module_part` in their name are read: that keeps them alive.
    """
    for frame, _ in traceback.walk_stack(None):
        is_candidate = module_part in frame.f_globals.get("__name__", "")
        if is_candidate and is_named(owner := frame.f_locals.get("self"), *class_names):
            return owner
    return None


def behind_proxy(optimizer: Any) -> Any:
    """Lightning's wrappers pose as the class that they wrap, and always pass a step on."""
    while is_named(optimizer, "LightningOptimizer", "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def innermost(optimizer: Any) -> tuple[Any, Any]:
    """The optimizer that takes the steps, and the process group if it holds only a share."""
    process_group = None
    while True:
        optimizer = behind_proxy(optimizer)
        if is_named(optimizer, "AcceleratedOptimizer", "FP16_Optimizer"):
            optimizer = optimizer.optimizer
        elif is_named(optimizer, "ZeroRedundancyOptimizer"):
            optimizer, process_group = optimizer.optim, optimizer.process_group
        else:
            return optimizer, process_group


def master_weights(optimizer: Any) -> list[tuple[Any, Any]]:
    """Each of the model's weights that the optimizer steps a copy of, with that copy."""
    if not is_named(optimizer, "FP16_Optimizer"):
        return []
    groups = zip(optimizer.fp16_groups, optimizer.fp32_from_fp16_groups, strict=True)
    return [pair for halves, masters in groups for pair in zip(halves, masters, strict=True)]
