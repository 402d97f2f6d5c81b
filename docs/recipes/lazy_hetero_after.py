"""The same model as a task. train.py warms the lazy layers up, and batches graphs that lack a type rightly."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import GATConv, HeteroConv, Linear, SAGEConv, global_mean_pool


def make_graph(has_tag: bool) -> HeteroData:
    graph = HeteroData(y=torch.tensor([int(has_tag)]))
    graph["token"].x = torch.randn(4, 3)
    graph["token", "next", "token"].edge_index = torch.tensor([[0, 1, 2], [1, 2, 3]])
    if has_tag:
        graph["tag"].x = torch.ones(1, 2)
        graph["tag", "on", "token"].edge_index = torch.tensor([[0, 0], [1, 2]])
        graph["token", "has", "tag"].edge_index = torch.tensor([[1, 2], [0, 0]])
    return graph


def load_data(options: Any) -> dict[str, list[HeteroData]]:
    return {split: [make_graph(n % 3 == 1) for n in range(count)] for split, count in (("train", 600), ("val", 90))}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = HeteroConv(
            {
                ("token", "next", "token"): SAGEConv(-1, 16),
                ("tag", "on", "token"): GATConv((-1, -1), 16, add_self_loops=False),
                ("token", "has", "tag"): SAGEConv((-1, -1), 16),
            }
        )
        self.head = Linear(-1, 2)

    def forward(self, batch: Any) -> Tensor:
        tokens = self.conv(batch.x_dict, batch.edge_index_dict)["token"].relu()
        return self.head(global_mean_pool(tokens, batch["token"].batch, batch.num_graphs))


def build_model(options: Any, spec: Any) -> nn.Module:
    return Model()


def step(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    logits = model(batch)
    return {
        "loss": nn.functional.cross_entropy(logits, batch.y, reduction="none"),
        "accuracy": logits.argmax(1) == batch.y,
    }
