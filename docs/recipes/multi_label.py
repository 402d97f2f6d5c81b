"""Several labels a sample, scored by AUROC. Run with --best-by val/auroc --best-mode max."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    x = torch.randn(1200, 8)
    y = (x[:, :3] + x[:, 3:6] > 1).float()
    return {"train": TensorDataset(x[:1000], y[:1000]), "val": TensorDataset(x[1000:], y[1000:])}


def build_model(options: Any, spec: Any) -> nn.Module:
    return nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.LazyLinear(3))


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    x, y = batch
    logits = model(x)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, y, reduction="none")
    return {"loss": loss, "_logits": logits, "_y": y}  # names with _ go only to metrics


def metrics(outputs: dict[str, Tensor]) -> dict[str, float]:
    """AUROC is no mean over samples, so it needs the whole split: how often a positive outranks a negative."""
    areas = []
    for logits, y in zip(outputs["_logits"].T, outputs["_y"].T, strict=True):
        positives, negatives = logits[y == 1], logits[y == 0].sort().values
        below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
        areas.append(below.sum() / (2 * len(positives) * len(negatives)))
    return {"auroc": float(torch.stack(areas).nanmean())}
