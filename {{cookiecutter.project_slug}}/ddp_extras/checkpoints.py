"""Reading checkpoints: nothing in them runs as code, and a damaged one is named."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import torch

from ddp_extras import UserError
from ddp_extras.old_formats import FORMAT, upgraded

Checkpoint = dict[str, Any]


def read_checkpoint(path: Path, mmap: bool = False) -> Checkpoint:
    """In today's format. With `mmap`, a tensor takes memory only when it is used."""
    return as_checkpoint(read_file(path, mmap), path)


def read_file(path: Path, mmap: bool) -> Any:
    try:
        is_archive = zipfile.is_zipfile(path)
        if is_archive:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
                if damaged := archive.testzip():
                    raise ValueError(f"bad checksum in {damaged}")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap and is_archive)
    except Exception as error:
        raise unusable(path, f"{type(error).__name__}: {str(error)[:100]}") from None


def as_checkpoint(content: Any, path: Path) -> Checkpoint:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise unusable(path, "it has no format number, and may hold weights alone")
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, which is newer than this train.py. Update train.py.")
    return upgraded(content)


def unusable(path: Path, why: str) -> UserError:
    return UserError(
        f"{path} is missing, damaged or not from train.py ({why}). "
        "Nothing was changed. Put a whole checkpoint, such as best.pt, in its place, or use another folder."
    )
