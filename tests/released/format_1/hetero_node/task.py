"""Classify the nodes of one large heterogeneous graph. This file is yours to rewrite; see README.md."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, Linear, SAGEConv

from neighbours import NeighbourSampler
from node_data import citation_graph, read_graph, with_reverse_relations


@dataclass
class Options:
    data: Path | None = field(default=None, metadata={"help": "a saved HeteroData; one type has y and train_mask"})
    fanouts: tuple[int, ...] = field(default=(15, 15), metadata={"help": "neighbours a relation; one layer each"})
    hidden: int = 64
    dropout: float = 0.5


@dataclass
class Seeds:
    """A split. Its samples are node numbers, and the sampler turns a list of them into a batch."""

    sampler: NeighbourSampler
    nodes: Tensor

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, index: int) -> int:
        return int(self.nodes[index])


def prepare_data(options: Options) -> None:
    """Download or cache here. Since this exists, load_data runs on all ranks at once."""


def load_graph(options: Options) -> HeteroData:
    return with_reverse_relations(read_graph(options.data) if options.data else citation_graph())


def load_data(options: Options) -> dict[str, Seeds]:
    graph = load_graph(options)
    labelled = [kind for kind, nodes in graph.node_items() if "y" in nodes and "train_mask" in nodes]
    if len(labelled) != 1:
        raise SystemExit(f"Exactly one node type must have y and train_mask, but these do: {labelled}.")
    nodes, sampler = graph[labelled[0]], NeighbourSampler(graph, labelled[0], options.fanouts)
    masks = {split: nodes[f"{split}_mask"] for split in ("train", "val", "test") if f"{split}_mask" in nodes}
    nodes.y = nodes.y.flatten()
    for split, mask in masks.items():
        if mask.dtype != torch.bool or mask.shape != nodes.y.shape or ((nodes.y < 0) | (nodes.y % 1 != 0))[mask].any():
            raise SystemExit(f"{split}_mask must be one bool a node, and its nodes' y one class number from 0 each.")
    return {split: Seeds(sampler, mask.nonzero()[:, 0]) for split, mask in masks.items()}


def describe(data: dict[str, Seeds]) -> dict[str, Any]:
    graph, target = data["train"].sampler.graph, data["train"].sampler.target
    return {
        "target": target,
        "classes": 1 + max(int(graph[target].y[seeds.nodes].max()) for seeds in data.values()),
        "featureless": {kind: 0 if "x" in graph[kind] else graph[kind].num_nodes for kind in sorted(graph.node_types)},
        "relations": sorted(graph.edge_types),
    }


def load_inputs(options: Options, spec: dict[str, Any]) -> Seeds:
    graph = load_graph(options)
    return Seeds(
        NeighbourSampler(graph, spec["target"], options.fanouts), torch.arange(graph[spec["target"]].num_nodes)
    )


def build_collate(options: Options, data: dict[str, Seeds], split: str) -> NeighbourSampler:
    return data[split].sampler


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
        self.encoders = nn.ModuleList(
            nn.Embedding.from_pretrained(0.01 * torch.randn(count, size), freeze=False) if count else Linear(-1, size)
            for count in spec["featureless"].values()
        )
        self.convs = nn.ModuleList(HeteroConv({r: averaging(size) for r in spec["relations"]}) for _ in options.fanouts)
        self.hide_nodes = nn.Dropout1d(options.dropout)  # so that no node's class rests on one neighbour, or on itself
        self.dropout, self.head = nn.Dropout(options.dropout), Linear(-1, spec["classes"])

    def forward(self, batch: HeteroData) -> Tensor:
        inputs = {kind: batch[kind].get("x", batch[kind].n_id) for kind in self.node_types}
        nodes = {k: self.hide_nodes(encode(inputs[k])) for k, encode in zip(inputs, self.encoders, strict=True)}
        for conv in self.convs:
            messages = conv({kind: self.dropout(x) for kind, x in nodes.items()}, batch.edge_index_dict)
            nodes = {kind: nn.functional.elu(x + messages.get(kind, 0)) for kind, x in nodes.items()}
        seeds = nodes[self.target][: batch[self.target].batch_size]  # only they have their whole neighbourhood
        return self.head(self.dropout(seeds))


def build_model(options: Options, spec: dict[str, Any]) -> nn.Module:
    return Model(options, spec)


def step(model: Model, batch: HeteroData) -> dict[str, Tensor]:
    logits = model(batch)
    target = batch[model.target].y[: len(logits)].long()
    loss = nn.functional.cross_entropy(logits, target, reduction="none")  # one a seed: train.py takes the mean
    return {"loss": loss, "accuracy": logits.argmax(1) == target}


def predict(model: Model, batch: HeteroData) -> dict[str, Any]:
    confidence, prediction = model(batch).softmax(1).max(1)
    return {"node": batch[model.target].n_id[: len(prediction)], "prediction": prediction, "confidence": confidence}
