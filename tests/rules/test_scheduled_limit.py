"""`limit="scheduled"`: its bound, its resumes, and a run that the published limit would lose."""

import pytest
import torch
from torch.nn import Parameter
from torch.optim import lr_scheduler

from layerwise import LARC, LARCAdamW, step_in_backward
from tests.support.cases import assert_identical, clone_params, give_gradients, make_params
from tests.support.saving import through_a_file

ETA = 0.02
LIMITED = {
    "class": lambda p, lr, **o: LARCAdamW(p, lr, trust_coefficient=ETA, **o),
    "adamw": lambda p, lr, **o: LARC(torch.optim.AdamW(p, lr), **o),
    "sgd": lambda p, lr, **o: LARC(torch.optim.SGD(p, lr), measure="update", **o),
    "rmsprop": lambda p, lr, **o: LARC(torch.optim.RMSprop(p, lr), **o),
    "list": lambda p, lr, **o: LARC(
        [torch.optim.Adamax(p[:1], lr), torch.optim.AdamW(p[1:], lr)], **o
    ),
}
every_limited = pytest.mark.parametrize("make", LIMITED.values(), ids=LIMITED)
# (shape, deviation of the weights, the scale that the limit must go by)
LAYERS = [
    ((8, 100), 1.0, 0.1),  # the ceiling, 1/√f
    ((8, 4, 5, 5), 0.0, 300**-0.5),  # the floor, 1/√(3f)
    ((2, 10_000), 0.001, 0.02),  # the floor wins where it crosses the ceiling
    ((50,), 1.0, 0.1),
    ((50,), 0.0, 0.02),
]
RATES_AND_SHARES = [(10, 0.01), (20, 0.02), (20, 0.03), (10, 0.5), (0, 0), (40, 0.06), (1, 0.025)]


@every_limited
@pytest.mark.parametrize("as_tensor", [False, True], ids=["number", "tensor"])
def test_each_layer_moves_exactly_as_far_as_the_bound(make, as_tensor, backend):
    device = backend.device
    params = [Parameter(size * torch.randn(shape, device=device)) for shape, size, _ in LAYERS]
    optimizer = make(
        params, torch.tensor(1.0, device=device) if as_tensor else 1.0, backend=backend.option
    )
    for rate, share in RATES_AND_SHARES:
        for group in optimizer.param_groups:
            group["lr"] = group["lr"].fill_(rate) if as_tensor else float(rate)
        before = clone_params(params, torch.float64)
        give_gradients(params)
        optimizer.step()
        moves = [
            (p - old).square().mean().sqrt().item() for p, old in zip(params, before, strict=True)
        ]
        assert moves == pytest.approx([ETA * share * scale for *_, scale in LAYERS], rel=2e-3)


def test_between_floor_and_ceiling_the_scale_is_the_root_mean_square():
    param = Parameter(torch.full((8, 100), 0.08, dtype=torch.float64))
    optimizer = LARC(torch.optim.AdamW([param], lr=1.0))
    for step in range(1, 104):
        param.data.fill_(0.08)
        give_gradients([param])
        optimizer.step()
        move = (param - 0.08).square().mean().sqrt().item()
        assert move == pytest.approx(ETA * min(step / 100, 1) * 0.08, rel=1e-7)


def test_a_rate_that_becomes_a_coarser_tensor_has_not_fallen_from_its_peak():
    (weight,) = params = make_params([(40, 30)])
    optimizer, moves = LARCAdamW(params, lr=1e-3, trust_coefficient=1e-3), []
    for lr in (1e-3, torch.tensor(1e-3, dtype=torch.bfloat16)):
        optimizer.param_groups[0]["lr"], before = lr, weight.detach().clone()
        give_gradients(params)
        optimizer.step()
        moves.append((weight - before).norm().item())
    assert moves[1] == pytest.approx(2 * moves[0], rel=0.05)  # the second step of the warm-up


def test_each_expert_is_a_matrix_with_its_own_inputs():
    stack = Parameter(torch.randn(3, 16, 25))
    before = stack.detach().double()
    give_gradients([stack])
    LARC(torch.optim.AdamW([stack], lr=1.0)).step()
    moves = (stack - before).square().mean((1, 2)).sqrt()
    assert moves.tolist() == pytest.approx([ETA * 0.01 * 0.2] * 3, rel=1e-3)


@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop"])
def test_in_backward_the_steps_are_counted_once(name):
    params = make_params()
    ordinary = LIMITED[name](twins := clone_params(params), 10.0)
    step_in_backward(optimizer := LIMITED[name](params, 10.0))
    for _ in range(4):
        give_gradients(twins)
        sum((p * twin.grad).sum() for p, twin in zip(params, twins, strict=True)).backward()
        optimizer.step()
        ordinary.step()
    assert_identical(params, twins)


def warm_up_and_decay(step):
    return min((step + 1) / 6, (16 - step) / 10)


