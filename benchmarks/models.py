"""The parameter shapes of the benchmarked models. Only shapes matter to an optimizer."""

from __future__ import annotations

import random

import torch
from torch import Tensor

Shapes = list[tuple[int, ...]]


def resnet50() -> Shapes:
    def convolution(outputs: int, inputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def _transformer(width: int = 768, depth: int = 12) -> Shapes:
    def linear(outputs: int, inputs: int) -> Shapes:
        return [(outputs, inputs), (outputs,)]

    norm: Shapes = [(width,), (width,)]
    attention = norm + linear(3 * width, width) + linear(width, width)
    mlp = norm + linear(4 * width, width) + linear(width, 4 * width)
    return depth * (attention + mlp) + norm


def vit_b() -> Shapes:
    embeddings: Shapes = [(1, 1, 768), (1, 197, 768), (768, 3, 16, 16), (768,)]
    return [*embeddings, *_transformer(), (1000, 768), (1000,)]


def gpt2() -> Shapes:
    return [(50257, 768), (1024, 768), *_transformer()]


def small_tensors(count: int = 1000) -> Shapes:
    sizes = random.Random(0)
    return [(sizes.randint(64, 4096),) for _ in range(count)]


MODELS = {"resnet50": resnet50, "vit-b": vit_b, "gpt2": gpt2, "small": small_tensors}
MAIN_MODELS = ("resnet50", "gpt2")  # the slower suites keep to these


def main_models(asked: list[str]) -> list[str]:
    """Those of `MAIN_MODELS` that were asked for, unless only others were."""
    return [name for name in MAIN_MODELS if name in asked] or asked


def make_params(
    shapes: Shapes, device: torch.device, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """Random weights and gradients: zeros and denormals would time differently."""
    params = []
    for shape in shapes:
        param = torch.nn.Parameter((0.05 * torch.randn(shape, device=device)).to(dtype))
        param.grad = (0.01 * torch.randn(shape, device=device)).to(dtype)
        params.append(param)
    return params
