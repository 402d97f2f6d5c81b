"""Samples that are graphs, or that hold some: scan their types, then batch them in the fastest way that equals PyG's.

`graph_collate` is train.py's GraphCollate class, which pads a graph with the types that it lacks.
"""

from __future__ import annotations

import copy
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ddp_extras import UserError
from ddp_extras.indices import under_subsets
from ddp_extras.packed_graphs import Columns, PackedGraphs, borrow_columns, copy_columns, has_stock_increments

# A position is a graph's place in a sample: () if the sample is the graph, (0,) for the first of a pair.
# A key names a store: a node type, a relation, or None for the graph's own attributes.
# A kind is (dtype, shape with 0 where graphs are joined), or ("number" | "object", ()).
Layouts = dict[Any, int]  # (position, key, ((attribute, kind, has content), ...)) -> the first sample with such a store
Types = dict[Any, dict[Any, dict[str, Any]]]  # position -> key -> attribute -> the value for a graph that lacks it
MOST_SIGNATURES = 10_000


def graphs_in(sample: Any, position: tuple[Any, ...] = ()) -> dict[Any, Any]:
    pyg = sys.modules.get("torch_geometric.data")  # never imported for its own sake
    if pyg and isinstance(sample, pyg.Data | pyg.HeteroData):
        return {position: sample}
    if not pyg or not isinstance(sample, Mapping | list | tuple):
        return {}
    keys = sample if isinstance(sample, Mapping) else range(len(sample))
    return {place: graph for key in keys for place, graph in graphs_in(sample[key], (*position, key)).items()}


def size_of(sample: Any) -> int:
    """Nodes and edges."""
    graphs = graphs_in(sample).values()
    nodes = sum(store.num_nodes or 0 for graph in graphs for store in graph.node_stores if store.can_infer_num_nodes)
    return int(nodes + sum(store.num_edges for graph in graphs for store in graph.edge_stores))


def is_plain_in_memory(dataset: Any) -> bool:
    """Whether this is a PyG InMemoryDataset that does nothing to a graph on access."""
    owners = [getattr(getattr(type(dataset), name, None), "__qualname__", "") for name in ("get", "__getitem__")]
    return owners == ["InMemoryDataset.get", "Dataset.__getitem__"] and dataset.transform is None


def own_columns(dataset: Any) -> Columns:
    with suppress(Exception):  # a storage of a form that is new to us is read graph by graph
        return borrow_columns(dataset) if is_plain_in_memory(under_subsets(dataset)) else {}
    return {}


def layouts_of(samples: Iterable[tuple[int, Any]]) -> Layouts:
    layouts: Layouts = {}
    classes: dict[Any, type] = {}
    seen: set[Any] = set()  # most stores are like an earlier one, and working out a layout is slow
    for number, sample in samples:
        for position, graph in graphs_in(sample).items():
            if classes.setdefault(position, own := type(graph)) is not own:
                raise UserError(f"graph {number} is a {own.__name__}, unlike the first. Use one class.")
            for store in graph.stores:
                signature = position, store._key, *store._mapping, *map(signature_of, store._mapping.values())
                if signature not in seen:
                    attributes = [layout_of(graph, store, name, value) for name, value in store._mapping.items()]
                    layouts.setdefault((position, store._key, tuple(attributes)), number)
                if len(seen) < MOST_SIGNATURES:
                    seen.add(signature)
    return layouts


def signature_of(value: Any) -> Any:
    """Values with equal signatures have equal layouts."""
    if type(value) is Tensor:
        return value.dtype, value.layout, value.shape
    return layout_of(None, None, "num_nodes", value)


def layout_of(graph: Any, store: Any, name: str, value: Any) -> tuple[str, Any, bool]:
    if type(value) is Tensor and value.layout is torch.strided:
        shape, rows = list(value.shape), 1
        dim = graph.__cat_dim__(name, value, store)
        if shape and dim is not None:
            rows, shape[dim] = shape[dim], 0
        return name, (value.dtype, tuple(shape)), rows > 0
    if isinstance(value, int | float):
        return name, ("number", ()), value != 0 or name != "num_nodes"
    return name, ("object", ()), not isinstance(value, list | tuple) or len(value) > 0


