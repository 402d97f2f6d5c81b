"""The graph schema. PyG takes a batch's types from its first graph, and silently drops or misplaces the rest."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.errors import UserError

# A store's key is a node type, a relation, or "" for the graph's own attributes.
# An attribute's kind is (dtype, shape with 0 where graphs are joined), or ("number" | "object" | "nested", ()).
Schema = dict[Any, dict[str, Any]]  # key -> attribute -> kind
Forms = dict[Any, int]  # (key, ((attribute, kind, has content), ...)) -> the first graph with such a store


def is_graph(sample: Any) -> bool:
    pyg = sys.modules.get("torch_geometric.data")  # never imported for its own sake
    return pyg is not None and isinstance(sample, pyg.Data | pyg.HeteroData)


def stores_of(graph: Any) -> dict[Any, Any]:
    return {store._key or "": store for store in graph.stores}


def attribute_form(graph: Any, store: Any, name: str, value: Any) -> tuple[str, Any, bool]:
    if type(value) is Tensor and value.layout is torch.strided:
        shape, dim, rows = [*value.shape], graph.__cat_dim__(name, value, store), 1
        if shape and dim is not None:
            rows, shape[dim] = shape[dim], 0
        return name, (value.dtype, (*shape,)), rows > 0
    if isinstance(value, int | float):
        return name, ("number", ()), value != 0 or name != "num_nodes"
    items = value if isinstance(value, list | tuple) else [value]
    nested = any(isinstance(item, Tensor | Mapping) or hasattr(item, "sparse_sizes") for item in items[:1])
    return name, ("nested" if nested else "object", ()), len(items) > 0


def scan_forms(graphs: Iterable[tuple[int, Any]], like: Any) -> Forms:
    forms: Forms = {}
    for index, graph in graphs:
        if type(graph) is not type(like):
            raise UserError(f"graph {index} is a {type(graph).__name__} among {type(like).__name__}s. Use one class.")
        for key, store in stores_of(graph).items():
            forms.setdefault((key, (*[attribute_form(graph, store, *item) for item in store._mapping.items()],)), index)
    return forms


def first_of_each(shares: list[Forms]) -> Forms:
    """Join the ranks' scans into what one process would have found."""
    forms: Forms = {}
    for form, index in sorted((item for share in shares for item in share.items()), key=lambda item: item[1]):
        forms.setdefault(form, index)
    return forms


def merge_forms(forms: dict[str, Forms], known: Schema) -> Schema:
    """The sorted union of all types and attributes. An empty value says little of its kind, so a full one wins."""
    seen = {(key, name): (kind, "the training data") for key, kinds in known.items() for name, kind in kinds.items()}
    schema = {key: dict(kinds) for key, kinds in known.items()}
    for split in forms:
        for (key, attributes), index in forms[split].items():
            for name, kind, full in attributes:
                schema.setdefault(key, {}).setdefault(name, kind)
                if full:
                    schema[key][name], first = seen.setdefault((key, name), (kind, f"{split} graph {index}"))
                    if schema[key][name] != kind:
                        raise UserError(
                            f"'{name}' of {key or 'the graph'} is {kind} in {split} graph {index}, but "
                            f"{schema[key][name]} in {first} (0 stands for any size). Give them one type and width."
                        )
    return {key: dict(sorted(schema[key].items())) for key in sorted(schema, key=str)}


def is_filled(key: Any, attributes: Any) -> bool:
    return not key or any(full for _, _, full in attributes)


def split_schema(schema: Schema, forms: Forms, split: str) -> Schema:
    """The schema less what this whole split lacks, such as labels. What only some graphs lack cannot be padded."""
    having: dict[Any, int] = {}
    lacking: dict[Any, int] = {}
    for (key, attributes), index in forms.items():
        own = {name: full for name, _, full in attributes}
        for name in schema.get(key, {}) if is_filled(key, attributes) else []:
            if name in own:
                having.setdefault((key, name), index)
            elif name != "num_nodes" and (own.get("edge_index") or not name.startswith("edge_")):
                lacking.setdefault((key, name), index)
    for (key, name), index in lacking.items():
        if (key, name) in having:
            raise UserError(
                f"{split} graph {index} has no '{name}' for {key or 'the graph'}, but graph {having[key, name]} has. "
                "Batching them would shift values onto the wrong graph. Give it to every graph, or to none."
            )
    return {key: {n: kind for n, kind in kinds.items() if (key, n) not in lacking} for key, kinds in schema.items()}


def blank(name: str, kind: Any) -> Any:
    """What a graph holds for an attribute of a type that it lacks."""
    if kind[0] == "nested":
        raise UserError(f"Some graphs lack the sparse or nested attribute '{name}'. Give them an empty one.")
    return 0 if kind[0] == "number" else [] if kind[0] == "object" else torch.zeros(kind[1], dtype=kind[0])


def pad(graph: Any, schema: Schema) -> Any:
    """A shallow copy of the graph with exactly the schema's types and attributes, in the schema's order."""
    own, padded = stores_of(graph), copy.copy(graph)
    for key in filter(None, own):
        del padded[key]
    padded.stores[0]._mapping.clear()
    for key, kinds in schema.items():
        store, values = padded[key] if key else padded.stores[0], own[key]._mapping if key in own else {}
        for name, kind in kinds.items():
            value = values.get(name, (own[key].num_nodes or 0) if name == "num_nodes" and values else None)
            shapeless = type(value) is Tensor and value.shape == (0,)  # such as torch.tensor([])
            store[name] = blank(name, kind) if value is None or shapeless else value
    return padded


def collate_graphs(graphs: list[Any], schema: Schema) -> Any:
    from torch_geometric.data import Batch

    batch = Batch.from_data_list([pad(graph, schema) for graph in graphs])
    for key in filter(None, schema):  # or to_data_list fails on a type that has only num_nodes
        batch._slice_dict.setdefault(key, {})
        batch._inc_dict.setdefault(key, {})
    return batch
