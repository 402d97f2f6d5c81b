"""Predict a class, labels or numbers for each of many graphs. This file is yours to rewrite; see README.md."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import AttentionalAggregation, HeteroConv, Linear, SAGEConv, global_add_pool, global_max_pool
from torch_geometric.utils import scatter

from example.features import Standardise, feature_scales
from example.graph_data import read_graphs, read_new_graphs, with_ids_and_no_targets
from example.targets import Target, describe_targets, stack_targets, stratified_fold, with_known_targets


@dataclass
class Options:
    data: Path | None = None  # a TU folder, a saved list of Data or HeteroData, or a saved InMemoryDataset
    embeddings: bool = False  # predict.py also writes each graph's embedding
    target: Literal["auto", "classes", "multi_label", "regression"] = "auto"  # auto chooses from the graphs' y
    fold: int = 0  # which fifth of the graphs is the test split, 0 to 4
    hidden: int = 64
    layers: int = 4
    dropout: float = 0.1  # share of nodes whose features are hidden in training, except in regression


class Splits(dict[str, list[HeteroData]]):
    found: dict[str, Any]  # what `describe` says of their features and targets


def prepare_data(options: Options) -> None:
    """Download or cache here. Since this exists, load_data runs on all ranks at once."""


def load_data(options: Options) -> Splits:
    graphs = read_graphs(options.data, prefers_numbers=options.target == "regression")
    targets = stack_targets(graphs)
    parts = stratified_fold(targets, options.fold)
    data = Splits({split: [graphs[index] for index in part] for split, part in parts.items()})
    data.found = describe_targets(options.target, targets, targets[parts["train"]])
    data.found |= {"given_widths": graphs.given_widths, "required": graphs.required}
    return data


def load_inputs(options: Options, spec: dict[str, Any], samples: Any = None) -> list[HeteroData]:
    return with_ids_and_no_targets(read_new_graphs(options.data if samples is None else samples, spec))


def load_test(options: Options, spec: dict[str, Any]) -> list[HeteroData]:
    return with_known_targets(read_new_graphs(options.data, spec), spec)


def describe(data: Splits) -> dict[str, Any]:
    graphs = [graph for split in data.values() for graph in split]
    return {  # sorted, because a set's order differs between processes
        "widths": dict(sorted({kind: nodes.x.shape[1] for g in graphs for kind, nodes in g.node_items()}.items())),
        "relations": sorted({relation for graph in graphs for relation in graph.edge_types}),
        "scales": feature_scales([data["train"], graphs]),
        "usual_nodes": sum(graph.num_nodes for graph in data["train"]) / len(data["train"]),
        "summary": f"Target: {data.found['target']}, with {data.found['outputs']} output(s). --target sets it.",
        **data.found,
    }


class EdgeMessages(nn.Module):
    """For a relation whose edges have attributes: each message depends on the sender and on the edge."""

    def __init__(self, size: int, scales: Tensor) -> None:
        super().__init__()
        self.sender, self.edge = Linear(-1, size), nn.Sequential(Standardise(scales), Linear(-1, size))
        self.out = Linear(-1, size, bias=False)

    def forward(self, x: Any, edge_index: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        senders, receivers = x if isinstance(x, tuple) else (x, x)
        messages = self.sender(senders)[edge_index[0]] + (0 if edge_attr is None else self.edge(edge_attr))
        return self.out(scatter(messages.relu(), edge_index[1], dim_size=len(receivers)))


def convolution(size: int, scales: Tensor | None) -> nn.Module:
    # With no bias, an empty relation adds nothing, as an absent one does. SAGEConv takes two node types; a layer
    # that adds self-loops needs add_self_loops=False on such a relation.
    if scales is None:
        return SAGEConv(-1, size, aggr="sum", root_weight=False, bias=False)
    return EdgeMessages(size, scales)


class Layer(nn.Module):
    def __init__(self, size: int, spec: dict[str, Any]) -> None:
        super().__init__()
        self.node_types = list(spec["widths"])
        self.conv = HeteroConv({r: convolution(size, spec["scales"].get(r)) for r in spec["relations"]})
        self.roots = nn.ModuleList(Linear(-1, size) for _ in self.node_types)
        self.updates = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(size), nn.ReLU(), Linear(-1, size)) for _ in self.node_types
        )

    def forward(self, nodes: dict[str, Tensor], batch: Any) -> dict[str, Tensor]:
        edges, attributes = (batch.collect(name, allow_empty=True) for name in ("edge_index", "edge_attr"))
        messages = self.conv(nodes, edges, edge_attr_dict=attributes)
        parts = zip(self.node_types, self.roots, self.updates, strict=True)
        return {k: nodes[k] + update(root(nodes[k]) + messages.get(k, 0)) for k, root, update in parts if k in nodes}


class Model(nn.Module):
    """Lazy layers (-1) learn their input sizes from the data; train.py warms them up."""

    def __init__(self, options: Options, spec: dict[str, Any]) -> None:
        super().__init__()
        size, self.node_types, self.usual_nodes = options.hidden, list(spec["widths"]), spec["usual_nodes"]
        self.target, self.writes_embeddings = Target(spec), options.embeddings
        self.encoders = nn.ModuleList(
            nn.Sequential(Standardise(spec["scales"][k]), Linear(-1, size)) for k in self.node_types
        )
        self.hide_nodes = nn.Dropout1d(0 if spec["target"] == "regression" else options.dropout)
        self.layers = nn.ModuleList(Layer(size, spec) for _ in range(options.layers))
        self.attend = AttentionalAggregation(Linear(-1, 1, bias=False))
        self.head = nn.Sequential(nn.LayerNorm(2 * size), Linear(-1, size), nn.ReLU(), Linear(-1, spec["outputs"]))
        self.per_node = Linear(-1, spec["outputs"]) if spec["target"] == "regression" else None  # a number may be a sum

    def forward(self, batch: Any, with_embeddings: bool = False) -> Any:
        features, graphs = batch.x_dict, batch.num_graphs
        encoders = zip(self.node_types, self.encoders, strict=True)
        nodes = {kind: self.hide_nodes(encode(features[kind])) for kind, encode in encoders if kind in features}
        for layer in self.layers:
            nodes = layer(nodes, batch)
        x = torch.cat(list(nodes.values()))
        graph = torch.cat([batch[kind].batch for kind in nodes])  # a heterogeneous batch has one per node type
        embeddings = torch.cat([self.attend(x, graph, dim_size=graphs), global_max_pool(x, graph, graphs)], 1)
        sums = global_add_pool(self.per_node(x), graph, graphs) / self.usual_nodes if self.per_node else 0
        outputs = self.target.in_own_units(self.head(embeddings) + sums)
        return (outputs, embeddings) if with_embeddings else outputs


def build_model(options: Options, spec: dict[str, Any]) -> nn.Module:
    return Model(options, spec)


def step(model: Model, batch: Any) -> dict[str, Tensor]:
    return model.target.scores(model(batch), batch.target)


def predict(model: Model, batch: Any) -> dict[str, Any]:
    outputs, embeddings = model(batch, with_embeddings=True)
    columns = getattr(batch, "ids", {}) | model.target.predictions(outputs)
    return columns | {"embedding": embeddings} if model.writes_embeddings else columns
