"""Packed graphs: from columns, a batch is a few gathers, whatever its size."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor

from engine.base.indices import as_index
from engine.graphs.columns import Column, Columns, copy_columns
from engine.graphs.private import boundaries_of, set_graph_count, set_node_counts, stores_of
from engine.graphs.schema import Schema


class PackedGraphs:
    """Called with graph numbers, it returns the Batch that PyG would make of those graphs, padded."""

    def __init__(self, columns: Columns, template: Any) -> None:
        # Node counts come last, since the `batch` that they give replaces any attribute of that name.
        self.columns = dict(sorted(columns.items(), key=lambda item: item[1].values is None))
        self.template = template  # a padded batch, whose class, stores and order are copied
        self.starts = torch.stack([column.starts for column in self.columns.values()], 1)
        self.sizes = torch.stack([column.sizes for column in self.columns.values()], 1)

    def __call__(self, indices: list[int]) -> Any:
        index = as_index(indices)
        batch = copy.copy(self.template)
        set_graph_count(batch, len(indices))
        stores = stores_of(batch)
        for ((key, name), column), (rows, owners, ends) in zip(self.columns.items(), self.locate(index), strict=True):
            store = stores[key]
            slices, increments = boundaries_of(batch, key)
            if column.values is not None:
                store[name], increments[name] = gather_column(column, index, rows, owners)
                slices[name] = ends
                continue
            if "ptr" in store:
                store["batch"], store["ptr"] = owners, ends
            if "num_nodes" in store:
                set_node_counts(store, ends.diff().tolist())
        return batch

    def graph_sizes(self) -> Tensor:
        """Nodes and edges."""
        counted = [name in ("num_nodes", "edge_index") for _, name in self.columns]
        return self.sizes[:, counted].sum(1)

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


def pack_batch(graphs: list[Any], schema: Schema, template: Any) -> Any:
    """For graphs that are made on access. Even for one batch, packing is faster than PyG's own collation."""
    columns = copy_columns(graphs, schema, template, math.inf)
    assert columns is not None
    return PackedGraphs(columns, template)(list(range(len(graphs))))
