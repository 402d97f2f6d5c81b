"""Two encoders that learn to match their inputs, as CLIP's do. Each sample's negatives are the whole global batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load_data(options: Any) -> dict[str, TensorDataset]:
    things = torch.randn(1280, 6)
    pictures, captions = things @ torch.randn(6, 12), (things @ torch.randn(6, 10)).tanh()
    return {
        "train": TensorDataset(pictures[:1024], captions[:1024]),
        "val": TensorDataset(pictures[1024:], captions[1024:]),
    }


class Encoders(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pictures = nn.Sequential(nn.LazyLinear(32), nn.GELU(), nn.LazyLinear(8))
        self.captions = nn.Sequential(nn.LazyLinear(32), nn.GELU(), nn.LazyLinear(8))
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def build_model(options: Any, spec: Any) -> nn.Module:
    return Encoders()


def step(model: Encoders, batch: list[Tensor]) -> dict[str, Tensor]:
    pictures = nn.functional.normalize(model.pictures(batch[0])) * model.log_scale.exp()
    return {"_pictures": pictures, "_captions": nn.functional.normalize(model.captions(batch[1]))}


def batch_loss(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    scores = outputs["_pictures"] @ outputs["_captions"].T  # of all ranks' samples
    own = torch.arange(len(scores), device=scores.device)
    loss = nn.functional.cross_entropy(scores, own) + nn.functional.cross_entropy(scores.T, own)
    return {"loss": loss / 2, "accuracy": (scores.argmax(1) == own).float().mean()}