class Manual:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, -1
        self.step()

    def step(self):
        self.steps += 1
        for group in self.optimizer.param_groups:
            group["lr"] = warm_up_and_decay(self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


class Timms(Manual):
    def __init__(self, optimizer):
        from timm.scheduler import CosineLRScheduler

        options = {"warmup_t": 6, "warmup_lr_init": 0.01, "t_in_epochs": False}
        self.scheduler, self.steps = CosineLRScheduler(optimizer, 16, **options), 0

    def step(self):
        self.steps += 1
        self.scheduler.step_update(self.steps)


def of_transformers(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 6, 16)


SCHEDULES = {
    "torch": lambda optimizer: lr_scheduler.LambdaLR(optimizer, warm_up_and_decay),
    "timm": Timms,
    "transformers": of_transformers,
    "manual": Manual,
}


@every_limited
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_resume_in_the_warm_up_and_in_the_decay_is_bit_exact(make, schedule):
    def run(breaks):
        torch.manual_seed(0)
        scheduler = schedule(optimizer := make(params := make_params(), 1.0))
        for step in range(14):
            if step in breaks:
                saved = through_a_file([optimizer.state_dict(), scheduler.state_dict()])
                scheduler = schedule(optimizer := make(params, 1.0))
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            give_gradients(params)
            optimizer.step()
            scheduler.step()
        return params

    assert_identical(run(breaks=(3, 10)), run(breaks=()))


def final_loss(make, schedule, steps):
    """A small network learns to imitate another through noise, so the best loss is 0.01."""
    torch.manual_seed(0)
    teacher, student = (
        torch.nn.Sequential(torch.nn.Linear(16, width), torch.nn.Tanh(), torch.nn.Linear(width, 8))
        for width in (16, 48)
    )
    scheduler = schedule(optimizer := make(student.parameters()))

    def loss_on(count):
        inputs = 3 * torch.randn(count, 16)
        targets = teacher(inputs).detach() + 0.1 * torch.randn(count, 8)
        return torch.nn.functional.mse_loss(student(inputs), targets)

    for _ in range(steps):
        optimizer.zero_grad()
        loss_on(32).backward()
        optimizer.step()
        scheduler.step()
    return loss_on(2048).item()


def test_a_rate_that_is_far_too_high_trains_for_a_thousand_steps():
    def loss(make):
        def schedule(optimizer):
            return lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / 100, (1000 - t) / 900))

        return final_loss(make, schedule, 1000)

    tuned = min(loss(lambda p, lr=lr: torch.optim.AdamW(p, lr)) for lr in (0.01, 0.03))
    assert loss(lambda params: LARCAdamW(params, 10.0)) < 1.1 * tuned
    assert loss(lambda params: LARCAdamW(params, 10.0, limit="published")) > 1.1 * tuned


@pytest.mark.parametrize(
    ("lr", "schedule"),
    [
        (
            1.0,
            lambda o: lr_scheduler.LambdaLR(
                o, lambda t: 0.01 * min((t + 1) ** -0.5, (t + 1) / 40**1.5)
            ),
        ),
        (1.0, lambda o: lr_scheduler.OneCycleLR(o, max_lr=0.005, total_steps=1001)),
    ],
    ids=["Noam", "OneCycle"],
)
def test_schedules_whose_initial_lr_misleads_train_as_under_adamw(lr, schedule):
    bare = final_loss(lambda params: torch.optim.AdamW(params, lr), schedule, 1000)
    limited = final_loss(lambda params: LARCAdamW(params, lr), schedule, 1000)
    assert limited == pytest.approx(bare, rel=0.1)


class ClearsItsGradients(torch.optim.AdamW):
    def step(self, closure=None):
        super().step(closure)
        self.zero_grad()


@pytest.mark.parametrize(
    "make",
    [
        lambda used, idle: ClearsItsGradients([used, idle], lr=1.0),
        lambda used, idle: torch.optim.AdamW(
            [{"params": [used]}, {"params": [idle], "amsgrad": True}], lr=1.0
        ),
    ],
    ids=["clears", "idle-amsgrad"],
)
def test_the_limit_opens_around_an_optimizer_that_steps_itself(make):
    used, idle = make_params([(50,), (50,)])
    optimizer = LARC(make(used, idle))
    for _ in range(5):
        before, used.grad = used.detach().clone(), torch.ones(50)
        optimizer.step()
    assert (used - before).square().mean().sqrt().item() == pytest.approx(
        ETA * 0.05 * 0.1, rel=0.01
    )


def test_a_layer_with_a_mask_of_minus_infinity_still_learns(backend):
    masked, twin = (Parameter(torch.ones(40, device=backend.device)) for _ in range(2))
    masked.data[[3, 39]] = -torch.inf
    for param in (masked, twin):
        param.grad = masked.isfinite().float()
        LARCAdamW([param], lr=1.0, trust_coefficient=1.0, backend=backend.option).step()
    assert masked.isinf().sum() == 2
    moves = [1 - param[masked.isfinite()] for param in (masked, twin)]
    torch.testing.assert_close(*moves, rtol=1e-3, atol=0)
