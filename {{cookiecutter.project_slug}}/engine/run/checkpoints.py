"""Reading checkpoints, of this format and of every earlier one."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.base.errors import UserError
from engine.launch.world import World

CHECKPOINT_FORMAT = 2
MODEL_KEYS = ("model", "omitted", "unreached", "settings", "spec", "schemas", "progress", "total_steps")
Checkpoint = dict[str, Any]


def read_file(path: Path, only_on_use: bool = False) -> Any:
    try:
        is_archive = zipfile.is_zipfile(path)
        if is_archive:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
                if damaged := archive.testzip():
                    raise ValueError(f"bad checksum in {damaged}")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive and only_on_use)
    except Exception as error:
        raise unusable(path, f"{type(error).__name__}: {str(error)[:100]}") from None


def unusable(path: Path, why: str) -> UserError:
    return UserError(
        f"{path} is missing, damaged or not from train.py ({why}). "
        "Nothing was changed. Put a whole checkpoint, such as best.pt, in its place, or use another folder."
    )


def upgraded(content: Any, path: Path) -> Checkpoint:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise unusable(path, "it has no format number")
    if content["format"] > CHECKPOINT_FORMAT:
        raise UserError(f"{path} has format {content['format']}, which is newer than this train.py. Update train.py.")
    return from_format_1(content) if content["format"] == 1 else content


def read_checkpoint(path: Path, world: World) -> Checkpoint:
    """A collective: rank 0 reads the file, and hands it to the others."""
    with world.watchdog.patience(f"reading {path}"):
        checkpoint = upgraded(read_file(path), path) if world.rank == 0 else None
    return dict(world.share(checkpoint))


def read_weights(path: Path, world: World) -> Checkpoint:
    """A collective. Only what a model needs, from a checkpoint or from a plain state dict."""
    part = None
    if world.rank == 0:
        with world.watchdog.patience(f"reading {path}"):
            content = read_file(path, only_on_use=True)
            if isinstance(content, Mapping) and content and all(isinstance(v, Tensor) for v in content.values()):
                content = {"format": CHECKPOINT_FORMAT, "model": content, "omitted": {}, "unreached": []}
            checkpoint = upgraded(content, path)
            part = {key: checkpoint.get(key) for key in MODEL_KEYS}
    return dict(world.share(part))


def from_format_1(old: Checkpoint) -> Checkpoint:
    """It had no scheduler or scaler of torch's, kept the whole log, and took the data's fingerprint in another way."""
    settings, progress, facts = old["settings"], old["progress"], old["facts"]
    rounding = math.floor if settings["drop_last"] else math.ceil
    epoch_steps = rounding(facts["data"]["train data length"] / settings["batch_size"])
    epoch, step_in_epoch = divmod(progress["step"], epoch_steps)
    validation_steps = settings["validate_every_steps"] or epoch_steps
    end_rows = [row["step"] for row in progress["rows"] if row["step"] % epoch_steps and row["step"] % validation_steps]
    scaler = torch.amp.GradScaler("cpu", progress["loss_scale"], enabled=settings["precision"] == "fp16").state_dict()
    comparable = {name: fact for name, fact in facts["data"].items() if name == "splits" or name.endswith("length")}
    return old | {
        "format": CHECKPOINT_FORMAT,
        "upgraded_from": 1,
        "scaler": scaler and scaler | {"_growth_tracker": progress["calm"]},
        "schemas": {(): old["schema"]} if old["schema"] else {},
        "omitted": {},
        "flags": None,
        "scans": {},
        "samples_as_in_format_1": True,
        "built_groups": {},
        "facts": facts | {"data": comparable},
        "progress": {
            **{name: progress[name] for name in ("step", "sums", "rows", "best", "best_step")},
            "epoch": epoch,
            "step_in_epoch": step_in_epoch,
            "end_row_step": max(end_rows, default=0),
            "validations_since_best": progress["stale"],
            "items_per_sample": progress["unit"] / settings["batch_size"],
        },
    }
