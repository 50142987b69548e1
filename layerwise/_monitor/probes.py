"""Gets the norms of one step out of an optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._backends.interface import Controls, Family, Rule, Trust
from .._engine.engine import Engine
from .._engine.optimizer import EngineOptimizer, grad_scaler_controls
from .._engine.reading import Reading, Readings
from .._engine.update_meter import UpdateMeter
from .._engine.work import Work
from .._options import StepOptions

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class OwnProbe:
    """Our optimizers take the norms inside their kernels, when asked to."""

    def __init__(self, optimizer: EngineOptimizer) -> None:
        if optimizer._in_backward is not None:
            raise ValueError(
                "this optimizer steps in backward, and a NormMonitor samples step(), which then "
                "has nothing left to do: remove() the handle first"
            )
        self._optimizer = optimizer
        self.options = optimizer._options
        optimizer._monitors[self] = False

    def arm(self, arguments: Arguments) -> Arguments:
        self._optimizer._monitors[self] = True
        return arguments

    def disarm(self) -> None:
        self._optimizer._monitors[self] = False

    def close(self) -> None:
        self._optimizer._monitors.pop(self, None)

    def read(self) -> Readings:
        return self._optimizer._readings()


class StockProbe:
    """Any other optimizer is measured from outside, at the price of a copy of the weights."""

    options = StepOptions()

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._engine = Engine()
        self._snapshot: tuple[UpdateMeter, Work] | None = None
        self._gradients: Reading | None = None

    def arm(self, arguments: Arguments) -> Arguments:
        groups = self._optimizer.param_groups
        meter, work = UpdateMeter(), UpdateMeter.work_for(groups, [Trust()] * len(groups))
        meter.snapshot(work, self.options)
        self._snapshot = meter, work
        args, kwargs = arguments
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._surveying(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._surveying(args[1]), *args[2:]), kwargs
        self._survey()  # now, as a step may overwrite the gradients
        return arguments

    def disarm(self) -> None:
        self._snapshot = self._gradients = None

    close = disarm

    def read(self) -> Readings:
        assert self._snapshot is not None
        meter, work = self._snapshot
        self._survey()
        return Readings(self._gradients, Reading(meter.rescale(work, self.options, observe=True)))

    def _surveying(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def surveying_closure() -> Any:
            loss = closure()
            self._survey()
            return loss

        return surveying_closure

    def _survey(self) -> None:
        """Only the first gradients of a step count: a line search makes more."""
        if self._gradients is None:
            controls = grad_scaler_controls(self._optimizer, Controls(observe=True))
            work = Work.for_survey(self._optimizer.param_groups)
            self._gradients = Reading(self._engine.survey(work, self.options, controls))


class IdleProbe:
    """The norms of the weights that had no gradient, and so were not read by the step."""

    def __init__(self, options: StepOptions) -> None:
        self._engine = Engine()
        self._options = StepOptions(backend=options.backend).for_survey()

    def read(self, params: list[Tensor]) -> Reading:
        groups = [{"params": params}]
        work = Work(Family.RESCALE_GRADIENT, groups, [Rule(1.0)], [len(params)], params, params)
        return Reading(self._engine.survey(work, self._options, Controls(observe=True)))
