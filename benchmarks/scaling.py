"""Time each part of train.py on small and large inputs, and count its collectives on 2, 4 and 8 ranks."""

from __future__ import annotations

import argparse
import copy
import gc
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch._dynamo  # imported once, before the ranks are forked
import torch.distributed as dist
from harness import ROOT, launch_or_fail, new_folder, print_row, project, run_ours, use_one_thread
from torch import nn
from torch.utils.data import Subset
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.nn import GraphConv, global_add_pool
from workloads import SUBJECT, GraphModel, mlp, rows

from example.graph_data import program_graphs

PLAIN_SCRIPT = """
import os, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from task import build_model, load_data, step
dist.init_process_group("gloo")
data = load_data(None)["train"]
loader = DataLoader(data, 32, sampler=DistributedSampler(data))
model = torch.nn.parallel.DistributedDataParallel(build_model(None, None))
optimizer = torch.optim.AdamW(model.parameters())
step(model, next(iter(loader)))
"""
FIRST_STEP_TASK = """
import os, time, torch
load_data = lambda options: {"train": torch.utils.data.TensorDataset(torch.randn(100_000, 32))}
build_model = lambda options, spec: torch.nn.Linear(32, 1)
def step(model, batch):
    model(batch[0])
    os.write(1, f"first step at {time.time()}\\n".encode())
    time.sleep(1)
    os._exit(0)
"""


def start_up() -> None:
    folder = new_folder()
    (folder / "plain.py").write_text(PLAIN_SCRIPT)
    (folder / "task.py").write_text(FIRST_STEP_TASK)
    torchrun = [
        sys.executable,
        *["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"],
    ]

    def seconds(*script: Any) -> float:
        start = time.time()
        output = subprocess.run([*torchrun, *script], cwd=folder, capture_output=True, text=True).stdout
        return float(output.split("first step at ")[1].split()[0]) - start

    pairs = [(seconds(project() / "train.py", "--task", "task.py"), seconds("plain.py")) for _ in range(5)]
    ratios = sorted(ours / plain for ours, plain in pairs)
    ours, plain = map(median, zip(*pairs, strict=True))
    print(f"To the first step: {ours:.2f} s, plain DDP {plain:.2f} s; ratios {' '.join(f'{r:.2f}' for r in ratios)}")
    start = time.time()
    subprocess.run([sys.executable, "-m", "cookiecutter", ROOT, "--no-input", "-o", new_folder()], check=True)
    print(f"Generating a project: {time.time() - start:.2f} s\n")


class Homogeneous(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = GraphConv(-1, 2)

    def forward(self, batch: Any) -> Any:
        return global_add_pool(self.conv(batch.x, batch.edge_index), batch.batch)


class OnDisk:
    def __init__(self, graphs: list[Any]) -> None:
        self.folder, self.length = new_folder(), len(graphs)
        for index, graph in enumerate(graphs):
            torch.save({name: value.clone() for name, value in graph.items()}, self.folder / f"{index}.pt")

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return Data(**torch.load(self.folder / f"{index}.pt", weights_only=True))


def stored(graphs: list[Any]) -> Any:
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs)
    return dataset


TASK = """
import resource, time
import torch, workloads
marks = {}
def mark(name):
    marks.setdefault(name, []).append(time.time())
    marks.setdefault(name + " MiB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
def prepare_data(options): mark("start")
def load_data(options): return {"train": workloads.SUBJECT["data"]}
def load_inputs(options, spec):
    mark("start")
    return workloads.SUBJECT["data"]
def build_model(options, spec): return workloads.SUBJECT["model"]()
def step(model, batch):
    if torch.is_grad_enabled(): mark("step")
    return workloads.step(model, batch)
def predict(model, batch): return model(batch[0] if isinstance(batch, list) else batch).argmax(1)
"""


def marks_of(*flags: Any, script: str = "train.py") -> dict[str, Any]:
    def work() -> None:
        run_ours(*flags, script=script)
        torch.save(sys.modules["marked"].marks | {"end": time.time()}, f"{os.environ['RANK']}.pt")

    return dict(torch.load(launch_or_fail(work) / "0.pt", weights_only=True))


