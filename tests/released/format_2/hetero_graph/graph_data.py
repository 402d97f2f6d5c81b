"""Graphs for the example task: generated, from a TU folder, or from a file. Nothing is written anywhere."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from saved_graphs import read_saved_graphs
from tu_folders import links_to_sink, read_tu_folder


def program_graphs(count: int, tokens: int) -> list[HeteroData]:
    """Chains of tokens with properties. The label says whether the tainted token comes just before the call.

    Every graph has one call and one taint, so the nodes alone say nothing: the answer is in the edges.
    """
    generator, kinds, graphs = torch.Generator().manual_seed(0), torch.eye(8), []
    for label in torch.randint(2, (count,), generator=generator).tolist():
        length = int(torch.randint(max(4, tokens // 2), tokens * 3 // 2 + 1, (), generator=generator))
        token_kinds = torch.randint(1, 8, (length,), generator=generator)
        owners = torch.randperm(length - 1, generator=generator)[: 2 + length // 4]
        token_kinds[owners[0 if label else 1] + 1] = 0  # the call follows the owner of property 0, or of another
        property_kinds = torch.randint(1, 4, (len(owners),), generator=generator)
        property_kinds[0] = 0  # the taint
        has = torch.stack([owners, torch.arange(len(owners))])
        graph = HeteroData(y=torch.tensor([label]))
        graph["token"].x = kinds[token_kinds]
        graph["property"].x = kinds[property_kinds, :4]
        graph["sink"].x = torch.ones(1, 1)
        graph["token", "next", "token"].edge_index = torch.stack([torch.arange(length - 1), torch.arange(1, length)])
        graph["token", "has", "property"].edge_index = has
        graph["property", "of", "token"].edge_index = has.flip(0)
        graph["token", "to", "sink"].edge_index = links_to_sink(length)
        graph["property", "to", "sink"].edge_index = links_to_sink(len(owners))
        graphs.append(graph)
    return graphs


def read_graphs(path: Path, node_width: int = 0, prefers_numbers: bool = False) -> list[HeteroData]:
    """The last two are for a TU folder: the training data's width, and whether its graph attributes are the targets."""
    if not path.exists():
        raise SystemExit(f"--data {path} does not exist.")
    if path.is_dir():
        return read_tu_folder(path, node_width, prefers_numbers)
    graphs = read_saved_graphs(path)
    for store in (store for graph in graphs for store in graph.node_stores if "x" not in store):
        store.x = torch.ones(store.num_nodes or 0, 1)
    return graphs


def feature_scales(sources: list[list[HeteroData]]) -> dict[Any, Tensor]:
    """Each node type's and relation's offsets and scales, from the first of the sources that has such features."""
    scales: dict[Any, Tensor] = {}
    for graphs in sources:
        parts = defaultdict(list)
        for graph in graphs:
            for key, store in (*graph.node_items(), *graph.edge_items()):
                values = store.get("x", store.get("edge_attr"))
                if values is not None and key not in scales:
                    parts[key].append(values)
        scales |= {key: offset_and_scale(key, values) for key, values in parts.items()}
    return dict(sorted(scales.items(), key=lambda item: str(item[0])))


def offset_and_scale(key: Any, parts: list[Tensor]) -> Tensor:
    """Only columns of a size that would hinder learning are changed."""
    filled = [part for part in parts if len(part)] or [torch.zeros(1, parts[0].shape[1])]
    if len({part.shape[1] for part in filled}) > 1:
        raise SystemExit(f"The features of {key} must have one width, but have {sorted({p.shape[1] for p in filled})}.")
    values = torch.cat(filled)
    largest, spread = values.abs().amax(0), values.std(0, correction=0)
    is_awkward = (largest > 5) | (largest < 0.05)
    scale = torch.maximum(spread, (values.amax(0) - values.amin(0)) / 8)  # a rare value must not blow up
    return torch.stack([values.mean(0) * is_awkward, scale.where(is_awkward & (scale > 0), 1)])


class Standardise(nn.Module):
    def __init__(self, scales: Tensor) -> None:
        super().__init__()
        self.offset, self.scale = nn.Buffer(scales[0].clone()), nn.Buffer(scales[1].clone())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.offset) / self.scale
