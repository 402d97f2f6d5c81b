"""Classify heterogeneous graphs. This file is yours to rewrite; README.md lists what a task can define."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import AttentionalAggregation, HeteroConv, Linear, SAGEConv, global_max_pool

from graph_data import program_graphs, read_graphs


@dataclass
class Options:
    data: Path | None = field(default=None, metadata={"help": "a TU folder, or a saved list of HeteroData"})
    fold: int = field(default=0, metadata={"help": "which fifth of the graphs is the test split, 0 to 4"})
    hidden: int = 64
    layers: int = 4
    dropout: float = field(default=0.1, metadata={"help": "share of nodes whose features are hidden in training"})


def prepare_data(options: Options) -> None:
    """Download or cache here. Since this exists, load_data runs on all ranks at once."""


def load_inputs(options: Options, spec: dict[str, Any]) -> list[HeteroData]:
    if options.data is None:
        return program_graphs(count=2000, tokens=20)
    return read_graphs(options.data, node_width=spec.get("widths", {}).get("node", 0))


def load_data(options: Options) -> dict[str, list[HeteroData]]:
    graphs = load_inputs(options, spec={})
    for number, graph in enumerate(graphs):
        label = torch.as_tensor(getattr(graph, "y", [])).flatten().tolist()
        if len(label) != 1 or label[0] % 1:
            raise SystemExit(f"Graph {number} needs one whole number, its class, as its y, but has {label}.")
        graph.y = torch.tensor([int(label[0])])
    if options.fold not in range(5):
        raise SystemExit(f"--fold takes 0 to 4, not {options.fold}.")
    folds = list(torch.randperm(len(graphs), generator=torch.Generator().manual_seed(0)).tensor_split(5))
    test, rest = folds.pop(options.fold), torch.cat(folds)
    held_out = max(1, len(rest) // 10)
    parts = {"train": rest[held_out:], "val": rest[:held_out], "test": test}
    return {split: [graphs[index] for index in part.tolist()] for split, part in parts.items()}


def describe(data: dict[str, list[HeteroData]]) -> dict[str, Any]:
    graphs = [graph for split in data.values() for graph in split]
    return {  # sorted, because a set's order differs between processes
        "widths": dict(sorted({kind: nodes.x.shape[1] for g in graphs for kind, nodes in g.node_items()}.items())),
        "relations": sorted({relation for graph in graphs for relation in graph.edge_types}),
        "classes": sorted({int(graph.y) for graph in graphs}),
    }


class Layer(nn.Module):
    def __init__(self, options: Options, spec: dict[str, Any]) -> None:
        super().__init__()
        size = options.hidden
        # SAGEConv takes two node types. A layer that adds self-loops needs add_self_loops=False on such a relation.
        self.conv = HeteroConv({r: SAGEConv(-1, size, aggr="sum", root_weight=False) for r in spec["relations"]})
        self.roots = nn.ModuleList(Linear(-1, size) for _ in spec["widths"])
        self.updates = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(size), nn.ReLU(), Linear(-1, size)) for _ in spec["widths"]
        )

    def forward(self, nodes: dict[str, Tensor], edges: dict[Any, Tensor]) -> dict[str, Tensor]:
        messages = self.conv(nodes, edges)
        parts = zip(nodes.items(), self.roots, self.updates, strict=True)
        return {kind: x + update(root(x) + messages.get(kind, 0)) for (kind, x), root, update in parts}


class Model(nn.Module):
    """Lazy layers (-1) learn their input sizes from the data; train.py warms them up."""

    def __init__(self, options: Options, spec: dict[str, Any]) -> None:
        super().__init__()
        size, self.node_types = options.hidden, list(spec["widths"])
        self.classes = nn.Buffer(torch.tensor(spec["classes"]))  # the labels as the data has them
        self.encoders = nn.ModuleList(Linear(-1, size) for _ in self.node_types)
        self.hide_nodes = nn.Dropout1d(options.dropout)
        self.layers = nn.ModuleList(Layer(options, spec) for _ in range(options.layers))
        self.attend = AttentionalAggregation(Linear(-1, 1, bias=False))
        self.head = nn.Sequential(nn.LayerNorm(2 * size), Linear(-1, size), nn.ReLU(), Linear(-1, len(self.classes)))

    def forward(self, batch: Any) -> Tensor:
        nodes = {kind: encode(batch[kind].x) for kind, encode in zip(self.node_types, self.encoders, strict=True)}
        nodes = {kind: self.hide_nodes(x) for kind, x in nodes.items()}
        for layer in self.layers:
            nodes = layer(nodes, batch.edge_index_dict)
        x = torch.cat(list(nodes.values()))
        graph = torch.cat([batch[kind].batch for kind in nodes])  # a heterogeneous batch has one per node type
        pooled = [self.attend(x, graph, dim_size=batch.num_graphs), global_max_pool(x, graph, batch.num_graphs)]
        return self.head(torch.cat(pooled, 1))


def build_model(options: Options, spec: dict[str, Any]) -> nn.Module:
    return Model(options, spec)


def step(model: Model, batch: Any) -> dict[str, Tensor]:
    logits, target = model(batch), torch.searchsorted(model.classes, batch.y)
    smoothing = 0.2 if model.training else 0.0  # against learning noisy labels by heart
    # One loss a graph: train.py takes the mean.
    loss = nn.functional.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)
    return {"loss": loss, "accuracy": logits.argmax(1) == target}


def predict(model: Model, batch: Any) -> dict[str, Any]:
    confidence, best = model(batch).softmax(1).max(1)
    return {"prediction": model.classes[best], "confidence": confidence}
