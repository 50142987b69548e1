"""A small transformer that learns to predict the next byte of Python's built-in help text."""

from __future__ import annotations

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

BATCH_SIZE, CONTEXT = 16, 32
TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


class Transformer(nn.Module):
    """It has no ReLU and no key bias, whose gradients can be zero for reasons besides underflow."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        options = {"activation": "gelu", "batch_first": True, "norm_first": True, "bias": False}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, **options) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, batch: Tensor) -> Tensor:
        """The mean loss, in float32."""
        hidden = self.tokens(batch[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).float().mT, batch[:, 1:])


def random_batch(text: Tensor = TEXT, size: int = BATCH_SIZE) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (size, 1))
    return text[starts + torch.arange(CONTEXT + 1)]
