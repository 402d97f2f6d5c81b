"""After: lightning_before.py as a task. The porting guide gives its flags."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


@dataclass
class Options:
    width: int = 16  # of the hidden layer


def load_data(options: Options) -> dict[str, TensorDataset]:
    x = torch.randn(247, 4, generator=torch.Generator().manual_seed(0))
    y = x[:, :1] * x[:, 1:2]
    return {"train": TensorDataset(x[:200], y[:200]), "val": TensorDataset(x[200:], y[200:])}


def build_model(options: Options, spec: Any) -> nn.Module:
    return nn.Sequential(nn.Linear(4, options.width), nn.Tanh(), nn.Linear(options.width, 1))


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    error = model(batch[0]) - batch[1]
    return {"loss": error.square(), "mae": error.abs()}


def build_optimizer(model: nn.Module, config: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), weight_decay=0.01)


def build_scheduler(optimizer: torch.optim.Optimizer, config: Any) -> Any:
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, config.total_steps)
