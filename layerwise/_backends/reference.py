"""The rules in plain torch, for any device and dtype. kernels/rules.h states the same in C++.

Nothing here waits for the device: every decision that depends on data is a `torch.where`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .interface import (
    Controls,
    Decay,
    EpsPlacement,
    Executor,
    Family,
    Measure,
    Pass,
    Rule,
    Slot,
    scalar_on,
    takes_part,
)
from .precision import join_weight, split_weight, working_dtype


class ReferenceExecutor(Executor):
    name = "torch"

    def run(
        self,
        passes: tuple[Pass, ...],
        rules: Sequence[Rule],
        gradients: list[Tensor],
        controls: Controls,
    ) -> None:
        self.captured |= self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for pass_ in passes:
            verdict = Verdict(controls, self.gradient_total)
            for index, (slot, gradient) in enumerate(zip(self.slots, gradients, strict=True)):
                rule = rules[slot.group]
                if takes_part(rule, pass_, controls.guarded):
                    self._visit(
                        pass_, index, TensorStep(self.family, slot, rule, verdict, gradient)
                    )
            if pass_ is Pass.SURVEY and controls.guarded:
                _, gradient_squares, _ = self.sums[pass_].unbind(-1)
                self.gradient_total.copy_(gradient_squares.sum())

    def _visit(self, pass_: Pass, index: int, step: TensorStep) -> None:
        vectors: tuple[Tensor, ...]
        if pass_ is Pass.SURVEY:
            vectors = (step.weight, step.gradient)
        elif pass_ is Pass.MEASURE:
            vectors = (step.weight, step.gradient, step.measure())
        else:
            ratio, fell_back = step.trust_ratio(self.sums[:, index])
            self.ratios[index] = ratio
            vectors = step.apply(ratio, fell_back)
        for column, vector in enumerate(vectors):
            values = vector.values() if vector.is_sparse else vector
            self.sums[pass_, index, column] = values.square().sum(dtype=self.sums.dtype)


class Verdict:
    """What the whole step decides for every tensor. The clip and the skip need the survey."""

    def __init__(self, controls: Controls, gradient_total: Tensor) -> None:
        self.observe = controls.observe
        self.unscale: Tensor | None = None
        self.skipped: Tensor | None = None
        self.clip = torch.ones_like(gradient_total)
        if controls.loss_scale is not None:
            scale = scalar_on(controls.loss_scale, gradient_total.device, gradient_total.dtype)
            self.unscale = 1 / scale
        if controls.may_skip:
            self.skipped = controls.skips(gradient_total)
        if controls.max_grad_norm is not None:
            self.clip = (controls.max_grad_norm / (gradient_total.sqrt() + 1e-6)).clamp(max=1)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class TensorStep:
    """One pass over one tensor, with its weight and unscaled gradient at full precision."""

    def __init__(
        self, family: Family, slot: Slot, rule: Rule, verdict: Verdict, gradient: Tensor
    ) -> None:
        self.family, self.slot, self.rule, self.verdict = family, slot, rule, verdict
        self.weight = _as_real(join_weight(slot.weight, slot.remainder))
        gradient = gradient.to(working_dtype(slot.weight.dtype))
        self.gradient = _as_real(gradient.coalesce() if gradient.is_sparse else gradient)
        if verdict.unscale is not None:
            self.gradient = self.gradient * verdict.unscale.to(self.weight.dtype)
        if family is Family.RESCALE_UPDATE:
            self.change = self.weight - self.gradient
            self.weight = self.gradient
        wide = verdict.clip
        if isinstance(rule.lr, Tensor):
            self.lr = scalar_on(rule.lr, wide.device, wide.dtype)
        else:
            self.lr = torch.full_like(wide, rule.lr)

    def measure(self) -> Tensor:
        """The measured vector. To measure an update, the moments advance."""
        if self.family is Family.RESCALE_UPDATE:
            return self.change
        if self.rule.trust.measure is Measure.JOINT:
            return self._decayed_gradient(self.rule.weight_decay)
        return self._direction(self._decayed_gradient(self.rule.weight_decay), advance=True)

    def trust_ratio(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The ratio, and whether it fell back to 1 because a norm was zero."""
        trust, lr = self.rule.trust, self.lr
        if trust.ratio_pass is None:
            return torch.ones_like(lr), torch.zeros_like(lr, dtype=torch.bool)
        weight_norm, gradient_norm, measured = sums[trust.ratio_pass].sqrt()
        denominator = measured
        if trust.measure is Measure.GRADIENT:
            measured = self.verdict.clip * gradient_norm
            denominator = measured + self.rule.weight_decay * weight_norm

        allowed = trust.coefficient * weight_norm
        if self.family is Family.RESCALE_UPDATE:  # what was measured has the learning rate in it
            ratio = allowed / (measured + lr * trust.eps)
            ratio = ratio.clamp(max=1) if trust.clip else ratio * lr
        else:
            ratio = allowed / (denominator + trust.eps)
            if trust.clip:
                ratio = torch.where(lr == 0, 1, (ratio / lr).clamp(max=1))
        fell_back = (weight_norm == 0) | (measured == 0)
        return torch.where(fell_back, 1, ratio.clamp(*trust.bounds)), fell_back

    def apply(self, ratio: Tensor, fell_back: Tensor) -> tuple[Tensor, ...]:
        """Takes the step. Returns the vectors that a monitor measures, if there is one."""
        if self.family is Family.RESCALE_UPDATE:
            return self._rescale_update(ratio)
        rule, slot = self.rule, self.slot
        decay: float | Tensor = rule.weight_decay
        if rule.trust.bare_at_zero:
            decay = torch.where(fell_back, 0, torch.full_like(ratio, rule.weight_decay))
        gradient = self._decayed_gradient(decay)

        if self.family is Family.RESCALE_GRADIENT:
            assert slot.output is not None
            gradient = self._times(-ratio if rule.maximize else ratio, gradient)
            self._write(slot.output, gradient)
            return (self.weight, self.gradient, gradient) if self.verdict.observe else ()

        if rule.trust.measure is Measure.UPDATE:
            update = self._times(self.lr * ratio, self._direction(gradient, advance=False))
        elif rule.lr_in_momentum:
            update = self._direction(self._times(self.lr * ratio, gradient), advance=True)
        else:
            update = self._times(
                self.lr, self._direction(self._times(ratio, gradient), advance=True)
            )
        before = self.weight.clone() if self.verdict.observe else self.weight
        stepped = before - update
        self._write_weight(stepped)
        if slot.first is not None and slot.step is not None:
            self._write(slot.step, slot.step + 1)
        return (before, self.gradient, stepped - before) if self.verdict.observe else ()

    def _rescale_update(self, ratio: Tensor) -> tuple[Tensor, ...]:
        after = _as_real(self.slot.weight)
        shrunk = self.weight + self._times(ratio, self.change)
        self._write(self.slot.weight, torch.where(ratio == 1, after, shrunk))
        return (self.weight, self.weight, after - self.weight) if self.verdict.observe else ()

    def _decayed_gradient(self, decay: float | Tensor) -> Tensor:
        clip = self.verdict.clip
        gradient = self._times(-clip if self.rule.maximize else clip, self.gradient)
        if self.rule.decay is not Decay.COUPLED or self.rule.weight_decay == 0:
            return gradient
        return gradient + self._times(decay, self.weight)

    def _direction(self, gradient: Tensor, *, advance: bool) -> Tensor:
        """The step for a learning rate of 1."""
        if self.family is Family.SGD:
            return self._momentum_direction(gradient, advance)
        return self._adam_direction(gradient, advance)

    def _momentum_direction(self, gradient: Tensor, advance: bool) -> Tensor:
        rule, slot = self.rule, self.slot
        if slot.first is None or slot.step is None:
            return gradient
        velocity = _as_real(slot.first)
        if advance:
            averaged = rule.momentum * velocity + (1 - rule.dampening) * gradient
            self._write(slot.first, torch.where(slot.step > 0, averaged, gradient))
        return gradient + rule.momentum * velocity if rule.nesterov else velocity

    def _adam_direction(self, gradient: Tensor, advance: bool) -> Tensor:
        rule, slot = self.rule, self.slot
        assert slot.step is not None
        assert slot.first is not None
        assert slot.second is not None
        mean, square = _as_real(slot.first), _as_real(slot.second)
        if advance:
            self._write(slot.first, rule.momentum * mean + (1 - rule.dampening) * gradient)
            self._write(slot.second, rule.beta2 * square + (1 - rule.beta2) * gradient * gradient)

        count = slot.step.to(self.lr.dtype) + 1
        correction1 = root_correction2 = torch.ones_like(count)
        if rule.bias_correction:
            correction1, root_correction2 = 1 - rule.momentum**count, (1 - rule.beta2**count).sqrt()
        step_size = root_correction2 / correction1
        if rule.eps_placement is EpsPlacement.INSIDE_ROOT:
            root = (square + rule.eps).sqrt()
        elif rule.eps_placement is EpsPlacement.BEFORE_CORRECTION:
            root = square.sqrt() + rule.eps
        else:
            root = square.sqrt() + (rule.eps * root_correction2).to(square.dtype)

        if rule.decay is Decay.COUPLED:
            return self._times(step_size, mean / root)
        # An infinite weight, as in a mask, must stay as it is and not meet its own decay.
        decay = rule.weight_decay * self.weight.nan_to_num(nan=torch.nan)
        if rule.decay is Decay.CORRECTED:
            return self._times(step_size, mean / root + decay)
        if rule.decay is Decay.AFTER_STEP:
            step_size = step_size * (1 - self.lr * rule.weight_decay)
        return self._times(step_size, mean / root) + decay

    @staticmethod
    def _times(factor: float | Tensor, vector: Tensor) -> Tensor:
        """Keeps the vector's dtype, which a float64 factor would change for a scalar parameter."""
        return vector * (factor.to(vector.dtype) if isinstance(factor, Tensor) else factor)

    def _write_weight(self, value: Tensor) -> None:
        slot = self.slot
        if slot.output is not None:
            self._write(slot.output, value)
        if slot.remainder is not None:
            value, remainder = split_weight(value, slot.weight.dtype)
            self._write(slot.remainder, remainder)
        self._write(slot.weight, value)

    def _write(self, target: Tensor, value: Tensor) -> None:
        target = torch.view_as_real(target) if target.is_complex() else target
        if self.verdict.skipped is not None and not target.is_sparse:
            value = torch.where(self.verdict.skipped, target, value)
        target.copy_(value)
