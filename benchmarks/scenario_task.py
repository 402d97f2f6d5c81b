"""The small job that every system gets in scenarios.py, as a task for train.py. $SCENARIO picks its trouble."""

from __future__ import annotations

import os
import signal
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import Linear, global_add_pool

BATCH, RATE, SAMPLES = 8, 0.1, 32
CALLS = [0]


def scenario() -> str:
    return os.environ["SCENARIO"]


def epochs() -> int:
    return 20 if scenario() == "bits" else 2  # two steps can round alike by chance


def make_graph(number: int) -> HeteroData:
    generator = torch.Generator().manual_seed(number)
    graph = HeteroData(a={"x": torch.randn(3, 4, generator=generator)}, y=torch.randn(1, 4, generator=generator))
    graph.known = torch.arange(4)[None] <= (number % 4 if scenario() == "counts" else 3)
    if scenario() == "rare" and number % 8 == 5:
        graph["a", "rare", "a"].edge_index = torch.tensor([[0], [1]])
    return graph


def load_data(options: Any = None) -> dict[str, list[HeteroData]]:
    validation = range(100, 103 if scenario() == "uneven" else 104)
    return {"train": [make_graph(n) for n in range(SAMPLES)], "val": [make_graph(n) for n in validation]}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layer = Linear(-1 if scenario() == "lazy" else 4, 4)
        self.dropout = nn.Dropout(0.3 if scenario() in ("resume", "resize", "sigterm") else 0)

    def forward(self, batch: Any) -> Tensor:
        x = batch["a"].x
        for relation in batch.edge_types:
            source, destination = batch[relation].edge_index
            x = x.index_add(0, destination, x[source])
        return self.layer(self.dropout(global_add_pool(x, batch["a"].batch) / 3))


def build_model(options: Any = None, spec: Any = None) -> nn.Module:
    return Model()


def step(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    """$INTERRUPT is a signal that every rank gets in the middle of the second epoch."""
    CALLS[0] += model.training
    if CALLS[0] == 7 and model.training and "INTERRUPT" in os.environ:
        os.kill(os.getpid(), getattr(signal, os.environ["INTERRUPT"]))
    return {"loss": (model(batch) - batch.y).square()[batch.known]}
