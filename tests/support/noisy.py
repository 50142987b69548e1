"""A model whose gradients have a known mean and variance."""

import torch

WIDTH, MEAN, DEVIATION = 20_000, 0.5, 3.0
NOISE_SCALE = DEVIATION**2 / MEAN**2  # the trace of the covariance, over the squared mean


class Noisy(torch.nn.Module):
    """Each example's gradient is a draw from a normal distribution."""

    def __init__(self):
        super().__init__()
        self.halves = torch.nn.ParameterList([torch.ones(WIDTH // 2) for _ in range(2)])

    def forward(self, size):
        examples = MEAN + DEVIATION * torch.randn(size, WIDTH)
        return (examples @ torch.cat(list(self.halves))).mean()
