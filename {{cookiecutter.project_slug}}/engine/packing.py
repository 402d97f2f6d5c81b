"""Packed graphs: each attribute of all graphs in one tensor, so that a batch is a few gathers, whatever its size."""

from __future__ import annotations

import copy
import math
from array import array
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.schema import Schema, blank, pad, stores_of


@dataclass
class Column:
    values: Any  # one tensor, a list of objects, or None for a node count
    starts: Tensor  # of each graph's rows in the values
    sizes: Tensor
    dim: int = 0  # along which graphs are joined
    increments: Tensor | None = None  # what each graph adds to the indices of the graphs after it


Columns = dict[tuple[Any, str], Column]  # by store key and attribute


def as_index(numbers: list[int]) -> Tensor:
    return torch.frombuffer(array("q", numbers), dtype=torch.long)  # several times as fast as torch.tensor


def column_of(values: Any, sizes: Any) -> Column:
    sizes = torch.as_tensor(sizes)
    return Column(values, sizes.cumsum(0) - sizes, sizes)


def has_stock_increments(graph: Any, schema: Schema) -> bool:
    stock = type(graph).__inc__.__module__ in ("torch_geometric.data.data", "torch_geometric.data.hetero_data")
    return stock and not any("batch" in name for kinds in schema.values() for name in kinds)


def copy_columns(graphs: list[Any], schema: Schema, template: Any, limit: float) -> Columns | None:
    """Pack a list of graphs, unless the copy would take more than `limit` bytes."""
    custom = not has_stock_increments(graphs[0], schema)
    graphs = [pad(graph, schema) for graph in graphs] if custom else graphs
    held: dict[Any, dict[int, Any]] = {key: {} for key in schema}
    for number, graph in enumerate(graphs):
        for key, store in stores_of(graph).items():
            if store._mapping and key in held:
                held[key][number] = store

    def spread(sizes: dict[int, int]) -> Tensor:
        numbers, counts = torch.tensor([[*sizes], [*sizes.values()]], dtype=torch.long)
        return torch.zeros(len(graphs), dtype=torch.long).index_put_((numbers,), counts)

    columns: Columns = {}
    for key, kinds in schema.items():
        model = stores_of(template)[key]
        if "ptr" in model or "num_nodes" in kinds:
            columns[key, "num_nodes"] = column_of(None, spread({n: s.num_nodes or 0 for n, s in held[key].items()}))
        for name, kind in ((name, kind) for name, kind in kinds.items() if name != "num_nodes"):
            values = {number: store._mapping[name] for number, store in held[key].items() if name in store._mapping}
            empty = blank(name, kind)
            dim = template.__cat_dim__(name, empty, model) if kind[1] else None
            if isinstance(empty, Tensor) and (limit := limit - sum(value.nbytes for value in values.values())) < 0:
                return None
            if dim is None:  # one entry a graph
                entries = [values.get(number, empty) for number in range(len(graphs))]
                join: Any = {"object": list, "number": torch.tensor}.get(kind[0], torch.stack)
                column = column_of(join(entries), [1] * len(graphs))
            else:
                sizes = {number: value.shape[dim] for number, value in values.items()}
                column = column_of(torch.cat([empty, *(values[n] for n in sizes if sizes[n])], dim), spread(sizes))
                column.dim = dim % empty.dim()
            if custom and kind[0] != "object":
                steps = [torch.as_tensor(graphs[n].__inc__(name, values[n], held[key][n])) for n in values]
                column.increments = torch.stack(steps) if any(step.any() for step in steps) else None
            columns[key, name] = column
    return columns if custom else with_stock_increments(columns, template)


