"""A GCN on one whole graph with few labels, as on Cora. Run with --epochs 50 --lr 0.02

A split that is one Data is a full batch: an epoch is one step, and more ranks do not make it faster.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import RandomNodeSplit
from torch_geometric.utils import to_undirected

PAPERS, TOPICS = 1400, 7


def load_data(options: Any) -> dict[str, Data]:
    """A paper's own features say little about its topic, but most of its citations stay within that topic."""
    topic = torch.arange(PAPERS) % TOPICS
    chance = torch.where(topic[:, None] == topic, 0.015, 0.0005)
    citations = to_undirected(chance.bernoulli().nonzero().T)
    graph = Data(x=torch.eye(TOPICS, 16)[topic] + 0.8 * torch.randn(PAPERS, 16), edge_index=citations, y=topic)
    graph = RandomNodeSplit("random", num_train_per_class=20, num_val=400, num_test=800)(graph)
    return {"train": graph, "val": graph, "test": graph}  # only the mask that step uses differs


class GCN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GCNConv(-1, 32, cached=True), GCNConv(32, TOPICS, cached=True)
        self.dropout = nn.Dropout(0.5)

    def forward(self, graph: Data) -> Tensor:
        hidden = self.dropout(self.first(graph.x, graph.edge_index).relu())
        return self.second(hidden, graph.edge_index)


def build_model(options: Any, spec: Any) -> nn.Module:
    return GCN()


def step(model: nn.Module, graph: Data, context: Any) -> dict[str, Tensor]:
    mask = graph[f"{context.split}_mask"]
    logits, y = model(graph)[mask], graph.y[mask]
    return {"loss": nn.functional.cross_entropy(logits, y, reduction="none"), "accuracy": logits.argmax(1) == y}
