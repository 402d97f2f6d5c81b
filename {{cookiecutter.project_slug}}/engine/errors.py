"""Errors: what was seen, the cause and the cure."""

from __future__ import annotations

import re
import sys
import traceback

import torch
from tqdm import tqdm

if sys.version_info < (3, 10) or torch.__version__ < "2.6.0.dev0":
    sys.exit(f"This needs Python 3.10 and torch 2.6 or newer, not {sys.version.split()[0]} and {torch.__version__}.")

CURES = {  # for torch's own errors, by a pattern in their text
    "out of memory": "Pass a smaller --micro-batch-size: gradients accumulate, so the batch stays the same.",
    "more than 1 value per channel": "BatchNorm got one sample. Pass --drop-last, with a new --out-dir.",
    "graph a second time": "train.py calls backward(), so step must not. Detach any tensor that outlives a step.",
    "ready only once": "Reentrant activation checkpointing clashes with unused parameters. Pass use_reentrant=False.",
    "worker .pid|shared memory": "Loader workers may lack (shared) memory. Pass --workers 0, or enlarge /dev/shm.",
    "default_collate|stack expects each": "If the samples do not stack into a batch, give the task a build_collate.",
}


class UserError(Exception):
    """A problem that the user can fix. It is shown without a traceback."""


class Stopped(Exception):
    """All ranks agreed to stop early, and what there was to save is saved."""


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def cure_for(error: BaseException) -> str:
    return next((cure for pattern, cure in CURES.items() if re.search(rf"\b({pattern})\b", str(error))), "")


def explain(error: BaseException) -> str:
    if isinstance(error, UserError) or (isinstance(error, SystemExit) and isinstance(error.code, str)):
        return str(error)
    return ("".join(traceback.format_exception(error)) + cure_for(error)).rstrip()
