"""Graphs for the example task: generated, from a TU folder, or from a file. Nothing is written anywhere."""

from __future__ import annotations

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import BaseStorage, EdgeStorage, NodeStorage

WALKS = 8  # how many of a TU node's features come from random walks


def links_to_sink(count: int) -> Tensor:
    return torch.stack([torch.arange(count), torch.zeros(count, dtype=torch.long)])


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


def read_graphs(path: Path, node_width: int = 0) -> list[HeteroData]:
    if not path.exists():
        raise SystemExit(f"--data {path} does not exist.")
    return read_tu_folder(path, node_width) if path.is_dir() else read_graph_file(path)


def return_chances(edges: Tensor, nodes: int) -> Tensor:
    """How likely a random walk is back after 2, 3, ... steps. That shows rings, which passing messages cannot see."""
    if nodes > 500:  # the cost is cubic
        return torch.zeros(nodes, WALKS)
    links = torch.zeros(nodes, nodes).index_put_((edges[0], edges[1]), torch.ones(()))
    walk = move = links / links.sum(1, keepdim=True).clamp(min=1)
    chances = torch.stack([(walk := walk @ move).diagonal() for _ in range(WALKS)], 1)
    return 3 * chances  # about as large as the other features


def read_tu_folder(folder: Path, node_width: int) -> list[HeteroData]:
    """One relation for each edge label, and a sink that hears every node. Graph labels are optional.

    PyG's reader renumbers labels by what each folder holds, so a model would misread new data. This one keeps them.
    """
    found = [*folder.glob("[!.]*_A.txt"), *folder.glob("raw/[!.]*_A.txt")]
    if len(found) != 1:
        raise SystemExit(f"{folder} must hold one TU data set, as raw/NAME_A.txt and so on, but holds {len(found)}.")

    def table(name: str, rows: int | None = None, dtype: Any = np.int64) -> Tensor:
        file = found[0].with_name(found[0].name.removesuffix("A.txt") + f"{name}.txt")
        if rows is not None and not file.exists():
            return torch.zeros(rows, 0, dtype=torch.long)
        try:
            values = torch.from_numpy(np.loadtxt(file, dtype, delimiter=",", ndmin=2, encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise SystemExit(f"Cannot read {file}: {error}") from None
        if rows not in (None, len(values)):
            raise SystemExit(f"{file} has {len(values)} rows, but the other files call for {rows}.")
        return values

    edges, owner = table("A").T - 1, table("graph_indicator")[:, 0] - 1
    ordered = owner[0] == 0 and owner.diff().ge(0).all() and edges.min() >= 0 and edges.max() < len(owner)
    if not ordered or (owner[edges[0]] != owner[edges[1]]).any():
        raise SystemExit(f"In {folder}, nodes and graphs must count from 1, in order, and no edge may join two graphs.")
    node_labels, sizes = table("node_labels", len(owner)), owner.bincount()
    if node_labels.shape[1] > 1 or node_labels.lt(0).any():
        raise SystemExit(f"In {folder}, each node label must be one number from 0.")
    one_hot = [nn.functional.one_hot(labels) for labels in node_labels.T]
    home, order = owner[edges[0]].sort(stable=True)
    local = edges[:, order] - (sizes.cumsum(0) - sizes)[home]
    edge_counts = home.bincount(minlength=len(sizes)).tolist()
    walks = torch.cat(list(map(return_chances, local.split(edge_counts, 1), sizes.tolist())))
    x = torch.cat([torch.ones(len(owner), 1), walks, table("node_attributes", len(owner), np.float32), *one_hot], 1)
    x = nn.functional.pad(x, (0, max(0, node_width - x.shape[1])))  # new data may lack the highest labels

    kinds = table("edge_labels", edges.shape[1])[order, :1].sum(1)
    graphs = [HeteroData(y=y) if len(y) else HeteroData() for y in table("graph_labels", len(sizes))]
    for graph, features in zip(graphs, x.split(sizes.tolist()), strict=True):
        graph["node"].x, graph["sink"].x = features, torch.ones(1, 1)
        graph["node", "to", "sink"].edge_index = links_to_sink(len(features))
    for kind in kinds.unique().tolist():
        chosen = kinds == kind
        for graph, part in zip(graphs, local[:, chosen].split(home[chosen].bincount().tolist(), 1), strict=False):
            if part.numel():
                graph["node", f"label{abs(kind)}{'n' * (kind < 0)}", "node"].edge_index = part
    return graphs


def read_graph_file(path: Path) -> list[HeteroData]:
    """A file from torch.save(list_of_hetero_data, path). It is read as data: no code in it can run."""
    try:
        with torch.serialization.safe_globals([HeteroData, BaseStorage, NodeStorage, EdgeStorage]):
            graphs = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        graphs = None
    if not isinstance(graphs, list | tuple) or not all(isinstance(graph, HeteroData) for graph in graphs):
        raise SystemExit(f"{path} must be a saved list of HeteroData that hold only tensors, numbers and text.")
    for store in (store for graph in graphs for store in graph.node_stores):
        x = store.x if "x" in store else torch.ones(store.num_nodes or 0, 1)
        store.x = x.float().reshape(len(x), math.prod(x.shape[1:]))
    return list(graphs)