def merge_types(layouts: dict[str, Layouts], known: Types) -> Types:
    """Those of all splits, in the order first seen. A checkpoint's come first, so that a run keeps its order."""
    types = {position: {key: dict(known[position][key]) for key in known[position]} for position in known}
    origins = {
        (place, key, name): "the training data" for place in known for key in known[place] for name in known[place][key]
    }
    for split in layouts:
        for (position, key, attributes), number in layouts[split].items():
            for name, kind, has_content in attributes:
                empties = types.setdefault(position, {}).setdefault(key, {})
                # An empty value says little of its kind, so a full one replaces it.
                if name not in empties or (has_content and (position, key, name) not in origins):
                    is_tensor = isinstance(kind[0], torch.dtype)
                    empties[name] = torch.zeros(kind[1], dtype=kind[0]) if is_tensor else 0 if "number" in kind else []
                origin = has_content and origins.setdefault((position, key, name), f"{split} graph {number}")
                if origin and kind_of(empties[name]) != kind:
                    raise UserError(
                        f"'{name}' of {key or 'the graph'} is {kind} in {split} graph {number}, but "
                        f"{kind_of(empties[name])} in {origin} (0 stands for any size). Give them one type and width."
                    )
    return types


def kind_of(empty: Any) -> Any:
    return (
        (empty.dtype, tuple(empty.shape)) if isinstance(empty, Tensor) else ("number" if empty == 0 else "object", ())
    )


def types_of_split(types: Types, layouts: Layouts, split: str) -> Types:
    """Leave out what this whole split lacks, such as labels. What only some graphs lack cannot be padded."""
    own = {position: {key: dict(types[position][key]) for key in types[position]} for position, _, _ in layouts}
    having: dict[Any, int] = {}
    lacking: dict[Any, int] = {}
    for (position, key, attributes), number in layouts.items():
        has_content = {name: is_full for name, _, is_full in attributes}
        for name in own[position].get(key, {}) if not key or any(has_content.values()) else []:
            may_be_absent = name == "num_nodes" or (name.startswith("edge_") and not has_content.get("edge_index"))
            if name in has_content or not may_be_absent:
                (having if name in has_content else lacking).setdefault((position, key, name), number)
    for (position, key, name), number in lacking.items():
        if (other := having.get((position, key, name))) is not None:
            raise UserError(
                f"{split} graph {number} has no '{name}' for {key or 'the graph'}, but graph {other} has. "
                "Batching them would shift values onto the wrong graph. Give it to every graph, or to none."
            )
        del own[position][key][name]
    return own


def examples_in(layouts: Layouts) -> list[int]:
    """A few samples that between them have content for every type and attribute."""
    firsts: dict[Any, int] = {}
    for (position, key, attributes), number in layouts.items():
        for name, _, has_content in attributes:
            firsts.setdefault((position, key, name) if has_content else None, number)
    return sorted(set(firsts.values()))


