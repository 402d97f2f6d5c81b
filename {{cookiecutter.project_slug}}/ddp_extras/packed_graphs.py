"""Packed graphs: each attribute of many graphs in one tensor. A batch is then a few gathers, whatever its size.

This leans on private names and rules of PyG, so graphs.py first checks a packed batch against PyG's own.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from ddp_extras.indices import as_index, chosen_rows, under_subsets


@dataclass
class Column:
    values: Any  # one tensor, a list of objects, or None for a count of nodes
    starts: Tensor  # of each graph's rows in the values
    sizes: Tensor
    dim: int = 0  # along which graphs are joined
    increments: Tensor | None = None  # what each graph adds to the indices of the graphs after it


Columns = dict[tuple[Any, str], Column]  # by the store's key and the attribute
NODE_NAMES = ("x", "feat", "pos", "batch", "node_type", "n_id")  # PyG counts a store's nodes by the first of these


class PackedGraphs:
    """Called with graph numbers, it returns the Batch that PyG would make of those graphs."""

    def __init__(self, columns: Columns, template: Any) -> None:
        # Node counts come last, since the `batch` that they give replaces any attribute of that name.
        self.columns = dict(sorted(columns.items(), key=lambda item: item[1].values is None))
        self.template = template  # a batch of such graphs, whose class, stores and order are copied
        self.starts = torch.stack([column.starts for column in self.columns.values()], 1)
        self.sizes = torch.stack([column.sizes for column in self.columns.values()], 1)

    def __call__(self, samples: Sequence[int]) -> Any:
        index, batch = as_index(samples), copy.copy(self.template)
        batch._num_graphs, batch._slice_dict, batch._inc_dict = len(index), {}, {}  # to_data_list reads these
        stores = {store._key: store for store in batch.stores}
        for ((key, name), column), (rows, owners, ends) in zip(self.columns.items(), self.locate(index), strict=True):
            store = stores[key]
            slices = batch._slice_dict.setdefault(key, {}) if key else batch._slice_dict
            increments = batch._inc_dict.setdefault(key, {}) if key else batch._inc_dict
            if column.values is not None:
                store[name], increments[name] = gather_column(column, index, rows, owners)
                slices[name] = ends
                continue
            if "ptr" in store:
                store["batch"], store["ptr"] = owners, ends
            if "num_nodes" in store:
                store.num_nodes, store._num_nodes = len(rows), ends.diff().tolist()
        return batch

    def locate(self, index: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each column: the rows to take, the graph of each row, and where each graph's rows begin."""
        # A cell is one graph's part of one column. The rows of all cells are worked out together.
        sizes = self.sizes.index_select(0, index).T.contiguous()
        ends = torch.nn.functional.pad(sizes.cumsum(1), (1, 0))
        cell_sizes = sizes.flatten()
        cell_starts = self.starts.index_select(0, index).T.flatten()
        cell_of_row = torch.repeat_interleave(cell_sizes)
        rows_before_cell = cell_sizes.cumsum(0) - cell_sizes
        rows = (cell_starts - rows_before_cell).index_select(0, cell_of_row) + torch.arange(len(cell_of_row))
        owners = torch.arange(len(index)).repeat(len(sizes)).index_select(0, cell_of_row)
        totals = ends[:, -1].tolist()
        return list(zip(rows.split(totals), owners.split(totals), ends.unbind(), strict=True))


