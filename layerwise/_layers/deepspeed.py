"""DeepSpeed's ZeRO, which puts flat partitions of the parameters into the optimizer's groups.

Stages 1 and 2 step one group in each call, stage 3 one sub-group, and the bfloat16 wrapper all.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._interop import calling_instance, is_named
from .._options import Group
from .params import params_of
from .pieces import Part, Shard, fields_of, is_marked

_SUPPORTED = "DeepSpeed 0.20"


def full_shape(param: Tensor) -> tuple[int, ...]:
    """Stage 3 leaves an empty vector in place of each parameter."""
    return tuple(getattr(param, "ds_shape", param.shape))


def autotp_cut(param: Tensor) -> tuple[int | None, int] | None:
    """The dimension that AutoTP has cut, if any, and `Part.interleaves`."""
    if (cut := getattr(param, "ds_autotp_universal_checkpoint_meta", None)) is None:
        return None
    is_plain = not (cut.get("sub_param_shape") or cut.get("sub_param_sizes"))
    return None if cut["replicated"] else cut["partition_dim"], int(is_plain)


def is_imported() -> bool:
    return "deepspeed" in sys.modules


def calling_wrapper() -> Any:
    """The bfloat16 wrapper leaves no pointer to itself, so the callers are searched."""
    return calling_instance("deepspeed", "ZeROOptimizer") if is_imported() else None


def may_hold_partitions(groups: Sequence[Group]) -> bool:
    """ZeRO's are vectors, and come before any parameter that has been added since."""
    first = next((param for group in groups for param in group["params"]), None)
    return first is None or first.ndim == 1


class Zero:
    """One of the wrappers, as the optimizer inside it sees it."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.proxy(wrapper)
        is_stage_3 = is_named(wrapper, "DeepSpeedZeroOptimizer_Stage3")
        found = list(_stage_3(wrapper) if is_stage_3 else _stages_1_and_2(wrapper))
        self.shards = [shard for _, shard in found]
        groups: dict[int, Group] = {}
        for number, shard in found:
            groups.setdefault(number, {"params": []})["params"].append(shard.param)
        self.groups = list(groups.values())

    def ends_step(self, groups: Sequence[Group]) -> bool:
        """Whether the call that shows these is the last of DeepSpeed's step."""
        return any(param is self.shards[-1].param for param in params_of(groups))

    def gradient_total(self, max_grad_norm: float | None) -> Tensor:
        """The squared norm of all gradients, of which a call may see only some."""
        norm, clip = fields_of(self._wrapper, _SUPPORTED, "_global_grad_norm", "clip_grad")
        has_own_scaler = getattr(self._wrapper, "torch_autocast_gradscaler", None) is not None
        if has_own_scaler and (max_grad_norm is None or 0 < clip <= max_grad_norm):
            norm = 0.0  # it has clipped, and has skipped any step that is not finite
        elif has_own_scaler or norm is None:
            raise ValueError(
                "DeepSpeed does not give the norm of all gradients here, which the clip and the "
                f'skip need: set "gradient_clipping": {max_grad_norm or 1.0} in its config'
            )
        total = torch.as_tensor(norm, device=getattr(norm, "device", "cpu")).double().reshape(())
        is_valid = (total >= 0) & total.isfinite()  # -1 stands for inf and NaN
        return total.clamp(max=clip or math.inf).square().where(is_valid, math.nan)


def _stages_1_and_2(wrapper: Any) -> Iterator[tuple[int, Shard]]:
    is_bf16 = is_named(wrapper, "BF16_Optimizer")
    flats, originals, process_groups, names = fields_of(
        wrapper,
        _SUPPORTED,
        "fp32_groups_flat_partition" if is_bf16 else "single_partition_of_fp32_groups",
        "bf16_groups" if is_bf16 else "bit16_groups",
        "real_dp_process_group",
        "param_names",
    )
    for number, (flat, params) in enumerate(zip(flats, originals, strict=True)):
        parts = []
        for param in map(_unmarked, params):
            offset = size = start = 0
            (mapping,) = fields_of(param, _SUPPORTED, "_hp_mapping")
            if mapping is not None:
                here, there = fields_of(
                    mapping, _SUPPORTED, "hp_fragment_address", "lp_fragment_address"
                )
                offset, size, start = here.start, here.numel, there.start
            parts.append(Part(names.get(param), tuple(param.shape), offset, size, start))
        yield number, Shard(flat, parts, process_groups[number])


def _stage_3(wrapper: Any) -> Iterator[tuple[int, Shard]]:
    """Rank r holds elements r·n to (r + 1)·n of each parameter, padded with zeros."""
    flats, originals, numbers, positions, names = fields_of(
        wrapper,
        _SUPPORTED,
        "fp32_partitioned_groups_flat",
        "fp16_groups",
        "sub_group_to_group_id",
        "grad_position",
        "param_names",
    )
    if getattr(wrapper, "swap_optimizer", False):
        raise ValueError('layers cannot be measured on NVMe: offload the optimizer to "cpu"')
    for sub_group, (flat, params) in enumerate(zip(flats, originals, strict=True)):
        (given,) = fields_of(params[0], _SUPPORTED, "ds_process_group")
        process_group: Any = given or torch.distributed.group.WORLD
        parts = []
        for param in map(_unmarked, params):
            _, offset, share = positions[wrapper.get_param_id(param)]
            shape, start = full_shape(param), process_group.rank() * share
            size = min(max(math.prod(shape) - start, 0), share)
            parts.append(Part(names.get(param), shape, offset, size, start if size else 0))
        yield numbers[sub_group], Shard(flat, parts, process_group)


def _unmarked(param: Tensor) -> Tensor:
    if is_marked(param):
        raise ValueError(
            "under ZeRO, the layers of tensor-parallel shards cannot be found: use ZeRO stage 0 "
            "with layerwise.find_shards, or ZeRO alone"
        )
    return param
