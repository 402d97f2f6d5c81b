"""A GAN that learns a ring of points. It needs the edit to train.py that docs/editing.md shows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    angles = torch.linspace(0, 2 * torch.pi, 500)
    return {"train": TensorDataset(torch.stack([angles.cos(), angles.sin()], 1))}


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))

    def fake(self, real: Tensor) -> Tensor:
        return self.generator(torch.randn_like(real))


def build_model(options: Any, spec: Any) -> nn.Module:
    return Gan()


def build_optimizer(model: Gan, config: Any) -> list[torch.optim.Optimizer]:
    return [
        torch.optim.Adam(part.parameters(), config.lr, betas=(0.5, 0.9)) for part in (model.generator, model.critic)
    ]


def step(model: Gan, batch: list[Tensor]) -> dict[str, Tensor]:
    return {"loss": softplus(-model.critic(model.fake(batch[0])))}


def critic_step(model: Gan, batch: list[Tensor]) -> dict[str, Tensor]:
    fake = model.fake(batch[0]).detach()
    return {"loss": softplus(-model.critic(batch[0])) + softplus(model.critic(fake))}