def profile(title: str, data: Any, model: Callable[[], nn.Module], *more: Any) -> None:
    SUBJECT.update(data=data, model=model)
    folder = new_folder()
    (folder / "marked.py").write_text(TASK)
    flags = ["--task", folder / "marked.py", "--out-dir", folder / "run", "--batch-size", 256, *more]
    first = marks_of(*flags, "--max-steps", 30)
    saved = torch.load(folder / "run" / "last.pt", weights_only=True)
    late = max(30, len(data) // 256 - 1)
    saved["progress"] |= {"step": late, "step_in_epoch": late}  # as if stopped at the end of the epoch
    torch.save(saved, folder / "run" / "last.pt")
    resumed = marks_of(*flags, "--max-steps", late + 1)
    predicted = marks_of(folder / "run" / "last.pt", "--task", folder / "marked.py", *more, script="predict.py")
    gaps = torch.tensor(first["step"], dtype=torch.float64).diff()
    print_row(
        title,
        f"{first['step'][0] - first['start'][0]:.2f}",
        f"{first['step MiB'] - first['start MiB']:.0f}",
        f"{1000 * gaps[2:].median():.1f}",
        f"{resumed['step'][0] - resumed['start'][0]:.2f}",
        f"{predicted['end'] - predicted['start'][0]:.1f}",
    )


def sizes() -> None:
    print_row("Data", "To step 1 (s)", "Added (MiB)", "Step (ms)", "Late resume (s)", "Predict all (s)", head=True)
    graphs = [copy.copy(graph) for graph in program_graphs(10_000, 20) * 10]
    gc.freeze()  # or each forked rank's first collection copies all these pages
    model = partial(GraphModel, graphs[0].edge_types)
    plain = [Data(x=g["token"].x, edge_index=g["next"].edge_index, y=g.y) for g in graphs]
    for count in (10_000, 100_000):
        profile(f"{count:,} `HeteroData` in a list", graphs[:count], model)
        profile(f"{count:,} `Data` in a list", plain[:count], Homogeneous)
        profile(f"{count:,} `Data` in an `InMemoryDataset`", stored(plain[:count]), Homogeneous)
    profile(
        "10,000 `HeteroData`, a `Subset` of an `InMemoryDataset`", Subset(stored(graphs[:11_000]), range(10_000)), model
    )
    profile("10,000 `HeteroData`, too large to pack", graphs[:10_000], model, "--pack-gb", 0)
    profile("10,000 `Data` on disk", OnDisk(plain[:10_000]), Homogeneous)
    del graphs, plain
    for count in (1_000_000, 10_000_000):
        profile(f"{count:,} tensor rows", rows(count, 32), mlp)


def collectives() -> None:
    SUBJECT.update(data=program_graphs(2048, 20))
    SUBJECT["model"] = partial(GraphModel, SUBJECT["data"][0].edge_types)
    (task := new_folder() / "marked.py").write_text(TASK)

    def work() -> None:
        calls: list[tuple[float, str, int]] = []

        def counted(name: str, function: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
            calls.append((time.time(), name, tensor.nbytes))
            return function(tensor, *arguments, **keywords)

        for name in ("all_reduce", "broadcast", "send", "recv"):
            setattr(dist, name, partial(counted, name, getattr(dist, name)))
        run_ours("--task", task, "--batch-size", 64, "--max-steps", 20)
        steps = sys.modules["marked"].marks["step"]
        during = Counter(name for when, name, _ in calls if steps[5] < when < steps[15])
        before = sum(size for when, _, size in calls if when < steps[0])
        Path(f"{os.environ['RANK']}.txt").write_text(f"{during.total() / 10:g};{before / 1024:.0f}")

    print_row("Ranks", "Collectives a step", "Start-up KiB, rank 0", "Start-up KiB, another rank", head=True)
    for size in (2, 4, 8):
        folder = launch_or_fail(work, size)
        print_row(size, *(folder / "0.txt").read_text().split(";"), (folder / "1.txt").read_text().split(";")[1])


def main() -> None:
    parts = {part.__name__: part for part in (start_up, sizes, collectives)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    use_one_thread()
    for name in parser.parse_args().parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
