"""Trains a tiny Llama with the transformers Trainer: gradient clipping, accumulation, a resume."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import StackDataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import layerwise

EPOCHS = 3
BATCH_SIZE = 8
ACCUMULATED_BATCHES = 2
MAX_GRAD_NORM = 0.25
WARMUP_STEPS = 2
VOCABULARY_SIZE = 32


def make_data() -> StackDataset:
    """Sequences that count upwards from a random token."""
    starts = torch.randint(VOCABULARY_SIZE, (64, 1), generator=torch.Generator().manual_seed(0))
    tokens = (starts + torch.arange(8)) % VOCABULARY_SIZE
    return StackDataset(input_ids=tokens, labels=tokens)


def make_model() -> nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return LlamaForCausalLM(config)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return layerwise.LAMB(layerwise.param_groups(model, weight_decay=0.01), lr=0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/examples/transformers"))
    parser.add_argument("--resume", action="store_true", help="continue the run in --output")
    args = parser.parse_args()

    settings = TrainingArguments(
        output_dir=str(args.output),
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="sequential",  # the data is in random order already
        gradient_accumulation_steps=ACCUMULATED_BATCHES,
        max_grad_norm=MAX_GRAD_NORM,
        warmup_steps=WARMUP_STEPS,
        save_strategy="epoch",
        logging_strategy="epoch",
    )
    model = make_model()
    trainer = Trainer(
        model,
        settings,
        train_dataset=make_data(),
        optimizers=(make_optimizer(model), None),  # None: the Trainer makes the scheduler
    )
    trainer.train(resume_from_checkpoint=args.resume)


if __name__ == "__main__":
    main()
