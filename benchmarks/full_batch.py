"""Time an epoch of a GCN on one whole graph, in one process, beside a plain loop. Both validate and keep the best."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking whether there is a GPU spoils CUDA for forked ranks

import peers
import torch
import torch._dynamo
import torch.utils.tensorboard  # imports are done once, before the processes are forked
from harness import in_turns, new_folder, print_row, ratio_to_fastest, run_ours, step_times, use_one_thread
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_undirected
from workloads import SUBJECT

# Nodes, edges, features and epochs
SIZES = {"Cora's size": (2708, 5278, 1433, 200), "PubMed's size": (19_717, 44_324, 500, 60)}
TASK = """
from full_batch import SUBJECT, build_model, step
load_data = lambda options: dict.fromkeys(("train", "val"), SUBJECT["graph"])
"""


def citations(nodes: int, edges: int, features: int) -> Data:
    """Each paper has a few words, and one of them tells its topic. So the validation loss falls for a long time."""
    torch.manual_seed(0)
    topic, x = torch.arange(nodes) % 7, torch.full((nodes, features), 0.01).bernoulli()
    x[torch.arange(nodes), topic] = 1
    masks = {"train_mask": torch.arange(nodes) < 140, "val_mask": torch.arange(nodes) >= nodes - 500}
    return Data(x, to_undirected(torch.randint(nodes, (2, edges))), y=topic, **masks)


class GCN(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, 16), GCNConv(16, 7)

    def forward(self, graph: Data) -> Tensor:
        hidden = nn.functional.dropout(self.first(graph.x, graph.edge_index).relu(), 0.5, self.training)
        return self.second(hidden, graph.edge_index)


def build_model(options: Any = None, spec: Any = None) -> nn.Module:
    return GCN(SUBJECT["graph"].num_features)


def step(model: nn.Module, graph: Data, context: Any) -> dict[str, Tensor]:
    mask = graph[f"{context.split}_mask"]
    return {"loss": nn.functional.cross_entropy(model(graph)[mask], graph.y[mask], reduction="none")}


def plain_loop(epochs: int) -> None:
    graph, model = SUBJECT["graph"].to(peers.own_device()), build_model().to(peers.own_device())
    optimizer, end_epoch, best = peers.fused_adamw(model), peers.EpochSaver(), math.inf
    for epoch in range(epochs):
        optimizer.zero_grad()
        loss = step(model.train(), graph, SimpleNamespace(split="train"))["loss"].mean()
        loss.backward()
        optimizer.step()
        end_epoch(model, optimizer)
        with torch.no_grad():
            score = step(model.eval(), graph, SimpleNamespace(split="val"))["loss"].mean().item()
        print(epoch, loss.item(), score, flush=True)
        if score < best:
            best = score
            peers.save("best.pt", model, optimizer)


def epoch_milliseconds(train: Callable[[], None]) -> float:
    times = step_times(train, size=1)[5:]
    return 1000 * (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", help="a device type, such as cuda")
    arguments = parser.parse_args()
    peers.DEVICE = arguments.device
    use_one_thread()
    (task := new_folder() / "gcn_task.py").write_text(TASK)
    print_row("Graph", "Plain loop", "train.py", "No extras", "Speed", "The same, with no extras", head=True)
    for name, (*shape, epochs) in SIZES.items():
        SUBJECT["graph"] = citations(*shape)
        ours = partial(run_ours, "--task", task, "--epochs", epochs, "--device", arguments.device)
        systems = {"plain": partial(plain_loop, epochs), "ours": ours, "alone": partial(ours, alone=True)}
        times = in_turns({label: partial(epoch_milliseconds, run) for label, run in systems.items()}, arguments.rounds)
        ratios = [ratio_to_fastest(times[label], times["plain"]) for label in ("ours", "alone")]
        print_row(name, *(f"{median(values):.3g}" for values in times.values()), *ratios)


if __name__ == "__main__":
    main()
