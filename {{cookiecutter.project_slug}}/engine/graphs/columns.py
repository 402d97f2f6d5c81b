"""Columns: each attribute of many graphs in one tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.graphs.private import joined_graphs, node_counts_of, stores_of, values_of
from engine.graphs.schema import Schema, blank, pad_graph


@dataclass
class Column:
    values: Any  # one tensor, a list of objects, or None for a count of nodes
    starts: Tensor  # of each graph's rows in the values
    sizes: Tensor
    dim: int = 0  # along which graphs are joined
    increments: Tensor | None = None  # what each graph adds to the indices of the graphs after it


Columns = dict[tuple[Any, str], Column]  # by store key and attribute


def column_of(values: Any, sizes: dict[int, int], count: int) -> Column:
    """`sizes` leaves out those of the `count` graphs that have no rows."""
    numbers, rows = torch.tensor([list(sizes), list(sizes.values())], dtype=torch.long)
    all_sizes = torch.zeros(count, dtype=torch.long).index_put_((numbers,), rows)
    return Column(values, all_sizes.cumsum(0) - all_sizes, all_sizes)


def has_stock_increments(graph: Any, schema: Schema) -> bool:
    is_stock = type(graph).__inc__.__module__ in ("torch_geometric.data.data", "torch_geometric.data.hetero_data")
    return is_stock and not any("batch" in name for kinds in schema.values() for name in kinds)


def copy_columns(graphs: list[Any], schema: Schema, template: Any, most_bytes: float) -> Columns | None:
    """Pack a list of graphs, unless the copy would be too large. `template` is a batch of such graphs."""
    is_stock = has_stock_increments(graphs[0], schema)
    graphs = graphs if is_stock else [pad_graph(graph, schema) for graph in graphs]
    columns: Columns = {}
    for key, stores in stores_by_graph(graphs, schema).items():
        model = stores_of(template)[key]
        if "ptr" in model or "num_nodes" in schema[key]:
            counts = {number: store.num_nodes or 0 for number, store in stores.items()}
            columns[key, "num_nodes"] = column_of(None, counts, len(graphs))
        mappings = {number: values_of(store) for number, store in stores.items()}
        for name in (name for name in schema[key] if name not in ("num_nodes", "ptr")):
            values = {number: mapping[name] for number, mapping in mappings.items() if name in mapping}
            empty = blank(name, schema[key][name])
            most_bytes -= sum(value.nbytes for value in values.values()) if isinstance(empty, Tensor) else 0
            if most_bytes < 0:
                return None
            has_rows = isinstance(empty, Tensor) and empty.dim() > 0
            dim = template.__cat_dim__(name, empty, model) if has_rows else None
            columns[key, name] = column = join_values(values, empty, dim, len(graphs))
            if not is_stock and isinstance(column.values, Tensor):
                steps = torch.stack([torch.as_tensor(graphs[n].__inc__(name, values[n], stores[n])) for n in values])
                column.increments = steps if steps.any() else None
    return with_stock_increments(columns, template) if is_stock else columns


def stores_by_graph(graphs: list[Any], schema: Schema) -> dict[Any, dict[int, Any]]:
    """For each key, the graphs that hold something under it."""
    held: dict[Any, dict[int, Any]] = {key: {} for key in schema}
    for number, graph in enumerate(graphs):
        for key, store in stores_of(graph).items():
            if key in held and values_of(store):
                held[key][number] = store
    return held


def join_values(values: dict[int, Any], empty: Any, dim: int | None, count: int) -> Column:
    if dim is not None:
        sizes = {number: value.shape[dim] for number, value in values.items()}
        column = column_of(torch.cat([empty, *(values[n] for n in sizes if sizes[n])], dim), sizes, count)
        column.dim = dim % empty.dim()
        return column
    entries: Any = [values.get(number, empty) for number in range(count)]  # one for each graph
    if not isinstance(empty, list):
        entries = torch.stack(entries) if isinstance(empty, Tensor) else torch.tensor(entries)
    return Column(entries, torch.arange(count), torch.ones(count, dtype=torch.long))


def borrow_columns(dataset: Any, rows: Tensor) -> Columns | None:
    """An InMemoryDataset is packed already: use its storage, unless it is of a form that needs a closer look."""
    whole, columns = joined_graphs(dataset), {}
    for key, store in stores_of(whole).items():
        slices = dataset.slices.get(key, {}) if key else dataset.slices
        for name in (name for name in store if name in slices):
            value, ends = store[name], slices[name]
            if not isinstance(ends, Tensor) or len(ends) != dataset.len() + 1:
                return None
            dim = (whole.__cat_dim__(name, value, store) or 0) % value.dim() if type(value) is Tensor else 0
            columns[key, name] = Column(value, ends[rows], ends[rows + 1] - ends[rows], dim)
        counted_by = [name for name in store if name in ("x", "feat", "pos", "batch", "node_type", "n_id")]
        if node_counts_of(store) is not None:
            counts = torch.tensor(node_counts_of(store))[rows]
        elif counted_by:
            counts = columns[key, counted_by[0]].sizes
        elif getattr(store, "can_infer_num_nodes", False):
            return None
        else:
            continue
        columns[key, "num_nodes"] = Column(None, counts.cumsum(0) - counts, counts)
    return with_stock_increments(columns, whole)


def with_stock_increments(columns: Columns, graph: Any) -> Columns:
    """PyG's own rule for __inc__, for all graphs at once."""
    for (key, name), column in columns.items():
        if isinstance(key, tuple) and "index" in name:
            source, _, destination = key
            counts = [columns[source, "num_nodes"].sizes, columns[destination, "num_nodes"].sizes]
            column.increments = torch.stack(counts, 1)[..., None]
        elif not hasattr(graph, "edge_types") and ("index" in name or name == "face"):
            column.increments = columns[key, "num_nodes"].sizes
    return columns


def interleave_columns(shares: list[dict[Any, dict[str, Any]]]) -> Columns:
    """Join the columns of shares, of which the first has graphs 0, n, 2n and so on. They come as plain fields."""
    columns: Columns = {}
    for place in shares[0]:
        parts = [Column(**share[place]) for share in shares]
        counts = [len(part.sizes) for part in parts]
        order = torch.cat([torch.arange(count) * len(parts) + number for number, count in enumerate(counts)]).argsort()
        sizes = torch.cat([part.sizes for part in parts])
        column = columns[place] = Column(None, (sizes.cumsum(0) - sizes)[order], sizes[order], parts[0].dim)
        if isinstance(parts[0].values, Tensor):
            column.values = torch.cat([part.values for part in parts], column.dim)
        elif parts[0].values is not None:
            column.values = [value for part in parts for value in part.values]
        if steps := [part.increments for part in parts if part.increments is not None]:
            zeros = [steps[0].new_zeros(count, *steps[0].shape[1:]) for count in counts]
            all_steps = [
                zero if part.increments is None else part.increments for part, zero in zip(parts, zeros, strict=True)
            ]
            column.increments = torch.cat(all_steps)[order]
    return columns
