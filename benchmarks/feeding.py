"""Time what surrounds the training step, beside what people use: graphs on disk, evaluation and sampling."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch._dynamo  # imported once, before the ranks are forked
import torch.distributed as dist
import torch.utils.tensorboard
import torch_geometric as pyg
from harness import (
    in_turns,
    launch_or_fail,
    new_folder,
    print_row,
    ratio_to_fastest,
    run_ours,
    step_times,
    use_one_thread,
)
from scaling import Homogeneous, OnDisk
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data
from workloads import SUBJECT, GraphModel, step

from example.graph_data import program_graphs
from example.neighbours import NeighbourSampler
from example.node_data import citation_graph, with_reverse_relations

BATCH = 256
TASK = """
import os, time
from workloads import SUBJECT, step as plain_step
def mark(name):
    if os.environ["RANK"] == "0":
        print(time.time(), file=open(name, "a"))
prepare_data = lambda options: None
load_data = lambda options: SUBJECT["splits"]
load_inputs = lambda options, spec: mark("begun") or SUBJECT["splits"]["val"]
build_model = lambda options, spec: SUBJECT["model"]()
predict = lambda model, batch: model(batch).argmax(1)
metrics = lambda outputs: mark("scored") or {}
def step(model, batch, context):
    if context.split == "train":
        mark("trained")
    return plain_step(model, batch)
"""


def task_file() -> Path:
    (path := new_folder() / "fed_task.py").write_text(TASK)
    return path


def report(title: str, theirs: Callable[[], float], ours: Callable[[], float], rounds: int) -> None:
    times = in_turns({"theirs": theirs, "ours": ours}, rounds)
    medians = (f"{1000 * median(values):.3g}" for values in times.values())
    print_row(title, *medians, ratio_to_fastest(times["ours"], times["theirs"]))


def from_disk(rounds: int) -> None:
    graphs = [Data(x=g["token"].x, edge_index=g["next"].edge_index, y=g.y) for g in program_graphs(2560, 20)]
    disk: Any = OnDisk(graphs)
    SUBJECT.update(splits={"train": disk}, model=Homogeneous)

    def pygs_loader(workers: int) -> None:
        dist.init_process_group("gloo")
        plain, sampler = Homogeneous(), DistributedSampler[int](disk)
        step(plain, next(iter(pyg.loader.DataLoader(graphs))))
        model = torch.nn.parallel.DistributedDataParallel(plain)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        loader = pyg.loader.DataLoader(
            disk, BATCH // 2, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
        )
        for batch in (batch for _ in range(4) for batch in loader):
            optimizer.zero_grad()
            step(model, batch)["loss"].mean().backward()
            optimizer.step()

    def seconds(train: Callable[[], None]) -> float:
        times = step_times(train)
        return (times[-1] - times[9]) / 30

    for workers in (0, 1):
        ours = partial(run_ours, "--task", task_file(), "--batch-size", BATCH, "--epochs", 4, "--workers", workers)
        title = f"A step on graphs from disk, from the second epoch, {workers} worker(s)"
        report(title, partial(seconds, partial(pygs_loader, workers)), partial(seconds, ours), rounds)


def evaluation(rounds: int) -> None:
    graphs = program_graphs(10_240, 20)
    SUBJECT.update(splits={"train": graphs[:BATCH], "val": graphs}, model=partial(GraphModel, graphs[0].edge_types))
    flags = ["--task", task_file(), "--batch-size", BATCH]

    @torch.no_grad()
    def pygs_loader() -> None:
        model = SUBJECT["model"]().eval()
        step(model, next(iter(pyg.loader.DataLoader(graphs))))
        start = time.time()
        for batch in pyg.loader.DataLoader(graphs[int(os.environ["RANK"]) :: 2], BATCH // 2):
            step(model, batch)
        Path(f"{os.environ['RANK']}.txt").write_text(str(time.time() - start))

    def theirs() -> float:
        return max(float(path.read_text()) for path in launch_or_fail(pygs_loader).glob("*.txt"))

    def last_mark(folder: Path, name: str) -> float:
        return float((folder / name).read_text().split()[-1])

    def validating() -> float:
        folder = launch_or_fail(partial(run_ours, *flags, "--epochs", 2))
        return last_mark(folder, "scored") - last_mark(folder, "trained")

    def predicting() -> float:
        folder = launch_or_fail(partial(run_ours, run, *flags, script="predict.py"))
        return (folder / "predictions.csv").stat().st_mtime - last_mark(folder, "begun")

    run = launch_or_fail(partial(run_ours, *flags, "--epochs", 1, "--out-dir", "run")) / "run"
    report("Validating 10,240 program graphs", theirs, validating, rounds)
    report("`predict.py` on them, from loaded inputs to the written file", theirs, predicting, rounds)


def sampling(rounds: int) -> None:
    if not (pyg.typing.WITH_PYG_LIB or pyg.typing.WITH_TORCH_SPARSE):
        print_row("Sampling neighbours", "skipped: NeighborLoader needs pyg-lib")
        return

    def seconds(batches: Callable[[], Any]) -> float:
        start = time.time()
        count = sum(1 for _ in batches())
        return (time.time() - start) / count

    for papers in (10_000, 1_000_000):
        graph, seeds = with_reverse_relations(citation_graph(papers)), torch.randperm(papers)[:6400]
        ours = partial(map, NeighbourSampler(graph, "paper", [15, 15]), seeds.view(-1, 128).tolist())
        loader = pyg.loader.NeighborLoader(graph, [15, 15], ("paper", seeds), batch_size=128)
        report(
            f"Sampling for 128 of {papers:,} papers", partial(seconds, loader.__iter__), partial(seconds, ours), rounds
        )


def main() -> None:
    parts = {part.__name__: part for part in (from_disk, evaluation, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    use_one_thread()
    print_row("", "Theirs (ms)", "Ours (ms)", "Ratio", head=True)
    for name in arguments.parts:
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
