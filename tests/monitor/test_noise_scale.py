"""`record_micro_batch` and `global/noise_scale`."""

import pytest
import torch

from layerwise import LAMB, LossScaler, NormMonitor
from layerwise.compat.apex import FP16_Optimizer
from tests.support import oracle
from tests.support.cases import assert_identical, give_gradients, make_params
from tests.support.logs import Log
from tests.support.noisy import NOISE_SCALE, Noisy

SIZE, PARTS = 4, 4
OPTIMIZERS = {
    "ours": lambda p: [LAMB(p, max_grad_norm=1.0)],
    "ours, fused_unscale": lambda p: [LAMB(p, fused_unscale=True)],
    "stock": lambda p: [torch.optim.SGD(p)],
    "two": lambda p: [LAMB(p[:1]), torch.optim.AdamW(p[1:], fused=True)],
}
SCALERS = {  # the scales are small and changing, so that no guess would pass
    "none": lambda: torch.amp.GradScaler("cpu", enabled=False),
    "LossScaler": lambda: LossScaler(2.0, growth_interval=2),
    "GradScaler": lambda: torch.amp.GradScaler("cpu", 2.0, growth_interval=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("make_scaler", SCALERS.values(), ids=SCALERS)
@pytest.mark.parametrize("unscales_first", [False, True])
def test_it_is_within_5_percent_of_the_truth(make, make_scaler, unscales_first):
    model, scaler = Noisy(), make_scaler()
    optimizers = make(list(model.parameters()))
    with NormMonitor(optimizers, log := Log(), every=2) as monitor:
        for step in range(1, 17):
            model.zero_grad()
            overflows = step == 4 and make_scaler is not SCALERS["none"]
            for part in range(PARTS):
                scaler.scale(model(SIZE) / PARTS * (torch.inf if overflows else 1)).backward()
                if part == 0:
                    monitor.record_micro_batch(SIZE, SIZE * PARTS, 1 / PARTS)
            for optimizer in optimizers:
                if unscales_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
            scaler.update()
    assert log[14]["global/noise_scale"] == pytest.approx(NOISE_SCALE, rel=0.05)
    assert log[14]["global/batch_size"] == SIZE * PARTS


def test_one_sample_matches_the_formula_in_float64(backend):
    (param,) = make_params([(300,)], backend.device)
    optimizer = LAMB([param], backend=backend.option)
    small = 1 + torch.randn(300, device=backend.device)
    large = 1 + torch.randn(300, device=backend.device) / 3
    with NormMonitor(optimizer, log := Log(), every=1) as monitor:
        param.grad = small / 8
        monitor.record_micro_batch(2, 18, 1 / 8)
        assert_identical(param.grad, small / 8)
        param.grad = large
        optimizer.step()
        optimizer.step()
    few, many = (oracle.norm(oracle.as_array(gradient)) ** 2 for gradient in (small, large))
    expected = (few - many) / (1 / 2 - 1 / 18) / ((18 * many - 2 * few) / 16)
    assert log[1]["global/noise_scale"] == pytest.approx(expected, rel=1e-5)
    assert "global/noise_scale" not in log[2]


def test_it_is_not_logged_until_both_averages_are_positive():
    (param,) = make_params([(3,)])
    optimizer = LAMB([param])
    with NormMonitor(optimizer, log := Log(), every=1) as monitor:
        for small in (0.9, 1.5):
            param.grad = torch.full((3,), small)
            monitor.record_micro_batch(1, 8, 1)
            param.grad = torch.ones(3)
            optimizer.step()
    assert ["global/noise_scale" in metrics for metrics in log.values()] == [False, True]


def test_it_costs_no_launch_unless_the_step_is_sampled(emulate):
    gpu, params = emulate(), make_params()
    optimizer, launches = LAMB(params), []
    give_gradients(params)
    with NormMonitor(optimizer, Log(), every=3) as monitor:
        for _ in range(6):
            gpu.launches.clear()
            monitor.record_micro_batch(1, 2, 0.5)
            launches.append(len(gpu.launches))
            optimizer.step()
    assert launches[3:] == [0, 0, 1]  # a kernel also checks itself when it is first used


def test_what_cannot_be_measured_is_refused():
    monitor = NormMonitor(LAMB(make_params()), Log(), every=1)
    for arguments, cause in [((0, 8, 1), "size"), ((8, 8, 1), "larger"), ((1, 8, 0), "factor")]:
        with pytest.raises(ValueError, match=cause):
            monitor.record_micro_batch(*arguments)
    with pytest.raises(RuntimeError, match="no gradients"):
        monitor.record_micro_batch(1, 8, 1)
    copying = FP16_Optimizer(LAMB(make_params(dtype=torch.float16)), verbose=False)
    with pytest.raises(ValueError, match="FP16_Optimizer"):
        NormMonitor(copying, Log()).record_micro_batch(1, 8, 1)