class Originals:
    """What a dataset's graphs held when they were packed. Those that have changed must be read from the dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.base = dataset, under_subsets(dataset)
        self.is_list = isinstance(self.base, list | tuple)  # else it is an InMemoryDataset, which has one storage
        self.values = [self.values_of(number) for number in range(len(dataset) if self.is_list else 1)]
        self.tensors = [list(filter(torch.is_tensor, values)) for values in self.values]
        self.writes = list(map(count_writes, self.tensors))

    def values_of(self, number: int) -> list[Any]:
        graph = self.dataset[number] if self.is_list else self.base._data
        values = [value for store in graph.stores for value in store._mapping.values()]
        return values if self.is_list else [*values, self.base.transform, self.base._indices]

    def have_changed(self, samples: Sequence[int]) -> bool:
        for number in samples if self.is_list else [0]:
            now, before = self.values_of(number), self.values[number]
            if len(now) != len(before) or not all(map(is_, now, before)):
                return True
            if count_writes(self.tensors[number]) != self.writes[number]:
                return True
        return False


def count_writes(tensors: list[Tensor]) -> int:
    return sum(map(attrgetter("_version"), tensors))


def gather_column(column: Column, index: Tensor, rows: Tensor, owners: Tensor) -> tuple[Any, Tensor | None]:
    """The batch's value of one attribute, and what was added to each graph's part of it."""
    if isinstance(column.values, list):
        return [column.values[row] for row in rows.tolist()], None
    value = column.values.index_select(column.dim, rows)
    if column.increments is None:
        return value, None
    steps = column.increments.index_select(0, index)
    shifts = steps.cumsum(0) - steps
    missing_dims = [1] * (value.dim() + 1 - shifts.dim())
    row_shifts = shifts.view(len(index), *missing_dims, *shifts.shape[1:]).index_select(0, owners)
    value += row_shifts.transpose(0, column.dim + 1)[0]  # the rows' dimension goes where the graphs are joined
    return value, shifts


def copy_columns(graphs: list[Any], collate: Any, template: Any, most_bytes: float) -> Columns:
    """Pack a list of graphs that have the types of a GraphCollate. Return nothing if the copy would be too large."""
    types, is_stock = collate.empty, has_stock_increments(graphs[0], collate.empty)
    graphs = graphs if is_stock else [collate.pad(graph) for graph in graphs]
    stores: dict[Any, dict[int, Any]] = {key: {} for key in types}  # for each type, the graphs that have it
    for number, graph in enumerate(graphs):
        for store in (store for store in graph.stores if store._mapping):  # faster than the store's own methods
            stores[store._key][number] = store
    columns: Columns = {}
    for model in (store for store in template.stores if store._key in types):
        key, held = model._key, stores[model._key]
        for name, empty in (item for item in types[key].items() if item[0] not in ("num_nodes", "ptr")):
            values = {number: store._mapping[name] for number, store in held.items() if name in store._mapping}
            if isinstance(empty, Tensor) and most_bytes < math.inf:
                most_bytes -= sum(value.nbytes for value in values.values())
            if most_bytes < 0:
                return {}
            dim = template.__cat_dim__(name, empty, model) if isinstance(empty, Tensor) and empty.dim() else None
            columns[key, name] = column = join_values(values, empty, dim, len(graphs))
            if not is_stock and isinstance(column.values, Tensor):
                steps = torch.stack([torch.as_tensor(graphs[n].__inc__(name, values[n], held[n])) for n in values])
                column.increments = steps if steps.any() else None
        if "ptr" in model or "num_nodes" in types[key]:
            columns[key, "num_nodes"] = count_nodes(held, types[key], columns.get((key, "x")), len(graphs))
    return with_stock_increments(columns, template) if is_stock else columns


def count_nodes(stores: dict[int, Any], empties: dict[str, Any], x: Column | None, count: int) -> Column:
    """Asking each store is slow. As a rule they all have an `x`, whose rows tell."""
    counted_by = empties.keys() & {"num_nodes", *NODE_NAMES}
    has_rows = counted_by == {"x"} and torch.is_tensor(empties["x"]) and empties["x"].dim() > 0
    if x and has_rows and x.sizes.count_nonzero() == len(stores):
        return Column(None, x.starts, x.sizes)
    return column_of(None, {number: store.num_nodes or 0 for number, store in stores.items()}, count)


def join_values(values: dict[int, Any], empty: Any, dim: int | None, count: int) -> Column:
    if dim is not None:
        sizes = {number: value.size(dim) for number, value in values.items()}
        joined = torch.cat([empty, *(values[number] for number in sizes if sizes[number])], dim)
        return column_of(joined, sizes, count, dim % empty.dim())
    entries: Any = [values.get(number, empty) for number in range(count)]  # one for each graph
    if not isinstance(empty, list):
        entries = torch.stack(entries) if isinstance(empty, Tensor) else torch.tensor(entries)
    return Column(entries, torch.arange(count), torch.ones(count, dtype=torch.long))


def column_of(values: Any, sizes: dict[int, int], count: int, dim: int = 0) -> Column:
    """`sizes` may leave out those of the `count` graphs that have no rows."""
    all_sizes = as_index([sizes.get(number, 0) for number in range(count)])
    return Column(values, all_sizes.cumsum(0) - all_sizes, all_sizes, dim)


def borrow_columns(dataset: Any) -> Columns:
    """An InMemoryDataset is packed already. Use its storage, unless it is of a form that needs a closer look."""
    base = under_subsets(dataset)
    rows, whole, columns = torch.as_tensor(base.indices())[chosen_rows(dataset)], base._data, {}
    for store in whole.stores:
        key = store._key
        slices = base.slices.get(key, {}) if key else base.slices
        for name in (name for name in store if name in slices):
            value, ends = store[name], slices[name]
            if not isinstance(ends, Tensor) or len(ends) != base.len() + 1:
                return {}
            dim = (whole.__cat_dim__(name, value, store) or 0) % value.dim() if type(value) is Tensor else 0
            columns[key, name] = Column(value, ends[rows], ends[rows + 1] - ends[rows], dim)
        counted_by = [name for name in store if name in NODE_NAMES]
        if hasattr(store, "_num_nodes") or counted_by:
            has_counts = hasattr(store, "_num_nodes")
            counts = torch.tensor(store._num_nodes)[rows] if has_counts else columns[key, counted_by[0]].sizes
            columns[key, "num_nodes"] = Column(None, counts.cumsum(0) - counts, counts)
        elif getattr(store, "can_infer_num_nodes", False):
            return {}
    return with_stock_increments(columns, whole)


def has_stock_increments(graph: Any, types: dict[Any, dict[str, Any]]) -> bool:
    is_stock = type(graph).__inc__.__module__ in ("torch_geometric.data.data", "torch_geometric.data.hetero_data")
    return is_stock and not any("batch" in name for names in types.values() for name in names)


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
