"""Fine-tuning: train a new head first, then the backbone too, at a lower rate, and keep averaged weights.

Run with --ema-decay 0.9. To start from your own weights, add --init-from backbone.pt --init-partial
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    x = torch.randn(1200, 4)
    y = (x[:, 0] * x[:, 1] > 0).long()
    return {"train": TensorDataset(x[:1000], y[:1000]), "val": TensorDataset(x[1000:], y[1000:])}


def build_model(options: Any, spec: Any) -> nn.Module:
    backbone = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.05))
    # A frozen part that comes in evaluation mode stays so until it is unfrozen.
    return nn.ModuleDict({"backbone": backbone.requires_grad_(False).eval(), "head": nn.Linear(32, 2)})


def build_optimizer(model: nn.ModuleDict, config: Any) -> torch.optim.Optimizer:
    groups = [{"params": model["head"].parameters()}, {"params": model["backbone"].parameters(), "lr": config.lr / 2}]
    return torch.optim.AdamW(groups, config.lr)


def before_step(model: nn.ModuleDict, context: Any) -> None:
    model["backbone"].requires_grad_(context.step >= context.total_steps // 4)


def step(model: nn.ModuleDict, batch: list[Tensor]) -> dict[str, Tensor]:
    logits = model["head"](model["backbone"](batch[0]))
    loss = nn.functional.cross_entropy(logits, batch[1], reduction="none")
    return {"loss": loss, "accuracy": logits.argmax(1) == batch[1]}
