"""What a parameter group remembers of its run, and how a checkpoint carries that.

A group's history is a dict, which is replaced whenever it changes:

    peak_lr       the highest rate that it has had under the scheduled limit
    steps         how many it has taken under that limit, if its rule keeps no count of its own
    zero_starts   the positions of the matrices that were all zeros at its first step, or None

A group without one comes from an earlier release or another library, and keeps their rules.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._options import Group, learning_rate

HISTORY_KEY = "layerwise_history"
FORMAT = 3  # of a checkpoint that carries a history

# torch.distributed.checkpoint asks a stored checkpoint for every key that the live optimizer has.
# So these keys travel inside an entry that all releases have written, and leave behind an empty
# dict, which that library neither stores nor asks for.
CARRIED_KEYS = (HISTORY_KEY, "limit")
_CARRIERS = ("larc_measure", "layerwise_rule")
_CPU = torch.device("cpu")


def fresh() -> Group:
    """The entry that a new group gets."""
    return {HISTORY_KEY: {"peak_lr": 0.0, "steps": 0.0, "zero_starts": None}}


def of(group: Group) -> dict[str, Any]:
    history: dict[str, Any] = group.get(HISTORY_KEY) or fresh()[HISTORY_KEY]
    return history


def awaits_first_step(group: Group) -> bool:
    return HISTORY_KEY in group and group[HISTORY_KEY]["zero_starts"] is None


def any_awaits_first_step(groups: Sequence[Group]) -> bool:
    """Every step asks this, so it makes no call for each group."""
    for group in groups:
        if (history := group.get(HISTORY_KEY)) and history["zero_starts"] is None:
            return True
    return False


def update(group: Group, **values: object) -> None:
    group[HISTORY_KEY] = of(group) | values


def only_peak_differs(group: Group, other: Group) -> bool:
    """Whether their histories differ, but only in a peak that is a number, as in a warm-up."""
    ours, theirs = group.get(HISTORY_KEY), other.get(HISTORY_KEY)
    if ours is theirs or not (ours and theirs):
        return False
    are_alike = ours["steps"] is theirs["steps"] and ours["zero_starts"] is theirs["zero_starts"]
    return are_alike and type(ours["peak_lr"]) is type(theirs["peak_lr"]) is float


def learning_rate_of(group: Group) -> float | Tensor:
    """An optimizer that sizes its own steps may have none."""
    lr = group.get("lr")
    return 1.0 if lr is None else learning_rate(lr)


def may_pass_their_peak(groups: Sequence[Group]) -> list[Group]:
    """Leaves out those for which `note_rate` plainly has nothing to do."""
    return [
        group
        for group in groups
        if type(lr := group.get("lr")) is not float
        or type(peak := group.get(HISTORY_KEY, {}).get("peak_lr")) is not float
        or lr > peak
    ]


def note_rate(group: Group) -> None:
    """The peak of a tensor is a tensor that is written in place, so a CUDA graph keeps it up."""
    lr, peak = learning_rate_of(group), of(group)["peak_lr"]
    if isinstance(lr, float):
        if type(peak) is not float or lr > peak:
            update(group, peak_lr=max(lr, float(peak)))
        return
    if lr.is_meta:  # the step will refuse it
        return
    if not (isinstance(peak, Tensor) and (peak.device, peak.dtype) == (lr.device, lr.dtype)):
        update(group, peak_lr=(peak := _scalar(float(peak), lr.device, lr.dtype)))
    peak.clamp_(min=lr.detach().reshape(()))


def start_count(group: Group) -> None:
    """Puts the group's count of steps beside its parameters, where a CUDA graph can advance it."""
    steps: float | Tensor = of(group)["steps"]
    device = next((p.device for p in group["params"] if not p.is_meta), _CPU)
    if not (isinstance(steps, Tensor) and steps.device == device):
        update(group, steps=_scalar(float(steps), device, torch.float32))


def steps_of(group: Group) -> Tensor:
    """Until `start_count`, a group holds the count as a number."""
    steps: float | Tensor = of(group)["steps"]
    return steps if isinstance(steps, Tensor) else torch.tensor(steps, device="cpu")


def _scalar(value: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # or later steps outside it could not write the tensor
        return torch.full((), value, device=device, dtype=dtype)


def packed(group: Group) -> Group:
    """The group as a checkpoint holds it."""
    carrier = next((key for key in _CARRIERS if isinstance(group.get(key), str)), None)
    carried = {key: group[key] for key in CARRIED_KEYS if key in group}
    if carrier is None or not carried or {} in carried.values():
        return group
    if history := carried.get(HISTORY_KEY):
        carried[HISTORY_KEY] = history | {key: float(history[key]) for key in ("peak_lr", "steps")}
    marks = {"layerwise_format": FORMAT} if "layerwise_format" in group else {}
    return group | {key: {} for key in carried} | {carrier: (group[carrier], carried)} | marks


def unpack(group: Group) -> None:
    """Undoes `packed`, in place. Any other group stays as it is."""
    for key in CARRIED_KEYS:
        if group.get(key) == {}:
            del group[key]
    for carrier in _CARRIERS:
        match group.get(carrier):
            case (str(value), dict(carried)):
                group.update(carried, **{carrier: value})


def unpack_groups(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        unpack(group)


def restore(saved: Group, current: Group) -> None:
    """Makes a loaded group go on under the rules that it was trained with."""
    unpack(saved)
    if HISTORY_KEY in saved:
        return
    if "limit" in current and "larc_measure" not in saved:  # the checkpoint of a bare optimizer
        saved |= fresh()
    elif "limit" in current:
        saved.setdefault("limit", "published")
