"""MoCo: the negatives are a queue of earlier keys. after_step fills it from the whole batch, with no all_gather.

Run with --lr 0.02 --best-by val/retrieval --best-mode max
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.data import TensorDataset

QUEUE_LENGTH, MOMENTUM, TEMPERATURE = 256, 0.9, 0.1


def load_data(options: Any) -> dict[str, TensorDataset]:
    """Two views of a sample have the same content, and each has noise of its own."""
    content = torch.randn(2256, 8)
    first, second = (torch.cat([content, 2 * torch.randn(2256, 8)], 1) for _ in range(2))
    return {"train": TensorDataset(first[:2000], second[:2000]), "val": TensorDataset(first[2000:], second[2000:])}


class MoCo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.queue: Tensor = nn.Buffer(normalize(torch.randn(QUEUE_LENGTH, 16)))  # a buffer, so checkpoints hold it


def build_model(options: Any, spec: Any) -> nn.Module:
    return MoCo()


def step(model: MoCo, batch: list[Tensor]) -> dict[str, Tensor]:
    queries, keys = normalize(model.encoder(batch[0])), normalize(model.key_encoder(batch[1]))
    positive = (queries * keys).sum(1, keepdim=True)
    logits = torch.cat([positive, queries @ model.queue.T], 1) / TEMPERATURE
    return {"loss": -logits.log_softmax(1)[:, 0], "_queries": queries, "_keys": keys}


def after_step(model: MoCo, outputs: dict[str, Tensor], context: Any) -> None:
    model.queue = torch.cat([model.queue, outputs["_keys"]])[-QUEUE_LENGTH:]  # the keys of all ranks
    for average, weight in zip(model.key_encoder.parameters(), model.encoder.parameters(), strict=True):
        average.lerp_(weight, 1 - MOMENTUM)


def metrics(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """How often a view finds its partner in the split. The loss is a poor guide, since the queue keeps changing."""
    nearest = (outputs["_queries"] @ outputs["_keys"].T).argmax(1)
    return {"retrieval": (nearest == torch.arange(len(nearest))).float().mean()}
