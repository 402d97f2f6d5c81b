"""Python imports this at its start, in each process of the command, since its folder is first on PYTHONPATH."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
AT_THE_START = ["lifetime", "files", "libraries", "trackers", "lifeline"]
WITH_TORCH = [
    "gpus",
    "cuda",
    "loopback",
    "launch",
    "sync_batchnorm",
    "collectives",
    "wrapper",
    "training",
    "batches",
    "shortening",
]


def install(names: list[str]) -> None:
    for name in names:
        importlib.import_module(f"ddp_smoke.observer.inside.{name}").install()


def run_module(spec: Any) -> None:
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def start() -> None:
    # The package is found without putting its folder on the path, where train.py would hide the user's own.
    run_module(importlib.machinery.PathFinder.find_spec("ddp_smoke", [str(HERE.parents[2])]))
    from ddp_smoke.observer.inside.patching import after_import

    install(AT_THE_START)
    after_import("torch", lambda _: install(WITH_TORCH))
    sys.path[:] = [folder for folder in sys.path if Path(folder) != HERE]
    if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):  # the environment's own
        run_module(hidden)


try:
    start()
except Exception:  # Python would go on, and the script would write to the user's files
    traceback.print_exc()
    print("smoke cannot observe this process. It needs Python 3.10 or newer.", file=sys.stderr, flush=True)
    os._exit(2)
