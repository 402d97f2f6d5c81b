"""Recognising people: a BatchNorm network with a triplet margin loss, on batches of P people with K samples each.

Run with --lr 0.02 --batch-size 64 --precision fp16 --sync-batchnorm --best-by val_noisy/recall --best-mode max
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

P, K, MARGIN = 16, 4, 0.2  # --batch-size must be P * K


def people(count: int, noise: float) -> TensorDataset:
    """Six samples of each person. Half of the features tell who it is, and half tell only the pose."""
    person = torch.arange(count).repeat_interleave(6)
    looks = torch.randn(count, 12)[person] + noise * torch.randn(len(person), 12)
    return TensorDataset(torch.cat([looks, 3 * torch.randn(len(person), 12)], 1), person)


def load_data(options: Any) -> dict[str, TensorDataset]:
    return {"train": people(1000, 0.3), "val_clean": people(50, 0.2), "val_noisy": people(50, 0.5)}  # all different


def sample_order(data: dict[str, TensorDataset], epoch: int) -> Tensor:
    """K samples of one person after another, so that each sample has positives in its batch."""
    person = data["train"].tensors[1]
    groups = person.argsort(stable=True).split(person.bincount().tolist())  # each person's sample numbers
    groups = [group for group in groups if len(group) >= K]
    chosen = torch.randperm(len(groups))[: len(groups) // P * P]  # whole batches only
    return torch.cat([groups[each][torch.randperm(len(groups[each]))[:K]] for each in chosen])


def build_model(options: Any, spec: Any) -> nn.Module:
    return nn.Sequential(nn.Linear(24, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16))


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    return {"_embedding": nn.functional.normalize(model(batch[0]).float()), "_person": batch[1]}


def batch_loss(outputs: dict[str, Tensor]) -> Tensor:
    """The mean over all triplets of an anchor, a positive and a negative. The three may be on different ranks."""
    similarity = outputs["_embedding"] @ outputs["_embedding"].T
    is_same = outputs["_person"][:, None] == outputs["_person"]
    anchor, positive = torch.where(is_same.clone().fill_diagonal_(False))
    losses = (similarity[anchor] - similarity[anchor, positive, None] + MARGIN).relu()
    return losses[~is_same[anchor]].mean()


def metrics(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Recall@1, for each validation set: how often the nearest other sample is of the same person."""
    similarity = outputs["_embedding"] @ outputs["_embedding"].T
    nearest = similarity.fill_diagonal_(-torch.inf).argmax(1)
    return {"recall": (outputs["_person"][nearest] == outputs["_person"]).float().mean()}
