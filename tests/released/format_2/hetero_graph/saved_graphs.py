"""Graphs from a file of torch.save. It is read as data: no code in it can run."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import BaseStorage, EdgeStorage, GlobalStorage, NodeStorage

GRAPH_CLASSES = [Data, HeteroData, BaseStorage, GlobalStorage, NodeStorage, EdgeStorage, DataEdgeAttr, DataTensorAttr]


class Inert:
    """Stands in for every other class or function that the file names, such as a dataset's class."""

    def __init__(self, *arguments: Any) -> None:
        pass


def load_as_data(path: Path) -> Any:
    """What the file holds, or None if it cannot be read."""
    try:
        with torch.serialization.safe_globals([*GRAPH_CLASSES, range]):
            others = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(type("Inert", (Inert,), {}), name) for name in others]):
                return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        return None


def read_saved_graphs(path: Path) -> list[HeteroData]:
    """One graph or a list of them, an InMemoryDataset, or the file in which such a dataset keeps its graphs."""
    content = load_as_data(path)
    if isinstance(content, Inert) and hasattr(content, "slices"):
        held = vars(content)
        if held.get("transform") is not None:
            raise SystemExit(f"The dataset in {path} has a transform, which is code. Save list(dataset) instead.")
        graphs = separate(held.get("_data", held.get("data")), held["slices"])
        content = [graphs[index] for index in held.get("_indices") or range(len(graphs))]
    elif isinstance(content, tuple) and len(content) > 1 and isinstance(content[1], dict | None):
        content = separate(content[0], content[1])
    graphs = [content] if isinstance(content, Data | HeteroData) else content
    if not graphs or not isinstance(graphs, list | tuple) or not all(isinstance(g, Data | HeteroData) for g in graphs):
        raise SystemExit(
            f"{path} must be a saved list of HeteroData or Data, or a saved InMemoryDataset, "
            "that holds only tensors, numbers and text."
        )
    return [tidy(as_hetero(graph), path) for graph in graphs]


def separate(joined: Any, slices: Any) -> list[Any]:
    if isinstance(joined, dict):
        is_hetero = all(isinstance(store, dict) for store in joined.values())
        joined = (HeteroData if is_hetero else Data).from_dict(joined)
    if not isinstance(joined, Data | HeteroData):
        return []
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = joined, slices
    return list(dataset)


def as_hetero(graph: Data | HeteroData) -> HeteroData:
    """A plain graph gets the type "node" and the relation "to"."""
    if isinstance(graph, HeteroData):
        return graph
    hetero, edges = HeteroData(), ("node", "to", "node")
    hetero["node"].num_nodes = graph.num_nodes
    hetero[edges].edge_index = torch.zeros(2, 0, dtype=torch.long)
    for name, value in graph.items():
        if name in ("edge_index", "edge_attr", "edge_weight"):
            hetero[edges][name] = value
        elif name == "x" or name.endswith("_mask") or (name == "y" and "train_mask" in graph):
            hetero["node"][name] = value
        elif name == "y":
            hetero.y = value
    return hetero


def tidy(graph: HeteroData, path: Path) -> HeteroData:
    """Features become rows of floats."""
    for store in graph.stores:
        if "edge_weight" in store and "edge_attr" not in store:
            store.edge_attr = store.edge_weight
        for name in (name for name in ("x", "edge_attr", "edge_index", "y") if name in store):
            if not isinstance(store[name], Tensor | int | float | list):
                raise SystemExit(f"In {path}, a graph's {name} is no plain tensor. Save it as one.")
            if name in ("x", "edge_attr"):
                values = torch.as_tensor(store[name]).to_dense().float()
                store[name] = values.reshape(len(values), math.prod(values.shape[1:]))
        if "edge_attr" in store and len(store.edge_attr) == 0 and store.edge_attr.shape[1] == 1:
            del store.edge_attr  # such as torch.tensor([]), which has no width
    return graph