class GraphBatcher:
    """A collate function for the graphs at one position. Even for one batch, packing is faster than PyG's collation."""

    def __init__(self, graph_collate: Any, types: dict[Any, Any], trial: list[Any], **pyg_options: Any) -> None:
        self.collate, self.pyg_options, self.template = graph_collate([]), pyg_options, None
        self.collate.empty = types
        if trial and not pyg_options:
            self.template = self.by_pyg(trial[:1])
            self.template = self.template if self.equals_pygs(partial(self, trial), trial) else None

    def __call__(self, graphs: list[Any]) -> Any:
        # A graph that is made on access may have what the scan did not see, which packing would drop.
        types, stores = self.collate.empty, (store for graph in graphs for store in graph.stores)
        if self.template is None or any(store._mapping.keys() - types.get(store._key, ()) for store in stores):
            return self.by_pyg(graphs)
        columns = copy_columns(graphs, self.collate, self.template, math.inf)
        return PackedGraphs(columns, self.template)(range(len(graphs)))

    def by_pyg(self, graphs: list[Any]) -> Any:
        stores = (store for graph in graphs for store in graph.stores)
        nested = Counter((store._key, name) for store in stores for name in store if is_nested(store[name]))
        if names := [name for (_, name), count in nested.items() if count < len(graphs)]:
            advice = "Give them one of the same form (keys, length of list), whose tensors have no rows."
            raise UserError(f"Some graphs lack the sparse or nested attribute '{names[0]}'. {advice}")
        collate = copy.copy(self.collate)  # padding would replace an empty sparse tensor with a list
        collate.empty = {
            key: {name: value for name, value in empties.items() if (key, name) not in nested}
            for key, empties in self.collate.empty.items()
        }
        batch = collate(graphs, **self.pyg_options)
        for key in filter(None, self.collate.empty):
            batch._slice_dict.setdefault(key, {})  # or to_data_list fails on a type that has only num_nodes
        return batch

    def equals_pygs(self, make_batch: Any, graphs: list[Any]) -> bool:
        with suppress(Exception):  # sparse and nested attributes, for instance, are left to PyG
            ours, theirs = ([dict(store) for store in each.stores] for each in (make_batch(), self.by_pyg(graphs)))
            return is_same(ours, theirs)
        return False

    def pack(self, dataset: Any, trial: list[int], most_bytes: float) -> PackedGraphs | None:
        """A whole dataset that is stored in memory, if it can be packed and the copy is not too large."""
        types, graphs, columns = self.collate.empty, [dataset[number] for number in trial], own_columns(dataset)
        has_all = all((key, name) in columns for key in types for name in types[key])
        with suppress(Exception):  # what cannot be packed is batched graph by graph
            template = self.by_pyg(graphs[:1])
            if not (has_all and has_stock_increments(graphs[0], types)):
                everything = [dataset[number] for number in range(len(dataset))]
                columns = copy_columns(everything, self.collate, template, most_bytes)
            packed = PackedGraphs(columns, template)
            return packed if self.equals_pygs(partial(packed, trial), graphs) else None
        return None


def is_nested(value: Any) -> bool:
    """Whether PyG joins it in a way of its own, so that an empty list cannot stand in for it."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Tensor | Mapping)
    is_sparse = hasattr(value, "sparse_sizes") or getattr(value, "layout", torch.strided) is not torch.strided
    return is_sparse or isinstance(value, Mapping)


def is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[name], other[name]) for name in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, Tensor):  # NaN differs from itself
        return (one.dtype, one.shape) == (other.dtype, other.shape) and bool(((one == other) | (one != one)).all())
    return one is other or repr(one) == repr(other)


def batchers_for(graph_collate: Any, types: Types, trial: list[Any], **pyg_options: Any) -> dict[Any, GraphBatcher]:
    """One for each position. Packing is used if it gives PyG's batch of the `trial` samples."""
    graphs = {position: [reduce(getitem, position, sample) for sample in trial] for position in types}
    return {place: GraphBatcher(graph_collate, types[place], graphs[place], **pyg_options) for place in types}


def collate_nested(batchers: dict[Any, GraphBatcher], samples: list[Any], position: tuple[Any, ...] = ()) -> Any:
    """What is no graph is batched as PyG's DataLoader does it."""
    first = samples[0]
    if position in batchers:
        return batchers[position](samples)
    if isinstance(first, Mapping):
        return {key: collate_nested(batchers, [sample[key] for sample in samples], (*position, key)) for key in first}
    if isinstance(first, list | tuple):
        columns = enumerate(zip(*samples, strict=True))
        parts = [collate_nested(batchers, list(column), (*position, key)) for key, column in columns]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    return torch.tensor(samples, dtype=torch.float) if isinstance(first, float) else default_collate(samples)


def collate_unscanned(samples: list[Any], graph_collate: Any, known: Types, **pyg_options: Any) -> Any:
    """For any samples, such as a stream's. A batch of graphs has the known types and its own."""
    if not graphs_in(samples[0]):
        return default_collate(samples)
    layouts = layouts_of(enumerate(samples))
    types = types_of_split(merge_types({"given": layouts}, known), layouts, "given")
    return collate_nested(batchers_for(graph_collate, types, [], **pyg_options), samples)