def borrow_columns(dataset: Any, rows: Tensor) -> Columns | None:
    """An InMemoryDataset is packed already: use its storage, unless it is of a form that needs a closer look."""
    columns: Columns = {}
    for key, store in stores_of(dataset._data).items():
        slices = dataset.slices.get(key, {}) if key else dataset.slices
        for name in (name for name in store if name in slices):
            value, ends = store[name], slices[name]
            if not isinstance(ends, Tensor) or len(ends) != dataset.len() + 1:
                return None
            dim = (dataset._data.__cat_dim__(name, value, store) or 0) % value.dim() if type(value) is Tensor else 0
            columns[key, name] = Column(value, ends[rows], ends[rows + 1] - ends[rows], dim)
        features = [columns[key, name].sizes for name in ("x", "pos") if (key, name) in columns]
        if hasattr(store, "_num_nodes") or features:
            counts = torch.tensor(store._num_nodes)[rows] if hasattr(store, "_num_nodes") else features[0]
            columns[key, "num_nodes"] = column_of(None, counts)
        elif getattr(store, "can_infer_num_nodes", False):
            return None
    return with_stock_increments(columns, dataset._data)


def with_stock_increments(columns: Columns, graph: Any) -> Columns:
    """PyG's own rule for __inc__, for all graphs at once."""
    for (key, name), column in columns.items():
        if isinstance(key, tuple) and "index" in name:
            column.increments = torch.stack([columns[end, "num_nodes"].sizes for end in key[::2]], 1)[..., None]
        elif not hasattr(graph, "edge_types") and ("index" in name or name == "face"):
            column.increments = columns[key, "num_nodes"].sizes
    return columns


class PackedGraphs:
    """Called with graph numbers, it returns the Batch that PyG would make of those graphs, padded."""

    def __init__(self, columns: Columns, template: Any) -> None:
        self.columns, self.template = columns, template  # a padded batch, whose class and stores are copied
        self.starts = torch.stack([column.starts for column in columns.values()], 1)
        self.sizes = torch.stack([column.sizes for column in columns.values()], 1)

    def __call__(self, indices: list[int]) -> Any:
        index = as_index(indices)
        # A cell is one graph's part of one column. The rows of all cells are worked out together.
        sizes, starts = (table.index_select(0, index).T.contiguous() for table in (self.sizes, self.starts))
        slices = torch.nn.functional.pad(sizes.cumsum(1), (1, 0))
        totals, cell_sizes = slices[:, -1].tolist(), sizes.flatten()
        cell = torch.repeat_interleave(cell_sizes)
        rows = (starts.flatten() - cell_sizes.cumsum(0) + cell_sizes).index_select(0, cell) + torch.arange(len(cell))
        owners = torch.arange(len(index)).repeat(len(sizes)).index_select(0, cell)

        batch = copy.copy(self.template)
        stores, batch._num_graphs = stores_of(batch), len(indices)
        batch._slice_dict, batch._inc_dict = ({key: {} for key in stores if key} for _ in range(2))
        parts = zip(self.columns.items(), rows.split(totals), owners.split(totals), slices.unbind(), strict=True)
        for ((key, name), column), own_rows, owner, ends in parts:
            store, shifts = stores[key], None
            if column.values is None:
                if "ptr" in store:
                    store["batch"], store["ptr"] = owner, ends
                if "num_nodes" in store:
                    store["num_nodes"], store._num_nodes = len(owner), ends.diff().tolist()
                continue
            if isinstance(column.values, list):
                store[name] = [column.values[row] for row in own_rows.tolist()]
            else:
                store[name] = value = column.values.index_select(column.dim, own_rows)
                if column.increments is not None:
                    steps = column.increments.index_select(0, index)
                    shifts = steps.cumsum(0) - steps
                    aligned = shifts.view(len(index), *[1] * (value.dim() + 1 - shifts.dim()), *shifts.shape[1:])
                    value += aligned.index_select(0, owner).transpose(0, column.dim + 1)[0]
            (batch._slice_dict[key] if key else batch._slice_dict)[name] = ends
            (batch._inc_dict[key] if key else batch._inc_dict)[name] = shifts
        return batch


def pack_batch(graphs: list[Any], schema: Schema, template: Any) -> Any:
    """For graphs that are made on access. Even for one batch, packing is faster than PyG's own collation."""
    return PackedGraphs(copy_columns(graphs, schema, template, math.inf) or {}, template)(list(range(len(graphs))))
