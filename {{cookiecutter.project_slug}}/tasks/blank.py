"""Your data, model and loss. Replace the three functions; README.md lists what else a task can define."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, Any]:
    """Datasets or lists for "train", and optionally for "val" and "test"."""
    inputs = torch.randn(2000, 8)
    labels = (inputs.sum(1) > 0).long()
    return {"train": TensorDataset(inputs[:1600], labels[:1600]), "val": TensorDataset(inputs[1600:], labels[1600:])}


def build_model(options: Any, spec: Any) -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def step(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    inputs, labels = batch
    logits = model(inputs)
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")  # one for each item: train.py takes the mean
    return {"loss": losses, "accuracy": logits.argmax(1) == labels}
