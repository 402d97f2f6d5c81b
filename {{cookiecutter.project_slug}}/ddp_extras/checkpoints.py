"""Reading checkpoints, and other trainers' weights: nothing in them runs as code, and a damaged one is named."""

from __future__ import annotations

import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ddp_extras import UserError
from ddp_extras.old_formats import FORMAT, upgraded

Checkpoint = dict[str, Any]
NOT_A_CHECKPOINT = """{path} is missing, damaged or not from train.py ({why}).
Nothing was changed. Put a whole checkpoint, such as best.pt, in its place, or use another folder."""
NOT_WEIGHTS = """--init-from cannot take weights from {path} ({why}).
Give a checkpoint of train.py. Or load the weights as their authors do, and torch.save(model.state_dict(), FILE)."""
WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model")  # preferred, if a file has several state dicts


def read_checkpoint(path: Path, mmap: bool = False) -> Checkpoint:
    """In today's format. With `mmap`, a tensor takes memory only when it is used."""
    content = read_file(path, mmap, NOT_A_CHECKPOINT)
    if not isinstance(content.get("format"), int):
        raise UserError(NOT_A_CHECKPOINT.format(path=path, why="it has no format number, and may hold weights alone"))
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, which is newer than this train.py. Update train.py.")
    return upgraded(content)


def read_weights(path: Path) -> Checkpoint:
    """From a checkpoint of ours, from a state dict, or from another trainer's file that holds one."""
    content = read_file(path, True, NOT_WEIGHTS)
    if isinstance(content.get("format"), int) and "progress" in content:
        return {key: part for key, part in upgraded(content).items() if key in ("model", "omitted", "unreached")}
    found = [
        key for key, part in content.items() if isinstance(part, dict) and any(map(torch.is_tensor, part.values()))
    ]
    found = [key for key in WEIGHTS_KEYS if key in found][:1] or found
    if len(found) > 1 or not (found or any(map(torch.is_tensor, content.values()))):
        raise UserError(NOT_WEIGHTS.format(path=path, why=f"it has {len(found)} state dicts, not one"))
    return {"model": content[found[0]] if found else content}


def read_file(path: Path, mmap: bool, refusal: str) -> Checkpoint:
    try:
        if is_archive := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
                if damaged := archive.testzip():
                    raise ValueError(f"bad checksum in {damaged}")
        with torch.serialization.safe_globals([Namespace]):  # many trainers save their flags, which are only data
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap and is_archive)
    except Exception as error:
        why = "it holds Python objects" if "Unsupported global" in str(error) else f"{error!r:.120}"
        raise UserError(refusal.format(path=path, why=why)) from None
    return content if isinstance(content, dict) else {}
