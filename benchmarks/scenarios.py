"""Put plain DDP, Lightning, Accelerate and the generated train.py through the same troubles, on two gloo ranks."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import scenario_task as task
import torch
from harness import launch, new_folder, print_row, use_one_thread
from scenario_systems import SYSTEMS
from torch_geometric.data import Batch

System = Callable[[int | None], None]


def result(system: System, folder: Path | None = None, size: int = 2, every: int | None = None) -> Any:
    folder = folder or new_folder()
    launch(partial(system, every), folder, size, timeout=60)
    if not (folder / "result.pt").exists():
        errors = re.findall(r"\b(\w+Error)\b", "".join(log.read_text() for log in folder.glob("*.log")))
        raise RuntimeError(f"fails ({errors[0] if errors else 'no result'})")
    return torch.load(folder / "result.pt", weights_only=True)


def verdict(gap: float) -> str:
    return "exact" if gap < 1e-5 else f"off by {gap:.2g}"


def compare_weights(one: Any, other: Any) -> str:
    return verdict(max(float((one[name] - other[name]).abs().max()) for name in one))


def lazy_model(system: System) -> str:
    os.environ["NO_DRY_RUN"] = "1"
    try:
        result(system)
        return "trains"
    except RuntimeError as error:
        failure = str(error)
    finally:
        del os.environ["NO_DRY_RUN"]
    result(system)
    return f"{failure}; trains after a dry run"


def same_bits(system: System) -> str:
    """Every step has all samples, and there is no dropout, so only the order of additions can differ."""
    torch.use_deterministic_algorithms(True)
    one, two = (result(system, size=size)["weights"] for size in (1, 2))
    torch.use_deterministic_algorithms(False)
    gap = max(float((one[name] - two[name]).abs().max()) for name in one)
    return f"differ by {gap:.1g}" if gap else "equal"


def against_a_plain_loop(system: System) -> str:
    """The oracle batches nothing, so no graph can lose a relation."""
    model = task.build_model()
    optimizer = torch.optim.SGD(model.parameters(), task.RATE)
    for _ in range(task.epochs()):
        optimizer.zero_grad()
        losses = [task.step(model, Batch.from_data_list([graph]))["loss"] for graph in task.load_data()["train"]]
        torch.cat(losses).mean().backward()
        optimizer.step()
    return compare_weights(result(system)["weights"], model.state_dict())


def validation_score(system: System) -> str:
    reported, model = result(system), task.build_model()
    model.load_state_dict(reported["weights"])
    truth = task.step(model.eval(), Batch.from_data_list(task.load_data()["val"]))["loss"].mean()
    return verdict(abs(reported["val_loss"] - float(truth.detach())))


def interrupted(system: System, signal: str, size: int, every: int | None) -> str:
    folder = new_folder()
    os.environ["INTERRUPT"] = signal
    launch(partial(system, every), folder, timeout=60)
    del os.environ["INTERRUPT"]
    return compare_weights(result(system, folder, size, every)["weights"], result(system, every=every)["weights"])


def missing_rank(system: System) -> str:
    folder = new_folder()
    launch(partial(system, None), folder, absent=1, timeout=20)
    named = re.search(r"missing.*\b1\b", (folder / "0.log").read_text())
    return "named within 20 s" if named else "waits; not named in 20 s"


SCENARIOS: dict[str, tuple[str, Callable[[System], str]]] = {
    "lazy": ("A lazy model", lazy_model),
    "rare": ("A relation in one graph of eight: weights", against_a_plain_loop),
    "uneven": ("Three validation samples: loss", validation_score),
    "counts": ("Unequal target counts: weights", against_a_plain_loop),
    "resume": ("Killed mid-epoch, resumed: weights", partial(interrupted, signal="SIGKILL", size=2, every=2)),
    "resize": ("The same, resumed on one process", partial(interrupted, signal="SIGKILL", size=1, every=2)),
    "sigterm": ("SIGTERM mid-epoch, resumed: weights", partial(interrupted, signal="SIGTERM", size=2, every=None)),
    "bits": ("One and two ranks, deterministic kernels: bits", same_bits),
    "missing": ("A rank that never starts", missing_rank),
}


def outcome(measure: Callable[[System], str], system: System) -> str:
    task.CALLS[0] = 0
    try:
        return measure(system)
    except RuntimeError as error:
        return str(error)


def main() -> None:
    use_one_thread()
    print_row("", *SYSTEMS, head=True)
    for name in sys.argv[1:] or SCENARIOS:
        os.environ["SCENARIO"] = name
        title, measure = SCENARIOS[name]
        print_row(title, *(outcome(measure, system) for system in SYSTEMS.values()))


if __name__ == "__main__":
    main()
