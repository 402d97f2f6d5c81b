"""After: the data, the model and the loss. The batch size is now the total over all ranks.

Run with --optimizer sgd --lr 0.5 --weight-decay 0 --schedule constant --batch-size 256 --epochs 20
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    return {"train": TensorDataset(x, (x[:, 0] > x[:, 1]).long())}


def build_model(options: Any, spec: Any) -> nn.Module:
    layer = nn.Linear(4, 2, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    return {"loss": nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")}
