"""Turn CSV files of nodes and of edges into the file that the hetero_node example reads.

    python from_tables.py graph.pt --nodes paper papers.csv --nodes author authors.csv \\
        --edges author writes paper writes.csv --label field --classes biology physics

A node table has a header, a node's ID in its first column, and numeric features in the others. One table also has the
label, which may be empty. Its column `split` says train, val or test; without it, the nodes are split at random.
An edge table has a header, and the IDs of an edge's source and destination in its first two columns.
"""

import csv
from argparse import ArgumentParser
from typing import Any

import torch
from torch_geometric.data import HeteroData


def read_columns(path: str) -> dict[str, list[str]]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        header, *rows = ([cell.strip() for cell in row] for row in csv.reader(file) if "".join(row).strip())
    if len(set(header)) < len(header) or any(len(row) != len(header) for row in rows) or ";" in header[0]:
        raise SystemExit(f"{path} needs commas between its columns, one name for each, and equally long rows.")
    return {name: [row[place] for row in rows] for place, name in enumerate(header)}


def converted(path: str, name: str, cells: list[str], convert: Any, wanted: str) -> torch.Tensor:
    values = []
    for number, cell in enumerate(cells, 1):
        try:
            values.append(convert(cell))
        except (KeyError, ValueError):
            raise SystemExit(f"{path}: data row {number} has {cell!r} in '{name}', where {wanted} must be.") from None
    return torch.tensor(values)


def add_nodes(nodes: Any, path: str, label: str, classes: list[str]) -> None:
    columns = read_columns(path)
    nodes.id = columns.pop(next(iter(columns)))  # predict.py writes it beside each prediction
    nodes.num_nodes, given_splits = len(nodes.id), columns.pop("split", None)
    if len(set(nodes.id)) < len(nodes.id):
        raise SystemExit(f"{path} repeats an ID in its first column. Give each node one row.")
    if label in columns:
        numbers = {"": -1} | {name: number for number, name in enumerate(classes)}
        nodes.y = converted(path, label, columns.pop(label), numbers.__getitem__, "one of --classes")
        parts = torch.randperm(len(nodes.id), generator=torch.Generator().manual_seed(0)) % 5  # a fifth each
        if given_splits:
            numbers = {"test": 0, "val": 1, "train": 2, "": -1}
            parts = converted(path, "split", given_splits, numbers.__getitem__, "train, val or test")
        for split, mask in {"test": parts == 0, "val": parts == 1, "train": parts >= 2}.items():
            if (mask := mask & (nodes.y >= 0)).any():
                nodes[f"{split}_mask"] = mask
    if columns:  # in the order of their names, so that every file gives the same
        nodes.x = torch.stack([converted(path, name, columns[name], float, "a number") for name in sorted(columns)], 1)


def main() -> None:
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("output")
    parser.add_argument("--nodes", nargs=2, action="append", required=True)
    parser.add_argument("--edges", nargs=4, action="append", required=True)
    parser.add_argument("--label", default="label")
    parser.add_argument("--classes", nargs="*", default=[], help="predictions are numbers from 0, in this order")
    arguments = parser.parse_args()
    graph = HeteroData()
    for kind, path in arguments.nodes:
        add_nodes(graph[kind], path, arguments.label, arguments.classes)
    for source, verb, destination, path in arguments.edges:
        columns, ends = read_columns(path), []
        for kind, name in zip((source, destination), list(columns)[:2], strict=True):
            numbers = {node: number for number, node in enumerate(graph[kind].get("id", []))}
            ends.append(converted(path, name, columns[name], numbers.__getitem__, f"an ID from --nodes {kind}"))
        graph[source, verb, destination].edge_index = torch.stack(ends).long()
    torch.save(graph, arguments.output)


if __name__ == "__main__":
    main()
