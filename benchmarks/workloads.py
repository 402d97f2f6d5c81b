"""The benchmark's data, models and loss. Every system trains these."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import harness
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torch_geometric.data import HeteroData
from torch_geometric.nn import AttentionalAggregation, HeteroConv, Linear, SAGEConv

from example.graph_data import program_graphs, read_graphs
from example.tu_folders import WALKS

MOLECULES = Path(os.environ.get("MUTAGENICITY", harness.ROOT.parent / "shared" / "data" / "Mutagenicity"))


@cache
def molecules_by_element() -> list[HeteroData]:
    """One node type for each element, and one relation for each pair of elements that bond."""
    graphs = []
    for molecule in read_graphs(MOLECULES)[:4096]:
        element = molecule["node"].x[:, 1 + WALKS :].argmax(1)
        bonds = torch.cat([edges for relation, edges in molecule.edge_index_dict.items() if relation[1] != "to"], 1)
        graph, local = HeteroData(y=molecule.y), torch.zeros_like(element)
        for kind in element.unique().tolist():
            atoms = (element == kind).nonzero()[:, 0]
            local[atoms], graph[f"e{kind}"].x = torch.arange(len(atoms)), torch.ones(len(atoms), 1)
        for one, other in set(map(tuple, element[bonds].T.tolist())):
            chosen = (element[bonds[0]] == one) & (element[bonds[1]] == other)
            graph[f"e{one}", "bond", f"e{other}"].edge_index = local[bonds[:, chosen]]
        graphs.append(graph)
    return graphs


class GraphModel(nn.Module):
    """Two lazy HeteroConv layers, 32 wide, and attention pooling over all nodes."""

    def __init__(self, relations: list[Any]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(HeteroConv({r: SAGEConv((-1, -1), 32) for r in relations}) for _ in range(2))
        self.pool, self.head = AttentionalAggregation(Linear(-1, 1)), Linear(-1, 2)

    def forward(self, batch: Any) -> Tensor:
        nodes = batch.x_dict
        for conv in self.convs:
            nodes = {kind: x.relu() for kind, x in conv(nodes, batch.edge_index_dict).items()}
        graph = torch.cat([batch[kind].batch for kind in nodes])
        return self.head(self.pool(torch.cat(list(nodes.values())), graph, dim_size=batch.num_graphs))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def cnn() -> nn.Module:
    blocks = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 64), (64, 128))]
    return nn.Sequential(*blocks, nn.Conv2d(128, 128, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def large_mlp() -> nn.Module:
    """25 million parameters."""
    middle = [nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(6)]
    return nn.Sequential(nn.Linear(32, 2048), nn.ReLU(), *middle, nn.Linear(2048, 10))


def rows(count: int, *shape: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, *shape, generator=generator), torch.arange(count) % 10)


@dataclass
class Workload:
    make_data: Callable[[], Any]
    batch_size: int  # over both ranks; it divides the data, so that every system does the same steps
    epochs: int  # the first is not timed
    make_model: Callable[[], nn.Module] | None = None  # by default, GraphModel

    @cached_property
    def data(self) -> Any:
        return self.make_data()

    @cached_property
    def relations(self) -> list[Any]:
        return sorted({relation for graph in self.data for relation in graph.edge_types})

    @cached_property
    def padded(self) -> Any:
        """For the peers, outside the timing: PyG batches rightly only if every graph has every type."""
        if self.make_model:
            return self.data
        widths = {kind: x.shape[1] for graph in self.data for kind, x in graph.x_dict.items()}
        graphs = [copy.copy(graph) for graph in self.data]
        for graph in graphs:
            for kind in widths.keys() - set(graph.node_types):
                graph[kind].x = torch.zeros(0, widths[kind])
            for relation in set(self.relations) - set(graph.edge_types):
                graph[relation].edge_index = torch.zeros(2, 0, dtype=torch.long)
        return graphs

    def model(self) -> nn.Module:
        return self.make_model() if self.make_model else GraphModel(self.relations)


WORKLOADS = {
    "programs-20": Workload(lambda: program_graphs(12_800, 20), 256, 3),
    "programs-20-short": Workload(lambda: program_graphs(2048, 20), 256, 12),
    "mutagenicity": Workload(molecules_by_element, 128, 2),
    "mutagenicity-short": Workload(lambda: molecules_by_element()[:1024], 128, 5),
    "programs-100": Workload(lambda: program_graphs(10_240, 100), 256, 2),
    "programs-100-short": Workload(lambda: program_graphs(2048, 100), 256, 6),
    "mlp": Workload(lambda: rows(102_400, 32), 512, 4, mlp),
    "cnn": Workload(lambda: rows(768, 3, 32, 32), 64, 3, cnn),
    "25M": Workload(lambda: rows(3072, 32), 256, 2, large_mlp),
}
SUBJECT: dict[str, Any] = {}  # the data and model that scaling.py has under test, for its forked ranks


def step(model: nn.Module, batch: Any) -> dict[str, Tensor]:
    inputs, target = batch if isinstance(batch, list | tuple) else (batch, batch.y)
    return {"loss": nn.functional.cross_entropy(model(inputs), target, reduction="none")}


def write_task(name: str, splits: str = "{'train': workload.data}") -> Path:
    """The workload as a task file for train.py."""
    path = harness.new_folder() / "bench_task.py"
    path.write_text(
        f"from workloads import WORKLOADS, step\nworkload = WORKLOADS[{name!r}]\n"
        f"load_data = lambda options: {splits}\nbuild_model = lambda options, spec: workload.model()\n"
    )
    return path
