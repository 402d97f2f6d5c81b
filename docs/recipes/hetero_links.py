"""Link prediction on a heterogeneous graph, with sampled neighbours and a ranking score.

It uses example/neighbours.py of the hetero_node example. Run with --best-by val/mrr --best-mode max
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

from example.neighbours import NeighbourSampler

USERS, ITEMS, TASTES, NEGATIVES = 300, 200, 10, 9
RELATIONS = [("user", "likes", "item"), ("item", "liked_by", "user")]


def all_likes() -> Tensor:
    """Users like the items of their own taste."""
    generator = torch.Generator().manual_seed(0)
    user = torch.randint(USERS, (4000,), generator=generator)
    item = torch.randint(ITEMS // TASTES, user.shape, generator=generator) * TASTES + user % TASTES
    likes = torch.stack([user, item], 1).unique(dim=0)
    return likes[torch.randperm(len(likes), generator=generator)]


def load_data(options: Any) -> dict[str, list[Tensor]]:
    """Samples are links to predict. Messages pass over the others, so that no answer leaks."""
    return {"train": list(all_likes()[1500:-300]), "val": list(all_likes()[-300:])}


def collate(samplers: dict[str, NeighbourSampler], links: list[Tensor]) -> tuple[HeteroData, HeteroData]:
    users, items = torch.stack(links).T
    candidates = torch.cat([items[:, None], torch.randint(ITEMS, (len(items), NEGATIVES))], 1)  # the true one is first
    return samplers["user"](users.tolist()), samplers["item"](candidates.flatten().tolist())


def build_collate(options: Any, data: Any, split: str) -> Any:
    graph, known = HeteroData(), all_likes()[:1500].T
    graph["user"].num_nodes, graph["item"].num_nodes = USERS, ITEMS
    graph[RELATIONS[0]].edge_index, graph[RELATIONS[1]].edge_index = known, known.flip(0)
    return partial(collate, {kind: NeighbourSampler(graph, kind, [5, 5]) for kind in graph.node_types})


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.ModuleDict({"user": nn.Embedding(USERS, 32), "item": nn.Embedding(ITEMS, 32)})
        self.convs = nn.ModuleList(HeteroConv({r: SAGEConv(-1, 32) for r in RELATIONS}) for _ in range(2))

    def forward(self, sampled: HeteroData, kind: str) -> Tensor:
        nodes = {name: embed(sampled[name].n_id) for name, embed in self.embed.items()}
        for conv in self.convs:
            nodes = conv(nodes, sampled.edge_index_dict)
        return nodes[kind][: sampled[kind].batch_size]


def build_model(options: Any, spec: Any) -> nn.Module:
    return Encoder()


def step(model: nn.Module, batch: tuple[HeteroData, HeteroData]) -> dict[str, Tensor]:
    users, candidates = model(batch[0], "user"), model(batch[1], "item")
    scores = (users[:, None] * candidates.view(len(users), 1 + NEGATIVES, -1)).sum(2)
    rank = (scores >= scores[:, :1]).sum(1)
    return {"loss": -scores.log_softmax(1)[:, 0], "mrr": 1 / rank}
