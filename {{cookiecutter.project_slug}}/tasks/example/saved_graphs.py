"""Graphs as PyG users have them, in a file or in memory, brought into the one form that the model reads."""

from __future__ import annotations

import copy
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from example.torch_files import Inert, from_numpy, load_as_data

ID_NAME = re.compile(r"(.*_)?(id|idx|name)s?", re.IGNORECASE)


def read_saved_graphs(path: Path) -> list[HeteroData]:
    """One graph or a list of them, an InMemoryDataset, or such a dataset's processed file or root folder."""
    if not path.exists():
        raise SystemExit(f"--data {path} does not exist.")
    content = load_as_data(processed_file(path) if path.is_dir() else path)
    held = getattr(content, "state", None) if isinstance(content, Inert) else None
    if isinstance(held, dict) and "slices" in held:
        if held.get("transform") is not None:
            raise SystemExit(f"The dataset in {path} has a transform, which is code. Save list(dataset) instead.")
        graphs = separate(held.get("_data", held.get("data")), held["slices"])
        content = [graphs[index] for index in from_numpy(held.get("_indices")) or range(len(graphs))]
    elif isinstance(content, tuple) and len(content) > 1 and isinstance(content[1], dict | None):
        content = separate(content[0], content[1])
    return as_graphs(content, str(path))


def processed_file(root: Path) -> Path:
    found = [*root.glob("processed/[!.]*.pt"), *root.glob("*/processed/[!.]*.pt")]
    found = sorted(file for file in found if file.stem not in ("pre_filter", "pre_transform"))
    if len(found) != 1:
        held = ", ".join(map(str, found[:5])) or "no processed/NAME.pt of a PyG dataset, and no TU file NAME_A.txt"
        raise SystemExit(f"{root} holds {held}. Give --data one file, such as that of torch.save(list(dataset), path).")
    return found[0]


def separate(joined: Any, slices: Any) -> list[Any]:
    if isinstance(joined, dict):
        is_hetero = all(isinstance(store, dict) for store in joined.values())
        joined = (HeteroData if is_hetero else Data).from_dict(joined)
    if not isinstance(joined, Data | HeteroData):
        return []
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = joined, slices
    return list(dataset)


def as_graphs(given: Any, source: str) -> list[HeteroData]:
    """One graph, a list or a dataset. The given graphs are not changed."""
    graphs = [given] if isinstance(given, Data | HeteroData) else list(given) if hasattr(given, "__len__") else [given]
    others = [graph for graph in graphs if not isinstance(graph, Data | HeteroData)]
    if others or not graphs:
        found = getattr(others[0], "origin", type(others[0]).__name__) if others else "no graph"
        raise SystemExit(
            f"{source} must be a saved list of HeteroData or Data, or an InMemoryDataset, but holds {found}. "
            "For a subclass of Data, use Data(**graph.to_dict())."
        )
    return [with_float_rows(as_hetero(with_plain_values(graph, source))) for graph in graphs]


def with_plain_values(graph: Data | HeteroData, source: str) -> Data | HeteroData:
    graph = copy.copy(graph)
    for store in graph.stores:
        if "edge_index" not in store and ("adj_t" in store or "adj" in store):
            raise SystemExit(f"In {source}, a graph's edges are a matrix. Give them as edge_index.")
        for name in list(store):
            value = store[name] = from_numpy(store[name])
            if name in ("x", "edge_attr", "edge_index", "y") and not isinstance(value, Tensor | int | float | list):
                raise SystemExit(f"In {source}, a graph's {name} is no plain tensor. Save it as one.")
            if isinstance(value, Inert):
                del store[name]
    return graph


def as_hetero(graph: Data | HeteroData) -> HeteroData:
    """A plain graph gets the type "node" and the relation "to"."""
    if isinstance(graph, HeteroData):
        return graph
    hetero = HeteroData()
    hetero["node"].num_nodes = graph.num_nodes
    for name, value in graph.items():
        if name in ("edge_index", "edge_attr", "edge_weight"):
            hetero["node", "to", "node"][name] = value
        elif name == "x" or name.endswith("_mask") or (name == "y" and "train_mask" in graph):
            hetero["node"][name] = value
        elif name == "y" or is_id(name, value):
            hetero.stores[0][name] = value
    return hetero


def is_id(name: str, value: Any) -> bool:
    """Any text, such as smiles, and any attribute with a name such as id, mol_id, idx or name."""
    first = value[0] if isinstance(value, list) and value else value
    return name != "y" and (isinstance(first, str) or bool(ID_NAME.fullmatch(name)))


def ids_in(store: Any, count: int) -> dict[str, list[str]]:
    """The store's IDs that have this many values, as text."""
    ids = {}
    for name in (name for name in store if is_id(name, store[name])):
        values = store[name].flatten().tolist() if isinstance(store[name], Tensor) else store[name]
        ids[name] = list(map(str, values if isinstance(values, list | tuple) else [values]))
    return {name: values for name, values in ids.items() if len(values) == count}


def with_float_rows(graph: HeteroData) -> HeteroData:
    for store in graph.stores:
        if "edge_weight" in store and "edge_attr" not in store:
            store.edge_attr = store.edge_weight
        for name in (name for name in ("x", "edge_attr") if name in store):
            values = torch.as_tensor(store[name]).to_dense().float()
            store[name] = values.reshape(len(values), math.prod(values.shape[1:]))
        if "edge_attr" in store and len(store.edge_attr) == 0 and store.edge_attr.shape[1] == 1:
            del store.edge_attr  # such as torch.tensor([]), which has no width
    return graph
