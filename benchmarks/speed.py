"""Time the generated train.py beside its peers, in turns, on two gloo ranks of one thread each.

The time of a step is the mean from the start of the second epoch. The table gives the median of the rounds, and ratios
within each round as median (lowest to highest).
"""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable
from functools import partial
from statistics import median

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking whether there is a GPU spoils CUDA for forked ranks

import peers
import torch
import torch._dynamo
import torch.utils.tensorboard  # imports are done once, before the ranks are forked, for every system
from harness import in_turns, print_row, ratio_to_fastest, run_ours, step_times, use_one_thread
from workloads import MOLECULES, WORKLOADS, write_task

PEERS: dict[str, Callable[..., None]] = {
    "PyG's recipe": peers.pyg_recipe,
    "Tuned DDP": peers.tuned_ddp,
    "Whole batches": partial(peers.tuned_ddp, whole_batches=True),  # for tensors only
    "Lightning": peers.with_lightning,
    "Accelerate": peers.with_accelerate,
}
COLUMNS = [*PEERS, "train.py", "No extras", "Deterministic", "Model in DDP", "Model alone"]
RATIOS = ["Speed against the fastest peer", "The same, with no extras", "Time against the model alone"]


def step_milliseconds(name: str, train: Callable[[], None], ranks: int) -> float:
    workload, times = WORKLOADS[name], step_times(train, ranks)
    steps = len(workload.data) // workload.batch_size
    assert len(times) == steps * workload.epochs, f"{len(times)} steps"
    return 1000 * (times[-1] - times[steps]) / (len(times) - 1 - steps)


def compare(name: str, rounds: int, labels: list[str], ranks: int) -> None:
    workload = WORKLOADS[name]
    flags = ["--task", write_task(name), "--batch-size", workload.batch_size, "--epochs", workload.epochs]
    systems: dict[str, Callable[..., None]] = {label: partial(peer, workload) for label, peer in PEERS.items()}
    systems["train.py"] = partial(run_ours, *flags, "--device", peers.DEVICE)
    systems["No extras"] = partial(systems["train.py"], alone=True)
    systems["Deterministic"] = partial(systems["train.py"], "--deterministic")
    systems["Model alone"] = partial(peers.model_alone, workload)
    systems["Model in DDP"] = partial(peers.model_alone, workload, in_ddp=True)
    del systems["PyG's recipe" if workload.make_model else "Whole batches"]
    assert workload.padded  # made once, before the ranks are forked
    measures = {label: partial(step_milliseconds, name, systems[label], ranks) for label in labels if label in systems}
    times = in_turns(dict(measures), rounds)
    cells = [f"{median(times[label]):.3g}" if label in times else "" for label in labels]
    rivals = [times[label] for label in PEERS if label in times]
    ratios = [
        ratio_to_fastest(times["train.py"], *rivals),
        ratio_to_fastest(times["No extras"], *rivals) if "No extras" in times else "",
        ratio_to_fastest(times["Model alone"], times["train.py"]) if "Model alone" in times else "",
    ]
    print_row(name, *cells, *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=COLUMNS, help="the systems to run, train.py among them")
    parser.add_argument("--device", default="cpu", help="a device type, such as cuda")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    peers.DEVICE = arguments.device
    use_one_thread()
    machine = f"{platform.platform()}, {os.cpu_count()} cores, torch {torch.__version__}"
    print(f"{machine}; {arguments.ranks} rank(s) on {arguments.device}; milliseconds a step\n")
    print_row("Workload", *arguments.only, *RATIOS, head=True)
    for name in arguments.workloads:
        if name.startswith("mutagenicity") and not MOLECULES.is_dir():
            print_row(name, "skipped: set MUTAGENICITY to the TU data set's folder")
        else:
            compare(name, arguments.rounds, arguments.only, arguments.ranks)


if __name__ == "__main__":
    main()
