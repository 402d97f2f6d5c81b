"""A small GPT on a stream of tokens, with Muon for its matrices and AdamW for the rest. Muon needs torch 2.9.

Run with --max-steps 150 --schedule wsd --batch-size 32 --micro-batch-size 16 --lr 0.01 --log-every 50
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

VOCABULARY, LENGTH, WIDTH = 16, 24, 32


def windows(shards: range, lane: int, lanes: int, epoch: int) -> Iterator[Tensor]:
    """Each lane reads its own shards. Here a shard is made up: each token is the sum of the two before it."""
    for shard in shards[lane::lanes]:
        tokens = torch.randint(VOCABULARY, (50, LENGTH + 1), generator=torch.Generator().manual_seed(shard))
        for place in range(2, LENGTH + 1):
            tokens[:, place] = (tokens[:, place - 1] + tokens[:, place - 2]) % VOCABULARY
        yield from tokens[torch.randperm(len(tokens))]  # train.py seeds this, anew for each epoch


def load_data(options: Any) -> dict[str, Any]:
    return {"train": partial(windows, range(8, 400)), "val": partial(windows, range(8))}


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        block = partial(nn.TransformerEncoderLayer, WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.ModuleList([block(), block()])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def build_model(options: Any, spec: Any) -> nn.Module:
    return Gpt()


def build_optimizer(model: Gpt, config: Any) -> list[torch.optim.Optimizer]:
    matrices = [parameter for parameter in model.blocks.parameters() if parameter.dim() == 2]
    others = [parameter for parameter in model.parameters() if not any(parameter is matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, 2 * config.lr), torch.optim.AdamW(others, config.lr, weight_decay=0)]


def step(model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
    logits = model(batch[:, :-1])
    return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:], reduction="none")}
