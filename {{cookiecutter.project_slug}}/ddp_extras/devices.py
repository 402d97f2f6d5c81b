"""What train.py cannot see when each rank picks its device alone: nodes that differ, and two ranks on one GPU."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddp_extras import UserError


def check_devices(device: torch.device, wanted: str, precision: str, all_gather: Callable[[Any], list[Any]]) -> None:
    """Every rank must call this, before the first collective on the device."""
    module = torch.get_device_module(device)
    not_emulated = {"including_emulation": False} if device.type == "cuda" else {}
    if precision == "bf16" and hasattr(module, "is_bf16_supported") and not module.is_bf16_supported(**not_emulated):
        raise UserError(f"{device} has no hardware for bf16. Pass --precision fp16 or --precision fp32.")
    properties = module.get_device_properties(device) if hasattr(module, "get_device_properties") else None
    own = {"host": socket.gethostname(), "type": device.type, "index": device.index, "visible": hiding_variables()}
    own["uuid"] = str(getattr(properties, "uuid", ""))  # tells one GPU a task, each numbered 0, from a shared one
    own["why"] = f" ({why_no_accelerator()})" if (wanted, device.type) == ("auto", "cpu") else ""
    if (note := compare_devices(all_gather(own))) and dist.get_rank() == 0:
        print(note, flush=True)


def check_float64(device: torch.device, config: Any) -> None:
    """Exact sums need it, and so does the GradScaler of older torch releases."""
    if device.type == "mps" and (config.deterministic or (config.precision == "fp16" and torch.__version__ < "2.8")):
        raise UserError("MPS has no float64. Leave out --deterministic and --precision fp16, or pass --device cpu.")


def compare_devices(ranks: list[dict[str, Any]]) -> str:
    """Refuse what cannot work, and return a note on what may surprise."""
    types = {
        each["type"]: f"rank {n} on {each['host']} has {each['type']}{each['why']}" for n, each in enumerate(ranks)
    }
    if len(types) > 1:
        sides = "; ".join(types.values())
        raise UserError(f"Ranks would train on different devices: {sides}. Fix that node, or pass --device cpu.")
    if "cpu" in types:
        return ranks[0]["why"] and f"Training on the CPU{ranks[0]['why']}."
    for each in ranks:
        if ranks.count(each) > 1:
            raise UserError(
                f"{ranks.count(each)} ranks on {each['host']} share {each['type']}:{each['index']} "
                f"({each['visible']}). Each rank needs its own: start fewer ranks, or pass --device cpu."
            )
    if "cuda" in types and len({(each["host"], each["visible"], each["index"]) for each in ranks}) < len(ranks):
        return "Each rank sees one GPU, with which NCCL can fail. If it does, ask Slurm for --gpus-per-node."
    return ""


def hiding_variables() -> str:
    names = [name for name in sorted(os.environ) if name.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))]
    return " ".join(f"{name}={os.environ[name]}" for name in names) or "no visible-devices variable is set"


def why_no_accelerator() -> str:
    if torch.accelerator.is_available():
        return f"this torch has no backend for several ranks on {torch.accelerator.current_accelerator()}"
    if torch.backends.cuda.is_built():
        return f"torch finds no usable cuda device: none is here, or the driver is missing or old; {hiding_variables()}"
    return "this build of torch finds no accelerator"
