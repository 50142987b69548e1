"""In place of `apex.contrib.optimizers.FusedAdam`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import _options as options
from .._layers.layout import is_materialized, overlaps_itself
from .._layers.params import ParameterError, naming, part_of
from .._options import Group, StepOptions
from .._rules.algorithms import ADAM, adam_settings
from .._rules.precision import join_weight
from .._rules.rule import REMAINDER_KEY
from .._rules.settings import Controls, Decay, EpsPlacement, Settings
from .._rules.trust import is_rowwise
from .._step.checks import check_companion
from .._step.optimizer import evaluate
from .._step.table import Work
from ._base import DropIn

PerParameter = Iterable[Tensor | None] | Iterable[Iterable[Tensor | None]]


class LegacyFusedAdam(DropIn):
    """Adam with the decay inside the bias correction, so that early on it is far below nominal::

        w ← w − lr · (√c₂/c₁) · (m / D + λw)

    D is √v + eps, or √(v + eps) under `eps_inside_sqrt`. `max_grad_norm` clips each group by its
    own norm, and 0 turns that off. `use_mt` and `amp_scale_adjustment` change nothing.
    """

    _algorithm = "legacy-adam"
    _takes_controls = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, StepOptions(), set_grad_none=True, amsgrad=amsgrad)

    def _settings(self, group: Group) -> Settings:
        options.non_negative("max_grad_norm", group["max_grad_norm"])
        inside = options.flag("eps_inside_sqrt", group["eps_inside_sqrt"])
        return adam_settings(
            group,
            Decay.CORRECTED,
            EpsPlacement.INSIDE_ROOT if inside else EpsPlacement.BEFORE_CORRECTION,
            bias_correction=group["bias_correction"],
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: PerParameter | None = None,
        output_params: PerParameter | None = None,
        scale: float | Tensor = 1.0,
        grad_norms: Sequence[float | Tensor | None] | None = None,
    ) -> Any:
        """Takes one step.

        Args:
            grads: Used in place of `.grad`, and may be 16-bit. A flat list or generator if there
                is one group, or else a list for each group.
            output_params: Laid out like `grads`. They receive the new weights, rounded.
            scale: The loss scale that the gradients carry.
            grad_norms: For each group, the norm of its scaled gradients. Computed if absent.
        """
        loss = evaluate(closure)
        groups = self.param_groups
        is_dummy = grads is None and self._first_step.is_dummy(self, self._stepper)
        norms = [None] * len(groups) if grad_norms is None else list(grad_norms)
        if len(norms) != len(groups):
            raise ValueError(f"grad_norms needs {len(groups)} entries, one for each group")
        if not isinstance(scale, Tensor):
            scale = torch.tensor(options.positive("scale", scale), device="cpu")
        controls = [
            _controls(group, scale, norm) for group, norm in zip(groups, norms, strict=True)
        ]
        works = [self._work(*pair) for pair in enumerate(self._by_group("grads", grads))]
        outputs = zip(works, self._by_group("output_params", output_params), strict=True)
        copies = [pair for work, given in outputs if given for pair in _output_pairs(work, given)]

        self._stepper.begin()
        for work in works:
            self._stepper.prepare(work)  # no group steps if any is refused
        if is_dummy:
            return loss
        for work, control in zip(works, controls, strict=True):
            self._stepper.step(work, control)
        with torch.no_grad():
            for output, param in copies:
                output.copy_(join_weight(param, self.state[param].get(REMAINDER_KEY)))
        return loss

    def _by_group(self, name: str, given: PerParameter | None) -> list[Any]:
        groups = self.param_groups
        if given is None:
            return [None] * len(groups)
        entries: list[Any] = list(given)
        if all(entry is None or isinstance(entry, Tensor) for entry in entries):
            if len(groups) > 1:
                raise ValueError(f"with several groups, {name} must hold one list for each")
            entries = [entries]
        lists = [list(entry) for entry in entries]
        sizes, wanted = list(map(len, lists)), [len(group["params"]) for group in groups]
        if sizes != wanted:
            raise ValueError(f"{name} has groups of sizes {sizes}, and the optimizer {wanted}")
        return lists

    def _work(self, number: int, gradients: list[Any] | None) -> Work:
        """Each group is stepped apart, since each has its own clip."""
        group = part_of(self.param_groups[number], number, slice(None))
        return Work(number, ADAM, [group], self._settings, self.state, gradients=gradients)


def _output_pairs(work: Work, outputs: list[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter that is about to step, after the tensor that is to receive its weights."""
    (group,) = work.groups
    if is_rowwise(group):
        raise ValueError("a rowwise group cannot write output_params: leave one out")
    gradients = work.gradients or [param.grad for param in group["params"]]
    for output, param, gradient in zip(outputs, group["params"], gradients, strict=True):
        if gradient is None:
            continue
        if output is None:
            raise ValueError("output_params needs a tensor for each parameter with a gradient")
        with naming(work.groups, param):
            _check_output(output, param)
        yield output, param


def _check_output(output: Tensor, param: Tensor) -> None:
    check_companion("its entry in output_params", output, param)
    if not (output.is_floating_point() or output.is_complex()):
        raise ParameterError(f"needs a floating-point entry in output_params, not {output.dtype}")
    if output.device != param.device or (is_materialized(output) and overlaps_itself(output)):
        raise ParameterError(f"needs an entry in output_params on {param.device}, and not expanded")


def _controls(group: Group, scale: Tensor, norm: float | Tensor | None) -> Controls:
    limit = options.non_negative("max_grad_norm", group["max_grad_norm"])
    if norm is None or not limit:
        return Controls(max_grad_norm=limit or None, loss_scale=scale)
    norm = norm if isinstance(norm, Tensor) else torch.tensor(norm, device="cpu")
    excess = (norm.float() / scale + 1e-6) / limit
    return Controls(loss_scale=scale * excess.clamp(min=1))
