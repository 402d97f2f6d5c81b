"""What the benchmarks share: a generated project, and ranks forked from a process that has done its imports."""

from __future__ import annotations

import json
import multiprocessing
import os
import runpy
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch
from cookiecutter.main import cookiecutter
from torch.optim.optimizer import register_optimizer_step_post_hook

ROOT = Path(__file__).resolve().parent.parent
SCRATCH = tempfile.TemporaryDirectory(prefix="bench-")
EXAMPLES = ROOT / "{{cookiecutter.project_slug}}" / "tasks"
sys.path.insert(0, str(EXAMPLES))


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


@cache
def project() -> Path:
    """A generated project without its example's settings, so that train.py's own defaults hold."""
    folder = new_folder()
    made = Path(cookiecutter(str(ROOT), no_input=True, output_dir=folder, default_config={"replay_dir": str(folder)}))
    (made / "config.yaml").unlink()
    return made


def run_ours(*flags: object, script: str = "train.py", alone: bool = False) -> None:
    """With `alone`, the script is copied away from ddp_extras/."""
    folder = Path(shutil.copy(project() / script, new_folder())).parent if alone else project()
    sys.argv = [str(folder / script), *map(str, flags)]
    sys.path.insert(0, str(folder))
    runpy.run_path(sys.argv[0], run_name="__main__")


def as_rank(work: Callable[[], Any], env: dict[str, str], folder: Path) -> None:
    os.environ.update(env)
    os.chdir(folder)
    with open(f"{env['RANK']}.log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    work()


def launch(work: Callable[[], Any], folder: Path, size: int = 2, absent: int = 0, timeout: float = 900) -> list[Any]:
    """Run `work` on each rank, with torchrun's variables. Return the exit codes, with None for one that hung."""
    project()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks = []
    for rank in range(size - absent):
        env = {
            name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}.items()
        }
        ranks.append(multiprocessing.get_context("fork").Process(target=as_rank, args=(work, env, folder)))
        ranks[-1].start()
    deadline = time.monotonic() + timeout
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
        process.join()
    return codes


def launch_or_fail(work: Callable[[], Any], size: int = 2) -> Path:
    folder = new_folder()
    if launch(work, folder, size) != [0] * size:
        raise SystemExit("".join(log.read_text() for log in sorted(folder.glob("*.log"))))
    return folder


def step_times(train: Callable[[], Any], size: int = 2) -> list[float]:
    """When rank 0 ended each optimizer step."""

    def work() -> None:
        times: list[float] = []
        register_optimizer_step_post_hook(lambda *_: times.append(time.time()))
        train()
        Path(f"{os.environ['RANK']}.json").write_text(json.dumps(times))

    return list(json.loads((launch_or_fail(work, size) / "0.json").read_text()))


def in_turns(systems: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each system's measure in each round. The order turns round, so that a drift in the machine favours none."""
    results: dict[str, list[float]] = {label: [] for label in systems}
    for turn in range(rounds):
        for label in list(systems)[:: -1 if turn % 2 else 1]:
            results[label].append(systems[label]())
    return results


def ratio_to_fastest(ours: list[float], *peers: list[float]) -> str:
    """In each round, the fastest peer's time over ours: the median, the lowest and the highest."""
    ratios = [min(theirs) / own for own, *theirs in zip(ours, *peers, strict=True) if theirs]
    return f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else ""


def use_one_thread() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def print_row(*cells: object, head: bool = False) -> None:
    print("| " + " | ".join(map(str, cells)) + " |" + f"\n{'|---' * len(cells)}|" * head, flush=True)
