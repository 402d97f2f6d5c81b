"""Link prediction on one whole heterogeneous graph, with a lazy to_hetero model. Run with --epochs 50 --lr 0.01"""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import SAGEConv, to_hetero
from torch_geometric.transforms import RandomLinkSplit, ToUndirected

USERS, FILMS, GENRES = 300, 200, 10
LIKES, LIKED_BY = ("user", "likes", "film"), ("film", "rev_likes", "user")


def load_data(options: Any) -> dict[str, HeteroData]:
    """Users like films of one genre. They have no features, so only their other links can tell which."""
    taste, genre = torch.randint(GENRES, (USERS, 1)), torch.randint(GENRES, (FILMS,))
    graph = HeteroData()
    graph["user"].x, graph["film"].x = torch.ones(USERS, 1), torch.randn(GENRES, 16)[genre]
    graph[LIKES].edge_index = (0.7 * (taste == genre)).bernoulli().nonzero().T
    split = RandomLinkSplit(
        edge_types=LIKES,
        rev_edge_types=LIKED_BY,  # or a held-out link would stay among the message edges, in reverse
        disjoint_train_ratio=0.3,  # the links to predict in training are no message edges either
    )
    return dict(zip(("train", "val", "test"), split(ToUndirected()(graph)), strict=True))


def describe(data: dict[str, HeteroData]) -> dict[str, Any]:
    return {"metadata": data["train"].metadata()}


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = SAGEConv((-1, -1), 32), SAGEConv((-1, -1), 32)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


def build_model(options: Any, spec: dict[str, Any]) -> nn.Module:
    return to_hetero(Encoder(), spec["metadata"])


def step(model: nn.Module, graph: HeteroData) -> dict[str, Tensor]:
    nodes = model(graph.x_dict, graph.edge_index_dict)
    (user, film), is_link = graph[LIKES].edge_label_index, graph[LIKES].edge_label  # half of them are negatives
    logits = (nodes["user"][user] * nodes["film"][film]).sum(1)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, is_link, reduction="none")
    return {"loss": loss, "accuracy": (logits > 0) == is_link}
