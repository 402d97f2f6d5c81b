"""Graphs from a folder in the TU format.

PyG's reader renumbers labels by what each folder holds, so a model would misread new data. This one keeps them.
"""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import HeteroData

WALKS = 8  # how many of a node's features come from random walks
COLUMNS = {"A": 2, "graph_indicator": 1}


@dataclass
class TuFiles:
    edge_file: Path  # NAME_A.txt

    def path(self, name: str) -> Path:
        return self.edge_file.with_name(self.edge_file.name.removesuffix("A.txt") + f"{name}.txt")

    def lines(self, name: str) -> list[str]:
        try:
            return [line for line in self.path(name).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        except (OSError, UnicodeError) as error:
            raise SystemExit(f"Cannot read {self.path(name)} as UTF-8 text: {error}") from None

    def table(self, name: str, rows: int | None = None, is_float: bool = False) -> Tensor:
        """A file with a known number of rows is optional, and has no columns if it is absent."""
        file = self.path(name)
        if rows is not None and not file.exists():
            return torch.zeros(rows, 0, dtype=torch.long)
        lines = self.lines(name)
        if is_float and may_have_decimal_commas(lines):
            raise SystemExit(
                f"Is the comma a decimal mark in {file}, as in {lines[0]!r}? "
                "Write decimals with a point, or put a space after each comma that separates two columns."
            )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a file is empty
                values = torch.from_numpy(np.loadtxt(lines, comments=None, delimiter=",", ndmin=2))
        except ValueError as error:
            raise SystemExit(f"{file} must hold only numbers, with a comma and a space between them: {error}") from None
        if rows not in (None, len(values)):
            raise SystemExit(f"{file} has {len(values)} rows, but the other files call for {rows}.")
        if lines and values.shape[1] != COLUMNS.get(name, values.shape[1]):
            raise SystemExit(f"{file} must have {COLUMNS[name]} column(s), but has {values.shape[1]}.")
        if not is_float and (fractions := values[values % 1 != 0]).numel():
            raise SystemExit(f"{file} must hold whole numbers, but has {fractions[0].item()}.")
        return values.float() if is_float else values.long()

    def widths(self) -> dict[str, int]:
        """The columns of each file of features, and 0 if it is absent."""
        widths = {}
        for name in ("node_labels", "node_attributes", "edge_labels", "edge_attributes"):
            lines = self.lines(name) if self.path(name).exists() else []
            if lines or name.startswith("node") or self.lines("A"):
                widths[f"The file of {name}"] = lines[0].count(",") + 1 if lines else 0
        return widths


def may_have_decimal_commas(lines: list[str]) -> bool:
    """Rows such as 0,5 or such as 0,5, 1,25 can be read in two ways."""
    return bool(lines) and all(re.fullmatch(r"\s*-?\d+,\d+(, +-?\d+,\d+)*\s*", line) for line in lines)


def find_tu_files(folder: Path) -> TuFiles | None:
    found = [file for place in ("", "raw/", "*/raw/") for file in folder.glob(f"{place}[!.]*_A.txt")]
    if len(found) > 1:
        raise SystemExit(f"{folder} holds {len(found)} TU data sets. Give --data the folder of one.")
    return TuFiles(found[0]) if found else None


def links_to_sink(count: int) -> Tensor:
    return torch.stack([torch.arange(count), torch.zeros(count, dtype=torch.long)])


def return_chances(edges: Tensor, nodes: int) -> Tensor:
    """How likely a random walk is back after 2, 3, ... steps. That shows rings, which passing messages cannot see."""
    if nodes > 500:  # the cost is cubic
        return torch.zeros(nodes, WALKS)
    links = torch.zeros(nodes, nodes).index_put_((edges[0], edges[1]), torch.ones(()))
    walk = move = links / links.sum(1, keepdim=True).clamp(min=1)
    chances = []
    for _ in range(WALKS):
        walk = walk @ move
        chances.append(walk.diagonal())
    return 3 * torch.stack(chances, 1)  # about as large as the other features


def one_hot(labels: Tensor) -> Tensor:
    """Columns of labels take turns, so that higher labels only add features at the end. A negative label gives -1."""
    places = labels.abs() * labels.shape[1] + torch.arange(labels.shape[1])
    features = torch.zeros(len(labels), int(places.max()) + 1 if places.numel() else 0)
    return features.scatter_(1, places, torch.where(labels < 0, -1.0, 1.0))


def read_tu_files(files: TuFiles, node_width: int, prefers_numbers: bool) -> list[HeteroData]:
    """One relation for each edge label, and a sink that hears every node. Graph labels are optional."""
    folder = files.edge_file.parent
    edges, owner = files.table("A").reshape(-1, 2).T - 1, files.table("graph_indicator")[:, 0] - 1
    counts_from_one = len(owner) > 0 and owner.min() >= 0 and edges.ge(0).all() and edges.lt(len(owner)).all()
    if not counts_from_one or (owner[edges[0]] != owner[edges[1]]).any():
        raise SystemExit(f"In {folder}, nodes and graphs must count from 1, and no edge may join two graphs.")

    sizes, node_order = owner.bincount(), owner.argsort(stable=True)
    if not edges.numel() and sizes.max() > 1:
        raise SystemExit(f"{files.edge_file} is empty. It must have a row for each edge.")
    home, edge_order = owner[edges[0]].sort(stable=True)  # each edge's graph
    local = node_order.argsort()[edges[:, edge_order]] - (sizes.cumsum(0) - sizes)[home]
    edge_counts = home.bincount(minlength=len(sizes)).tolist()
    walks = torch.cat(list(map(return_chances, local.split(edge_counts, 1), sizes.tolist())))
    node_attributes = files.table("node_attributes", len(owner), is_float=True)
    given = [node_attributes, one_hot(files.table("node_labels", len(owner)))]
    x = torch.cat([torch.ones(len(owner), 1), walks, torch.cat(given, 1)[node_order]], 1)
    if 0 < node_width < x.shape[1]:
        raise SystemExit(f"{folder} has higher node_labels, or more node_attributes, than the model was trained on.")
    x = nn.functional.pad(x, (0, max(0, node_width - x.shape[1])))  # new data may lack the highest labels

    labels = files.table("graph_labels", len(sizes))
    numbers = files.table("graph_attributes", len(sizes), is_float=True)
    targets = numbers if numbers.numel() and (prefers_numbers or not labels.numel()) else labels
    graphs = [HeteroData(y=y) if len(y) else HeteroData() for y in targets]
    for graph, features in zip(graphs, x.split(sizes.tolist()), strict=True):
        graph["node"].x, graph["sink"].x = features, torch.ones(1, 1)
        graph["node", "to", "sink"].edge_index = links_to_sink(len(features))
    edge_labels = files.table("edge_labels", len(home))[edge_order]
    edge_attributes = files.table("edge_attributes", len(home), is_float=True)[edge_order]
    attributes = torch.cat([edge_attributes, edge_labels[:, 1:]], 1)
    add_relations(graphs, home, local, edge_labels[:, :1].sum(1), attributes.float())
    return graphs


def add_relations(graphs: list[HeteroData], home: Tensor, edges: Tensor, kinds: Tensor, attributes: Tensor) -> None:
    """Every graph gets every relation, empty or not, so that PyG's own loader batches them rightly too."""
    for kind in kinds.unique().tolist():
        relation = ("node", f"label{kind}" if kind >= 0 else f"label{-kind}n", "node")
        chosen = kinds == kind
        counts = home[chosen].bincount(minlength=len(graphs)).tolist()
        for graph, index, values in zip(
            graphs, edges[:, chosen].split(counts, 1), attributes[chosen].split(counts), strict=True
        ):
            graph[relation].edge_index = index
            if attributes.shape[1]:
                graph[relation].edge_attr = values
