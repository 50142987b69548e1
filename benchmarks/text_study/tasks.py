"""The three models, each with its data. A model maps windows of tokens to their mean loss."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import peft
import torch
import transformers
from torch import Tensor, nn

from ..trust_coefficient import CONTEXT, DEPTH, WIDTH, Transformer

BYTE_WINDOWS, BYTE_VALIDATION = 32_768, 512
TOKEN_WINDOWS, TOKEN_VALIDATION = 512, 32


class Task(NamedTuple):
    build_model: Callable[[], nn.Module]
    training: Tensor
    validation: Tensor


class NextTokenLoss(nn.Module):
    def __init__(self, body: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.body, self.head = body, head

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(input_ids=windows[:, :-1], use_cache=False).last_hidden_state
        logits = self.head(hidden).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, windows[:, 1:].flatten())


def first_windows(passages: Iterable[Sequence[int]], count: int) -> Tensor:
    windows = ([*tokens[: CONTEXT + 1]] for tokens in passages if len(tokens) > CONTEXT)
    return torch.tensor([*itertools.islice(windows, count)])


def mixture_of_experts() -> nn.Module:
    config = transformers.MixtralConfig(
        vocab_size=256,
        hidden_size=WIDTH,
        intermediate_size=WIDTH // 2,
        num_hidden_layers=DEPTH,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=8,
        num_experts_per_tok=2,
    )
    model = transformers.MixtralForCausalLM(config)
    return NextTokenLoss(model.model, model.lm_head)


def byte_task(build_model: Callable[[], nn.Module], passages: list[str]) -> Task:
    windows = first_windows(map(str.encode, passages), BYTE_WINDOWS)
    return Task(build_model, windows[BYTE_VALIDATION:], windows[:BYTE_VALIDATION])


def lora_task(pretrained: str, passages: list[str]) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    windows = first_windows(map(tokenizer.encode, passages), TOKEN_WINDOWS)
    base = transformers.GPT2Model.from_pretrained(pretrained, dtype=torch.bfloat16)
    # The whole vocabulary would take half of every step, so keep the tokens that occur.
    tokens, windows = windows.unique(return_inverse=True)
    base.wte = nn.Embedding.from_pretrained(base.wte.weight[tokens].detach())
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)

    def build_model() -> nn.Module:
        body = copy.deepcopy(base)
        head = nn.Linear(*reversed(body.wte.weight.shape), bias=False, device="meta")
        head.weight = body.wte.weight
        return NextTokenLoss(peft.get_peft_model(body, config), head).eval()  # without dropout

    return Task(build_model, windows[TOKEN_VALIDATION:], windows[:TOKEN_VALIDATION])


def load_task(model: str, passages: list[str], pretrained: str) -> Task:
    if model == "lora":
        return lora_task(pretrained, passages)
    return byte_task({"transformer": Transformer, "experts": mixture_of_experts}[model], passages)
