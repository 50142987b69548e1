"""Gets the norms of one step out of an optimizer."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._interop import left_by_grad_scaler
from .._layers.dtensor import local
from .._layers.params import has_values, params_of
from .._layers.pieces import ModelTensor
from .._options import Group
from .._rules.settings import Controls
from .._step.optimizer import stepper_of
from .._step.snapshot import Snapshot
from .._step.stepper import Outcome, Stepper
from .._step.table import LayerTable, survey_of
from .record import Copy

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_NOT_OPTIONS = ("params", "param_names", "lr")


class Probe:
    """Our optimizers take the norms inside their kernels, and their steppers tell of each run."""

    def __init__(self, optimizer: Optimizer, stepper: Stepper) -> None:
        if stepper.backward_hooks is not None:
            raise ValueError(
                "this optimizer steps in backward, and a NormMonitor samples step(), which then "
                "has nothing left to do: remove() the handle first"
            )
        self.optimizer, self.stepper = optimizer, stepper
        self.is_open = False  # it is inside a step that counts
        self.is_sampling = False
        self._copies: dict[tuple[LayerTable, int], Copy] = {}  # by table and section
        self._shown: dict[int, Group] = {}  # ZeRO shows the groups one at a time

    @property
    def groups(self) -> list[Group]:
        """All that this rank steps."""
        zero = self.stepper.zero
        return self.optimizer.param_groups if zero is None else zero.groups

    @property
    def is_mid_step(self) -> bool:
        zero = self.stepper.zero
        return zero is not None and not zero.ends_step(self.optimizer.param_groups)

    def tensors(self) -> list[ModelTensor]:
        return list(self.stepper.shards.tensors_in(params_of(self.groups)))

    def begin(self, arguments: Arguments, is_sampling: bool) -> Arguments:
        """Prepares to read the step that is about to be taken with these arguments."""
        self.is_open, self.is_sampling = True, is_sampling
        for group in self.optimizer.param_groups if self.stepper.zero else ():
            self._shown |= dict.fromkeys(map(id, group["params"]), group)
        return arguments

    def note(self, outcome: Outcome) -> None:
        # Only the first gradients of a step count: a line search makes more.
        if self.is_open and (place := (outcome.table, outcome.section)) not in self._copies:
            is_sampled = self.is_sampling and outcome.controls.observe
            self._copies[place] = Copy.of(outcome, is_sampled)

    def end(self) -> list[Copy]:
        """Of the step that has just been taken."""
        copies = list(self._copies.values())
        self.reset()
        return copies

    def reset(self) -> None:
        self.is_open, self.is_sampling, self._copies = False, False, {}

    def steps_taken(self) -> int | None:
        """By the optimizer's own count. None if its state shows some steps, but not how many."""
        states = [each for each in self.optimizer.state.values() if isinstance(each, dict)]
        counts = (each.get("step") for each in (*states, *self.optimizer.param_groups))
        known = [int(local(count)) for count in counts if count is not None]
        return max(known, default=None if any(states) else 0)

    def description(self) -> dict[str, object]:
        """The class and options, for JSON. Where the groups differ, an option lists its values."""
        optimizer, found = self.optimizer, dict[str, list[object]]()
        for group in self._shown.values() or optimizer.param_groups:
            for key, value in group.items():
                is_option = key not in _NOT_OPTIONS and not str(key).startswith("layerwise_")
                if is_option and _is_json(value) and value not in found.setdefault(str(key), []):
                    found[str(key)].append(value)
        options = {key: values if values[1:] else values[0] for key, values in found.items()}
        if stepper_of(optimizer):
            own = self.stepper.options
            options |= {"max_grad_norm": own.max_grad_norm, "skip_nonfinite": own.skip_nonfinite}
        if (inner := getattr(optimizer, "optim", None)) is not None:
            options["wraps"] = [
                type(each).__name__ for each in getattr(inner, "optimizers", [inner])
            ]
        return {"class": type(optimizer).__name__, **options}

    def gradient_square(self) -> Tensor | None:
        """The squared norm of this rank's gradients as they are now, if there are any."""
        work = survey_of(self.optimizer.param_groups, "micro-batch")
        outcome = self.stepper.survey(work, Controls(), across_ranks=False)
        has_any = any(outcome.has_gradient(executor).any() for executor in outcome.executors)
        return outcome.gradient_total.clone() if has_any else None

    def idle_weights(self, read: set[int]) -> list[Copy]:
        """The norms of the weights that had no gradient. `read` has the ids of the others."""
        groups = self.groups
        idle = [
            None if id(param) in read or not has_values(param) or param.is_meta else param
            for param in params_of(groups)
        ]
        if all(param is None for param in idle):
            return []
        work = survey_of(groups, "idle weights", idle)
        outcome = self.stepper.survey(work, Controls(observe=True), across_ranks=False)
        return [Copy.of(outcome, True, "weights")]


class StockProbe(Probe):
    """Any other optimizer is measured from outside, at the price of a copy of the weights."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, Stepper())
        self._snapshot: Snapshot | None = None

    def begin(self, arguments: Arguments, is_sampling: bool) -> Arguments:
        super().begin(arguments, is_sampling)
        if not is_sampling:
            return arguments
        self._snapshot = Snapshot.of_all(self.optimizer.param_groups, self.stepper.shards)
        args, kwargs = arguments
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._surveying(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._surveying(args[1]), *args[2:]), kwargs
        self._survey()  # now, as a step may overwrite the gradients
        return arguments

    def end(self) -> list[Copy]:
        if self._snapshot is not None:
            self._survey()
            self.note(self._snapshot.rescale(observe=True))
        return super().end()

    def reset(self) -> None:
        super().reset()
        self._snapshot = None

    def _surveying(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def surveying_closure() -> Any:
            loss = closure()
            self._survey()
            return loss

        return surveying_closure

    def _survey(self) -> None:
        if not self._copies:
            loss_scale, found_inf = left_by_grad_scaler(self.optimizer)
            controls = Controls(loss_scale=loss_scale, found_inf=found_inf, observe=True)
            self.note(self.stepper.survey(survey_of(self.optimizer.param_groups), controls))


def _is_json(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_json, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)


def probe_for(optimizer: Optimizer) -> Probe:
    stepper = stepper_of(optimizer)
    return Probe(optimizer, stepper) if stepper else StockProbe(optimizer)
