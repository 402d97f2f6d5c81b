"""Classify the nodes of one large heterogeneous graph. This file is yours to rewrite; see README.md."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import HeteroConv, Linear, SAGEConv

from example.features import Standardise, feature_widths, offset_and_scale
from example.neighbours import NeighbourSampler
from example.node_data import chosen_nodes, read_graph, read_new_graph, with_reverse_relations
from example.saved_graphs import ids_in


@dataclass
class Options:
    data: Path | None = None  # a saved HeteroData or Data; one type has y and train_mask
    embeddings: bool = False  # predict.py also writes each node's embedding
    fanouts: tuple[int, ...] = (15, 15)  # for each layer: neighbours to sample per relation, or -1 for all
    hidden: int = 64
    dropout: float = 0.5


@dataclass
class Seeds:
    """A split. Its samples are node numbers, and `collate` turns a list of them into a batch."""

    sampler: NeighbourSampler
    nodes: Tensor
    ids: dict[str, list[str]] = field(default_factory=dict)  # of all nodes of their type, for predictions

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, index: int) -> int:
        return int(self.nodes[index])

    def collate(self, seeds: list[int]) -> HeteroData:
        batch = self.sampler(seeds)
        if self.ids:
            batch.ids = {name: [values[seed] for seed in seeds] for name, values in self.ids.items()}
        return batch


def prepare_data(options: Options) -> None:
    """Download or cache here. Since this exists, load_data runs on all ranks at once."""


def load_data(options: Options) -> dict[str, Seeds]:
    graph = with_reverse_relations(read_graph(options.data))
    labelled = [kind for kind, nodes in graph.node_items() if "y" in nodes and "train_mask" in nodes]
    if len(labelled) != 1:
        raise SystemExit(f"Exactly one node type must have y and train_mask, but these do: {labelled}.")
    nodes, sampler = graph[labelled[0]], NeighbourSampler(graph, labelled[0], options.fanouts)
    masks = {split: nodes[f"{split}_mask"] for split in ("train", "val", "test") if f"{split}_mask" in nodes}
    return {split: Seeds(sampler, chosen_nodes(nodes, mask, f"{split}_mask")) for split, mask in masks.items()}


def describe(data: dict[str, Seeds]) -> dict[str, Any]:
    graph, target = data["train"].sampler.graph, data["train"].sampler.target
    return {
        "target": target,
        "classes": 1 + max(int(graph[target].y[seeds.nodes].max()) for seeds in data.values()),
        "featureless": {kind: 0 if "x" in graph[kind] else graph[kind].num_nodes for kind in sorted(graph.node_types)},
        "relations": sorted(graph.edge_types),
        "given_widths": feature_widths([graph], with_edges=False),
        "scales": {kind: offset_and_scale([graph[kind].x]) for kind in sorted(graph.node_types) if "x" in graph[kind]},
    }


def load_inputs(options: Options, spec: dict[str, Any], samples: Any = None) -> Any:
    """Every node of a graph. `samples` are a graph of the caller's, or numbers of nodes in the graph of --data."""
    if samples is not None and not isinstance(samples[0], Data | HeteroData):
        return samples
    graph, target = read_new_graph(options.data if samples is None else samples, spec), spec["target"]
    count = graph[target].num_nodes
    ids = ids_in(graph.stores[0], count) | ids_in(graph[target], count)
    return Seeds(NeighbourSampler(graph, target, options.fanouts), torch.arange(count), ids)


def load_test(options: Options, spec: dict[str, Any]) -> Seeds:
    """The nodes in test_mask or, with no mask, all that have a label."""
    graph, target = read_new_graph(options.data, spec), spec["target"]
    nodes = graph[target]
    if "y" not in nodes or ("train_mask" in nodes and "test_mask" not in nodes):
        raise SystemExit(f"To be scored, '{target}' needs y. Beside a train_mask, it also needs a test_mask.")
    seeds = chosen_nodes(nodes, nodes.get("test_mask", nodes.y.flatten() >= 0), "test_mask")
    if (nodes.y[seeds] >= spec["classes"]).any():
        raise SystemExit(f"Training had only the classes 0 to {spec['classes'] - 1}. Give a test_mask without others.")
    return Seeds(NeighbourSampler(graph, target, options.fanouts), seeds)


def build_collate(options: Options, data: dict[str, Seeds], split: str) -> Callable[[list[int]], HeteroData]:
    return data[split].collate


def averaging(size: int) -> SAGEConv:
    """A layer that starts as the plain mean of the neighbours, which is a good guess when labels are few."""
    conv = SAGEConv(size, size, root_weight=False, bias=False)
    nn.init.eye_(conv.lin_l.weight)
    return conv


class Model(nn.Module):
    """Lazy layers (-1) learn their input sizes from the data; train.py warms them up."""

    def __init__(self, options: Options, spec: dict[str, Any]) -> None:
        super().__init__()
        size, self.target, self.node_types = options.hidden, spec["target"], list(spec["featureless"])
        scales, self.writes_embeddings = spec.get("scales", {}), options.embeddings
        self.scalers = nn.ModuleList(Standardise(scales[k]) if k in scales else nn.Identity() for k in self.node_types)
        self.encoders = nn.ModuleList(
            nn.Embedding.from_pretrained(0.01 * torch.randn(count, size), freeze=False) if count else Linear(-1, size)
            for count in spec["featureless"].values()
        )
        self.convs = nn.ModuleList(HeteroConv({r: averaging(size) for r in spec["relations"]}) for _ in options.fanouts)
        self.hide_nodes = nn.Dropout1d(options.dropout)  # so that no node's class rests on one neighbour, or on itself
        self.dropout, self.head = nn.Dropout(options.dropout), Linear(-1, spec["classes"])

    def forward(self, batch: HeteroData, with_embeddings: bool = False) -> Any:
        nodes = {}
        for kind, scale, encode in zip(self.node_types, self.scalers, self.encoders, strict=True):
            nodes[kind] = self.hide_nodes(encode(scale(batch[kind].get("x", batch[kind].n_id))))
        for conv in self.convs:
            messages = conv({kind: self.dropout(x) for kind, x in nodes.items()}, batch.edge_index_dict)
            nodes = {kind: nn.functional.elu(x + messages.get(kind, 0)) for kind, x in nodes.items()}
        seeds = nodes[self.target][: batch[self.target].batch_size]  # only they have their whole neighbourhood
        logits = self.head(self.dropout(seeds))
        return (logits, seeds) if with_embeddings else logits


def build_model(options: Options, spec: dict[str, Any]) -> nn.Module:
    return Model(options, spec)


def step(model: Model, batch: HeteroData) -> dict[str, Tensor]:
    logits = model(batch)
    target = batch[model.target].y[: len(logits)].long()
    loss = nn.functional.cross_entropy(logits, target, reduction="none")  # one a seed: train.py takes the mean
    return {"loss": loss, "accuracy": logits.argmax(1) == target}


def predict(model: Model, batch: HeteroData) -> dict[str, Any]:
    logits, embeddings = model(batch, with_embeddings=True)
    confidence, prediction = logits.softmax(1).max(1)
    columns = {"node": batch[model.target].n_id[: len(logits)], **getattr(batch, "ids", {})}
    columns |= {"prediction": prediction, "confidence": confidence}
    return columns | {"embedding": embeddings} if model.writes_embeddings else columns
