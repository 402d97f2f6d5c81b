"""A variational autoencoder whose KL term is annealed over the first half of the run."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    x = 2 * torch.randn(1200, 2) @ torch.randn(2, 10)
    return {"train": TensorDataset(x[:1000]), "val": TensorDataset(x[1000:])}


def build_model(options: Any, spec: Any) -> nn.Module:
    encoder = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 4))
    return nn.ModuleDict({"encoder": encoder, "decoder": nn.Linear(2, 10)})


def step(model: nn.ModuleDict, batch: list[Tensor], context: Any) -> dict[str, Any]:
    mean, log_variance = model["encoder"](batch[0]).chunk(2, dim=1)
    code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    error = (model["decoder"](code) - batch[0]).square().sum(1)
    kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
    # Validation has the full weight, so that its scores can be compared.
    beta = min(1, 2 * context.step / context.total_steps) if context.split == "train" else 1
    return {"loss": error + beta * kl, "error": error, "kl": kl, "beta": beta}
