"""The features of nodes and edges: their widths, which new data must match, and their scales."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData


def feature_widths(graphs: list[HeteroData], with_edges: bool = True) -> dict[str, int]:
    """The columns of each type that has nodes or edges, and 0 where it has no features. Missing values are refused."""
    widths: dict[str, int] = {}
    for number, graph in enumerate(graphs):
        given = {f"x of '{kind}'": nodes.get("x") for kind, nodes in graph.node_items() if nodes.num_nodes}
        for relation, edges in graph.edge_items() if with_edges else []:
            given |= {f"edge_attr of {relation}": edges.get("edge_attr")} if edges.num_edges else {}
        for name, values in given.items():
            width = 0 if values is None else values.shape[1]
            if widths.setdefault(name, width) != width:
                raise SystemExit(f"{name} has {width} column(s) in graph {number}, but {widths[name]} before it.")
            if width and not values.isfinite().all():
                row, column = (~values.isfinite()).nonzero()[0].tolist()
                raise SystemExit(
                    f"In graph {number}, {name} has {values[row, column].item()} in row {row}, column {column} "
                    "(all from 0). Replace missing values, for example with the column's mean."
                )
    return dict(sorted(widths.items()))


def refuse_other_widths(widths: dict[str, int], trained: dict[str, int]) -> None:
    """The model would take most such inputs without an error, and answer wrongly."""
    for name, width in widths.items():
        if trained.get(name, width) != width:
            found = f"{name} has {width} column(s)" if width else f"{name} is missing"
            raise SystemExit(f"{found}, but had {trained[name]} column(s) in training. Give it as in training.")


def refuse_missing_types(missing: list[Any]) -> None:
    if missing:
        raise SystemExit(
            f"The inputs lack {missing}, which the model was trained with. Give them, under the same names. "
            "If a relation truly has no edges, give it an empty edge_index: torch.zeros(2, 0, dtype=torch.long)."
        )


def feature_scales(sources: list[list[HeteroData]]) -> dict[Any, Tensor]:
    """Each node type's and relation's offsets and scales, from the first of the sources that has such features."""
    scales: dict[Any, Tensor] = {}
    for graphs in sources:
        parts = defaultdict(list)
        for graph in graphs:
            for key, store in (*graph.node_items(), *graph.edge_items()):
                values = store.get("x", store.get("edge_attr"))
                if values is not None and key not in scales:
                    parts[key].append(values)
        scales |= {key: offset_and_scale(values) for key, values in parts.items()}
    return dict(sorted(scales.items(), key=lambda item: str(item[0])))


def offset_and_scale(parts: list[Tensor]) -> Tensor:
    """Only columns of a size that would hinder learning are changed."""
    values = torch.cat([part for part in parts if len(part)] or [torch.zeros(1, parts[0].shape[1])])
    largest, spread = values.abs().amax(0), values.std(0, correction=0)
    # Words' shares of a text are all small. To enlarge some of them would drown the others.
    is_bag_of_words = values.shape[1] > 100 and values.count_nonzero() < values.numel() / 2
    is_awkward = (largest > 5) | (largest < (0.001 if is_bag_of_words else 0.05))
    scale = torch.maximum(spread, (values.amax(0) - values.amin(0)) / 8)  # a rare value must not blow up
    return torch.stack([values.mean(0) * is_awkward, scale.where(is_awkward & (scale > 0), 1)])


class Standardise(nn.Module):
    def __init__(self, scales: Tensor) -> None:
        super().__init__()
        self.offset, self.scale = nn.Buffer(scales[0].clone()), nn.Buffer(scales[1].clone())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.offset) / self.scale
