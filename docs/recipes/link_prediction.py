"""Link prediction. Samples are edges to predict; messages pass over other edges, so no answer leaks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torch_geometric.nn import SAGEConv

NODES = 1000


def all_edges() -> Tensor:
    """A ring in which near nodes are linked, in a fixed random order."""
    source = torch.arange(NODES).repeat(8)
    edges = torch.stack([source, (source + 1 + torch.arange(len(source)) // NODES) % NODES], 1)
    return edges[torch.randperm(len(edges), generator=torch.Generator().manual_seed(0))]


def load_data(options: Any) -> dict[str, TensorDataset]:
    return {"train": TensorDataset(all_edges()[5000:7500]), "val": TensorDataset(all_edges()[7500:])}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        known = all_edges()[:5000].T
        self.edges = nn.Buffer(torch.cat([known, known.flip(0)], 1))
        self.embed, self.first, self.second = nn.Embedding(NODES, 32), SAGEConv(-1, 32), SAGEConv(-1, 32)

    def forward(self, source: Tensor, destination: Tensor) -> Tensor:
        nodes = self.second(self.first(self.embed.weight, self.edges).relu(), self.edges)
        return (nodes[source] * nodes[destination]).sum(-1)


def build_model(options: Any, spec: Any) -> nn.Module:
    return Model()


def step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    source, destination = batch[0].T
    negative = torch.randint_like(destination, NODES)  # seeded by train.py, so the same on any number of ranks
    true, false = model(source, torch.stack([destination, negative]))
    return {"loss": nn.functional.softplus(false - true), "accuracy": true > false}
