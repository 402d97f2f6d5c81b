"""Turn a CSV file of molecules into the file that the hetero_graph example reads. It needs `pip install rdkit`.

python from_smiles.py molecules.csv graphs.pt --smiles smiles --targets solubility --ids name
python from_smiles.py new.csv new.pt --smiles smiles --ids name
"""

import csv
import re
from argparse import ArgumentParser

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils.smiles import e_map, from_smiles, x_map


def one_hot(categories: Tensor, choices: dict[str, list]) -> Tensor:
    """PyG gives each property of an atom or a bond as the number of a category."""
    columns = zip(categories.T, choices.values(), strict=True)
    return torch.cat([nn.functional.one_hot(column, len(names)) for column, names in columns], 1).bool()


def graph_of(row: dict[str, str], smiles: str, targets: list[str], ids: list[str]) -> Data:
    if None in row or None in row.values():
        raise ValueError("it has more or fewer cells than the header")
    cells = {name: row[name].strip() for name in (smiles, *targets, *ids)}
    graph = from_smiles(cells[smiles])
    if graph.num_nodes == 0:  # PyG gives an empty graph, and no error
        raise ValueError(f"RDKit cannot read the SMILES {cells[smiles]!r}")
    graph.x, graph.edge_attr = one_hot(graph.x, x_map), one_hot(graph.edge_attr, e_map)
    graph.update({name: cells[name] for name in ids})
    if targets:  # an empty cell is a missing value, and whole numbers stay integers, so that they can be classes
        texts = [cells[name] or "nan" for name in targets]
        graph.y = torch.tensor([int(text) if re.fullmatch(r"-?\d+", text) else float(text) for text in texts])
    return graph


def main() -> None:
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("table")
    parser.add_argument("output")
    parser.add_argument("--smiles", default="smiles")
    parser.add_argument("--targets", nargs="*", default=[])
    parser.add_argument("--ids", nargs="*", default=[])
    arguments = parser.parse_args()
    graphs = []
    with open(arguments.table, newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file, skipinitialspace=True)
        if missing := {arguments.smiles, *arguments.targets, *arguments.ids} - set(rows.fieldnames or []):
            raise SystemExit(f"There is no column {sorted(missing)}. Split at commas, the header is {rows.fieldnames}.")
        for row in rows:
            try:
                graphs.append(graph_of(row, arguments.smiles, arguments.targets, arguments.ids))
            except ValueError as error:
                raise SystemExit(f"Line {rows.line_num}: {error}. Fix that line, or remove it.") from None
    torch.save(graphs, arguments.output)


if __name__ == "__main__":
    main()
