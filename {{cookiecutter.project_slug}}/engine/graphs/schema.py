"""The graph schema. PyG takes a batch's types from its first graph, and silently drops or misplaces the rest."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.base.errors import UserError
from engine.graphs.private import boundaries_of, drop_types, stores_of, values_of

# A store's key is a node type, a relation, or "" for the graph's own attributes.
# An attribute's kind is (dtype, shape with 0 where graphs are joined), or ("number" | "object" | "nested", ()).
Schema = dict[Any, dict[str, Any]]  # key -> attribute -> kind
Layouts = dict[Any, int]  # (key, ((attribute, kind, has content), ...)) -> the first graph with such a store


def is_graph(sample: Any) -> bool:
    pyg = sys.modules.get("torch_geometric.data")  # never imported for its own sake
    return pyg is not None and isinstance(sample, pyg.Data | pyg.HeteroData)


def attribute_layout(graph: Any, store: Any, name: str, value: Any) -> tuple[str, Any, bool]:
    if type(value) is Tensor and value.layout is torch.strided:
        shape, rows = list(value.shape), 1
        dim = graph.__cat_dim__(name, value, store)
        if shape and dim is not None:
            rows = shape[dim]
            shape[dim] = 0
        return name, (value.dtype, tuple(shape)), rows > 0
    if isinstance(value, int | float):
        return name, ("number", ()), value != 0 or name != "num_nodes"
    items = value if isinstance(value, list | tuple) else [value]
    is_nested = any(isinstance(item, Tensor | Mapping) or hasattr(item, "sparse_sizes") for item in items[:1])
    return name, ("nested" if is_nested else "object", ()), len(items) > 0


def note_layouts(layouts: Layouts, graph: Any, index: int) -> None:
    for key, store in stores_of(graph).items():
        attributes = [attribute_layout(graph, store, name, value) for name, value in values_of(store).items()]
        layouts.setdefault((key, tuple(attributes)), index)


def join_layouts(shares: list[Layouts]) -> Layouts:
    """Join the ranks' scans into what one process would have found."""
    layouts: Layouts = {}
    for layout, index in sorted((item for share in shares for item in share.items()), key=lambda item: item[1]):
        layouts.setdefault(layout, index)
    return layouts


def merge_layouts(layouts: dict[str, Layouts], known: Schema) -> Schema:
    """All types and attributes, in the order first seen. An empty value says little of its kind, so a full one wins."""
    schema = {key: dict(kinds) for key, kinds in known.items()}
    origins = {(key, name): "the training data" for key, kinds in known.items() for name in kinds}
    for split in layouts:
        for (key, attributes), index in layouts[split].items():
            for name, kind, has_content in attributes:
                schema.setdefault(key, {}).setdefault(name, kind)
                if has_content and (key, name) not in origins:
                    origins[key, name] = f"{split} graph {index}"
                    schema[key][name] = kind
                if has_content and schema[key][name] != kind:
                    raise UserError(
                        f"'{name}' of {key or 'the graph'} is {kind} in {split} graph {index}, but {schema[key][name]} "
                        f"in {origins[key, name]} (0 stands for any size). Give them one type and width."
                    )
    return schema


def is_filled(key: Any, attributes: Any) -> bool:
    return not key or any(has_content for _, _, has_content in attributes)


def split_schema(schema: Schema, layouts: Layouts, split: str) -> Schema:
    """The schema less what this whole split lacks, such as labels. What only some graphs lack cannot be padded."""
    having: dict[Any, int] = {}
    lacking: dict[Any, int] = {}
    for (key, attributes), index in layouts.items():
        if not is_filled(key, attributes):
            continue
        has_content = {name: full for name, _, full in attributes}
        for name in schema.get(key, {}):
            may_be_absent = name == "num_nodes" or (name.startswith("edge_") and not has_content.get("edge_index"))
            if name in has_content:
                having.setdefault((key, name), index)
            elif not may_be_absent:
                lacking.setdefault((key, name), index)
    for (key, name), index in lacking.items():
        if (key, name) in having:
            raise UserError(
                f"{split} graph {index} has no '{name}' for {key or 'the graph'}, but graph {having[key, name]} has. "
                "Batching them would shift values onto the wrong graph. Give it to every graph, or to none."
            )
    return {key: {name: kinds[name] for name in kinds if (key, name) not in lacking} for key, kinds in schema.items()}


def blank(name: str, kind: Any) -> Any:
    """What a graph holds for an attribute of a type that it lacks."""
    if kind[0] == "nested":
        raise UserError(f"Some graphs lack the sparse or nested attribute '{name}'. Give them an empty one.")
    if isinstance(kind[0], torch.dtype):
        return torch.zeros(kind[1], dtype=kind[0])
    return 0 if kind[0] == "number" else []


def pad_graph(graph: Any, schema: Schema) -> Any:
    """A shallow copy with the schema's types, in its order. Attributes keep theirs: PyG counts nodes by the first."""
    own, padded = stores_of(graph), copy.copy(graph)
    drop_types(padded)
    values_of(padded.stores[0]).clear()
    for key, kinds in schema.items():
        store = store_for(padded, key)
        values = values_of(own[key]) if key in own else {}
        for name in [name for name in values if name in kinds] + [name for name in kinds if name not in values]:
            value = values.get(name)
            if name == "num_nodes" and values:
                value = own[key].num_nodes
            is_shapeless = type(value) is Tensor and value.shape == (0,)  # such as torch.tensor([])
            store[name] = blank(name, kinds[name]) if value is None or is_shapeless else value
    return padded


def store_for(graph: Any, key: Any) -> Any:
    if isinstance(key, tuple):
        return graph.get_edge_store(*key)
    return graph.get_node_store(key) if key else graph.stores[0]


def collate_graphs(graphs: list[Any], schema: Schema, **pyg_options: Any) -> Any:
    """The slow path: PyG's own batch, of padded graphs."""
    from torch_geometric.data import Batch

    batch = Batch.from_data_list([pad_graph(graph, schema) for graph in graphs], **pyg_options)
    for key in schema:
        boundaries_of(batch, key)  # without an entry, to_data_list fails on a type that has only num_nodes
    return batch
