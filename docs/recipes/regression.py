"""Regression on a standardised target. The mean and spread go in the spec, so predict.py never refits them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    x = torch.randn(1200, 4)
    y = 500 + 100 * x[:, 0] * x[:, 1]
    return {"train": TensorDataset(x[:1000], y[:1000]), "val": TensorDataset(x[1000:], y[1000:])}


def describe(data: dict[str, TensorDataset]) -> dict[str, float]:
    y = data["train"].tensors[1]
    return {"mean": float(y.mean()), "spread": float(y.std())}


class Model(nn.Module):
    def __init__(self, mean: float, spread: float) -> None:
        super().__init__()
        self.mean, self.spread = mean, spread
        self.layers = nn.Sequential(nn.LazyLinear(64), nn.GELU(), nn.LazyLinear(1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)[:, 0] * self.spread + self.mean


def build_model(options: Any, spec: dict[str, float]) -> nn.Module:
    return Model(**spec)


def step(model: Model, batch: list[Tensor]) -> dict[str, Tensor]:
    error = model(batch[0]) - batch[1]
    return {"loss": (error / model.spread).square(), "mae": error.abs(), "_error": error}


def metrics(outputs: dict[str, Tensor]) -> dict[str, float]:
    return {"rmse": float(outputs["_error"].square().mean().sqrt())}


def load_inputs(options: Any, spec: Any) -> TensorDataset:
    return TensorDataset(torch.eye(4))


def predict(model: Model, batch: list[Tensor]) -> dict[str, Tensor]:
    return {"prediction": model(batch[0])}
