"""The cause and the fix for errors that Python, torch and PyG word badly."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from ddp_extras import UserError

PEER_LOST = "Lost contact with another rank. One that does not answer was killed (out of memory?) or cut off."
FIXES = {  # by a pattern in the error's text
    "out of memory": "Pass a smaller --micro-batch-size: gradients accumulate, so the batch stays the same.",
    "more than 1 value per channel": (
        "BatchNorm got one sample. Pass --drop-last and a --micro-batch-size of at least 3, with a new --out-dir."
    ),
    "graph a second time": "train.py calls backward(), so step must not. Detach any tensor that outlives a step.",
    "ready only once": "Reentrant activation checkpointing clashes with unused parameters. Pass use_reentrant=False.",
    "does not require grad and does not have a grad_fn": (
        "Warm-up and evaluation run without gradients. If step differentiates, put @torch.enable_grad() above it."
    ),
    "Too many open files|items of ancdata": "The open-file limit is too low. Raise `ulimit -n`, or pass --workers 0.",
    "No space left on device": "A disk is full. Free some space, and rerun to resume from the last checkpoint.",
    "worker .pid|shared memory": "Loader workers may lack (shared) memory. Pass --workers 0, or enlarge /dev/shm.",
    "default_collate|stack expects each": "If the samples do not stack into a batch, give the task a build_collate.",
    r"Expected target size|Expected input batch_size|Expected \dD .unbatched. or \dD": (
        "If each sample is a ready batch, pass --micro-batch-size 1, and let build_collate return `lambda x: x[0]`."
    ),
    "NCCL error|ncclSystemError|ncclUnhandledCudaError": (
        "Set NCCL_DEBUG=INFO for the cause, and try NCCL_SOCKET_IFNAME or NCCL_P2P_DISABLE=1. "
        "Under Slurm, ask for --gpus-per-node in place of --gpus-per-task."
    ),
    "device-side assert|CUDA error": "To see the true line, set CUDA_LAUNCH_BLOCKING=1, or pass --device cpu.",
    "connectFullMesh|Unable to find address": "The ranks cannot connect. Check GLOO_SOCKET_IFNAME and firewalls.",
    "on module 'GCNConv": "GCNConv cannot join two node types. Use GraphConv or SAGEConv for that relation.",
    r"add_self_loops' attribute set to 'True' on module '(\w+)": r"Pass add_self_loops=False to your \1.",
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs": (
        "Delete .cuda() and device='cuda': train.py moves the model and each batch. For a new tensor, use x.device."
    ),
    "to be on the same device": "Make that tensor a buffer of the model, or make it with device=x.device.",
    "unscale FP16 gradients": "Weights that train must be float32: call .float(). --precision fp16 does the rest.",
    "'torch.jit' has no attribute": "Torch 2.16 removed TorchScript, which PyG 2.8 needs: pip install 'torch<2.16'",
    "AdamW? does not support sparse": (
        "Pass --optimizer sgd, give the embeddings to a SparseAdam in build_optimizer, or make them with sparse=False."
    ),
    r"(\w+).step.. missing 1 required positional argument: 'closure": (
        r"\1 needs a closure. Use another optimizer, or pass one around compute_gradients in train.py."
    ),
    "HeteroDataBatch' has no attribute 'batch": "A heterogeneous batch has one for each type: batch[node_type].batch.",
    "Unsupported global": "Checkpoints and other ranks take plain values only. Use tensors, float() or .tolist().",
}
FIXES_ON_JOINED_OUTPUTS = {  # for the task's functions that get the outputs of all ranks
    "KeyError": (
        "If step returns that, its shape differs between micro-batches, so it cannot be concatenated. "
        "Reduce it to one row a sample, keep only the real items (values[mask]), or return a list of rows."
    ),
    "Default process group": "This function gets the outputs of all ranks already. Delete the collective.",
}


def explain_error(error: BaseException) -> str:
    """The text to show. An error that may come from the user's code keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    # The functions that it passed through tell what was being done, and their variables to what.
    calls = {frame.f_code.co_name: frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)}
    if known := explain_launch_error(error, calls):
        return known
    fixes = FIXES | FIXES_ON_JOINED_OUTPUTS if calls.keys() & {"metrics", "batch_loss", "after_step"} else FIXES
    text = f"{type(error).__name__}: {error}"
    matches = ((re.search(rf"\b(?:{pattern})\b", text), fix) for pattern, fix in fixes.items())
    fix = next((match.expand(fix) for match, fix in matches if match), "")
    if not fix and (isinstance(error, dist.DistNetworkError) or "gloo/transport" in str(error)):
        return f"{PEER_LOST}\n  ({str(error)[:200].splitlines()[0]})"
    return ("".join(traceback.format_exception(error)) + fix).rstrip()


def explain_launch_error(error: BaseException, calls: Mapping[str, Any]) -> str:
    if "read_launcher" in calls:
        return find_bad_variable(os.environ, calls["read_launcher"].get("name", "RANK"))
    if "meet_other_ranks" in calls and "create_server" in calls:
        where = "MASTER_ADDR={address} MASTER_PORT={port}".format_map(calls["meet_other_ranks"])
        advice = "Another job, or a second rank 0, may have that port. Choose another, and use one launcher."
        return f"Rank 0 cannot listen at {where}: {getattr(error, 'strerror', error)}.\n{advice}"
    return ""


def find_bad_variable(env: Mapping[str, str], rank_name: str) -> str:
    names = (rank_name, "WORLD_SIZE", "MASTER_PORT") if rank_name == "RANK" else (rank_name, "MASTER_PORT")
    for name in names:
        if not env.get(name, "").strip().isdecimal():
            seen = f"{name}={env[name]!r}" if name in env else f"{name} is not set"
            advice = "Set all of RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or none."
            return f"{seen}, but this launch needs a whole number on each rank. {advice}"
    return ""
