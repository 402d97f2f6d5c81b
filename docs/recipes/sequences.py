"""Sequences of any length, padded a batch at a time, with a loss per token. The label is the previous token."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

PADDING = -100


def load_data(options: Any) -> dict[str, list[Tensor]]:
    sequences = [torch.randint(10, (int(length),)) for length in torch.randint(3, 30, (1200,))]
    return {"train": sequences[:1000], "val": sequences[1000:]}


def collate(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    tokens = pad_sequence([sequence[1:] for sequence in sequences], batch_first=True)
    return tokens, pad_sequence([sequence[:-1] for sequence in sequences], batch_first=True, padding_value=PADDING)


def build_collate(options: Any, data: Any, split: str) -> Any:
    return collate  # a top-level function, so that spawned workers can import it


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.read, self.head = nn.Embedding(10, 16), nn.GRU(16, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.read(self.embed(tokens))[0])  # it reads left to right, so padding changes nothing


def build_model(options: Any, spec: Any) -> nn.Module:
    return Model()


def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    tokens, targets = batch
    logits, real = model(tokens), targets != PADDING
    loss = nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    # "weight" makes the denominator the number of real tokens, over all ranks.
    return {"loss": loss, "weight": real, "accuracy": (logits.argmax(2) == targets)[real]}
