"""A small regression task for variants to change: 26 training rows, in batches of 8, 8, 8 and 2, and 7 to validate."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset


def table(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed)) - 0.3
    return x, x[:, 0].cos() + x[:, 1] * x[:, 2]


class Rows:
    """$NAN and $BROKEN name a split and a row, as in train:7, that has no number or cannot be read."""

    def __init__(self, name, count, seed):
        self.name, (self.x, self.y) = name, table(count, seed)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        if os.environ.get("BROKEN") == f"{self.name}:{index}":
            raise OSError("the picture is cut short")
        return self.x[index], self.y[index] * (torch.nan if os.environ.get("NAN") == f"{self.name}:{index}" else 1)


def load_data(options):
    return {"train": Rows("train", 26, 0), "val": Rows("val", 7, 1)}


def tensors(options=None):
    return {"train": TensorDataset(*table(26, 0)), "val": TensorDataset(*table(7, 1))}


def seeded(model):
    generator = torch.Generator().manual_seed(2)
    for parameter in model.parameters():
        parameter.data = 0.4 * torch.randn(parameter.shape, generator=generator)
    return model


def network(*middle):
    return seeded(nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 1)))


def build_model(options, spec):
    return network()


def step(model, batch):
    return {"loss": (model(batch[0])[:, 0] - batch[1]).square()}
