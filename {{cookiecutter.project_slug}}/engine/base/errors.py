"""Errors: what was seen, the cause and the cure."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable

import torch
from tqdm import tqdm

if sys.version_info < (3, 10) or torch.__version__ < "2.6.0.dev0":
    sys.exit(f"This needs Python 3.10 and torch 2.6 or newer, not {sys.version.split()[0]} and {torch.__version__}.")

CURES = {  # for the errors of torch and PyG, by a pattern in their text
    "out of memory": "Pass a smaller --micro-batch-size: gradients accumulate, so the batch stays the same.",
    "more than 1 value per channel": "BatchNorm got one sample. Pass --drop-last, with a new --out-dir.",
    "graph a second time": "train.py calls backward(), so step must not. Detach any tensor that outlives a step.",
    "ready only once": "Reentrant activation checkpointing clashes with unused parameters. Pass use_reentrant=False.",
    "does not require grad and does not have a grad_fn": (
        "Warm-up and evaluation run without gradients. If step differentiates, put @torch.enable_grad() above it."
    ),
    "Too many open files|items of ancdata": "The open-file limit is too low. Raise `ulimit -n`, or pass --workers 0.",
    "worker .pid|shared memory": "Loader workers may lack (shared) memory. Pass --workers 0, or enlarge /dev/shm.",
    "default_collate|stack expects each": "If the samples do not stack into a batch, give the task a build_collate.",
    "device-side assert|CUDA error": "To see the true line, set CUDA_LAUNCH_BLOCKING=1, or pass --device cpu.",
    "NCCL error|ncclSystemError|ncclUnhandledCudaError": (
        "Set NCCL_DEBUG=INFO for the cause, and try NCCL_SOCKET_IFNAME or NCCL_P2P_DISABLE=1. "
        "Under Slurm, ask for --gpus-per-node in place of --gpus-per-task."
    ),
    "add_self_loops|does not support bipartite": (
        "On a relation between two types, use a layer that takes two, such as SAGEConv, with add_self_loops=False."
    ),
    "HeteroDataBatch' has no attribute 'batch": "A heterogeneous batch has one for each type: batch[node_type].batch.",
}


class UserError(Exception):
    """A problem that the user can fix. It is shown without a traceback."""


class Stopped(Exception):
    """All ranks agreed to stop early, and what there was to save is saved."""


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def cure_for(error: BaseException) -> str:
    for pattern, cure in CURES.items():
        if re.search(rf"\b({pattern})\b", str(error)):
            return cure
    return ""


def explain(error: BaseException) -> str:
    if isinstance(error, UserError) or (isinstance(error, SystemExit) and isinstance(error.code, str)):
        return str(error)
    return ("".join(traceback.format_exception(error)) + cure_for(error)).rstrip()
