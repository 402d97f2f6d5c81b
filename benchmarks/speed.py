"""Time the generated train.py beside its peers, in turns, on two gloo ranks of one thread each.

The time of a step is the mean over whole epochs after the first, with their checkpoints. The table gives the median of
the rounds, and the ratio to the fastest peer of each round as median (lowest to highest).
"""

from __future__ import annotations

import argparse
import json
import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import peers
import torch
import torch._dynamo
import torch.utils.tensorboard  # imports are done once, before the ranks are forked, for every system
from harness import launch_or_fail, print_row, run_ours
from workloads import MOLECULES, STEP_TIMES, WORKLOADS, write_task

PEERS = {
    "PyG's recipe": peers.pyg_recipe,
    "Tuned DDP": peers.tuned_ddp,
    "Lightning": peers.with_lightning,
    "Accelerate": peers.with_accelerate,
}


def step_milliseconds(name: str, train: Callable[[], None]) -> float:
    def work() -> None:
        train()
        Path(f"{os.environ['RANK']}.json").write_text(json.dumps(STEP_TIMES))

    workload, times = WORKLOADS[name], json.loads((launch_or_fail(work) / "0.json").read_text())
    steps = len(workload.data) // workload.batch_size
    assert len(times) == steps * workload.epochs, f"{len(times)} steps"
    return 1000 * (times[-1] - times[steps - 1]) / (len(times) - steps)


def compare(name: str, rounds: int, only: list[str] | None) -> None:
    workload = WORKLOADS[name]
    flags = ["--task", write_task(name), "--batch-size", workload.batch_size, "--epochs", workload.epochs]
    systems: dict[str, Callable[[], None]] = {label: partial(peer, workload) for label, peer in PEERS.items()}
    systems["train.py"] = partial(run_ours, *flags, "--device", "cpu")
    systems["Model alone"] = partial(peers.model_alone, workload)
    if name == "mlp":
        systems["Tuned DDP that indexes whole batches"] = partial(peers.tuned_ddp, workload, whole_batches=True)
    times: dict[str, list[float]] = {label: [] for label in systems if not only or label in only}
    assert workload.padded  # made once, before the ranks are forked
    for turn in range(rounds):
        for label in list(times)[:: -1 if turn % 2 else 1]:
            times[label].append(step_milliseconds(name, systems[label]))

    def ratio(labels: list[str]) -> str:
        against = [times[label] for label in labels if label in times]
        ratios = [min(theirs) / ours for ours, *theirs in zip(times["train.py"], *against, strict=True) if theirs]
        return f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""

    cells = {label: f"{median(values):.3g}" for label, values in times.items()}
    print_row(name, *(cells.get(label, "") for label in list(systems)[:6]), ratio(list(PEERS)))
    for label in (label for label in list(systems)[6:] if label in times):
        print_row(f"{name}, against {label}", "", cells[label], "", "", cells["train.py"], "", ratio([label]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="the systems to run, train.py among them")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print(f"{platform.platform()}, {os.cpu_count()} cores, torch {torch.__version__}; milliseconds a step\n")
    print_row("Workload", *PEERS, "train.py", "Model alone", "Against the fastest peer", head=True)
    for name in arguments.workloads:
        if name == "mutagenicity" and not MOLECULES.is_dir():
            print_row(name, "skipped: set MUTAGENICITY to the TU data set's folder")
        else:
            compare(name, arguments.rounds, arguments.only)


if __name__ == "__main__":
    main()
