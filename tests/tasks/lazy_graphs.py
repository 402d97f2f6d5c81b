"""The lazy hetero GNN that DDP refuses: GCN, SAGE and GAT with -1 inputs, attention pooling and a multi-label loss."""

from dataclasses import dataclass

import torch
from torch import nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import AttentionalAggregation, GATConv, GCNConv, HeteroConv, Linear, SAGEConv


@dataclass
class Options:
    oddities: bool = False  # a relation in one graph, a type only in validation, a training branch and a dead one
    labelled: bool = True


def make_graph(number, options):
    generator = torch.Generator().manual_seed(number)
    counts = {"token": 3 + number % 4, "property": 1 + number % 3, "sink": 1}
    relations = [
        ("token", "next", "token"),
        ("token", "has", "property"),
        ("property", "of", "token"),
        ("token", "to", "sink"),
        ("property", "to", "sink"),
    ]
    if options.oddities and number == 17:
        relations.append(("token", "calls", "token"))
    if options.oddities and number == 104:
        counts["comment"] = 2
        relations.append(("comment", "on", "token"))
    graph = HeteroData()
    for kind, count in counts.items():
        graph[kind].x = torch.randn(count, len(kind), generator=generator)
    for relation in relations:
        graph[relation].edge_index = torch.stack(
            [torch.randint(counts[end], (4,), generator=generator) for end in relation[::2]]
        )
    if options.labelled:
        graph.y = (graph["token"].x[:1, :3] > 0).float()
    return graph


def load_data(options):
    ranges = {"train": range(29), "val": range(100, 107), "test": range(200, 205)}
    return {split: [make_graph(number, options) for number in numbers] for split, numbers in ranges.items()}


def load_inputs(options, spec):
    return [make_graph(number, Options(labelled=False)) for number in range(200, 205)]


class Model(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.convs = nn.ModuleList()
        for _ in range(2):
            convs = {
                ("token", "next", "token"): GCNConv(-1, 8),
                ("token", "has", "property"): SAGEConv((-1, -1), 8),
                ("property", "of", "token"): GATConv((-1, -1), 8, add_self_loops=False),
                ("token", "to", "sink"): GATConv((-1, -1), 8, add_self_loops=False),
                ("property", "to", "sink"): SAGEConv((-1, -1), 8),
            }
            if options.oddities:
                convs["token", "calls", "token"] = SAGEConv(-1, 8)
            if options.oddities and not self.convs:
                convs["comment", "on", "token"] = SAGEConv((-1, -1), 8)
            self.convs.append(HeteroConv(convs))
        self.pool, self.head = AttentionalAggregation(Linear(-1, 1)), Linear(-1, 3)
        self.oddities = options.oddities
        if options.oddities:
            self.auxiliary, self.dead, self.dead_too = Linear(-1, 3), Linear(-1, 3), nn.LazyBatchNorm1d()

    def forward(self, batch):
        nodes = batch.x_dict
        for conv in self.convs:
            nodes = {kind: x.tanh() for kind, x in conv(nodes, batch.edge_index_dict).items()}
        pooled = self.pool(nodes["token"], batch["token"].batch, dim_size=batch.num_graphs) + nodes["sink"]
        return self.head(pooled) + (self.auxiliary(pooled) if self.oddities and self.training else 0)


def build_model(options, spec):
    return Model(options)


def step(model, batch):
    logits = model(batch)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.y, reduction="none")
    return {"loss": loss, "accuracy": (logits > 0) == batch.y}


def predict(model, batch):
    return {"logits": model(batch)}
