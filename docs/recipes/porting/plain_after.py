"""After: plain_before.py as a task. The porting guide gives its flags."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    x = torch.randn(250, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] * x[:, 1] > 0).long()
    return {"train": TensorDataset(x[:203], y[:203]), "val": TensorDataset(x[203:], y[203:])}


def build_model(options: Any, spec: Any) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    inputs, labels = batch
    logits = model(inputs)
    loss = nn.functional.cross_entropy(logits, labels, reduction="none")
    return {"loss": loss, "accuracy": logits.argmax(1) == labels}


def build_scheduler(optimizer: torch.optim.Optimizer, config: Any) -> Any:
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
