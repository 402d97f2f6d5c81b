"""Checkpoints of formats 1 and 2 are converted on loading. Nothing else knows of them."""

from __future__ import annotations

import math
from typing import Any

import torch

FORMAT = 3
Row = dict[str, Any]
NEW_IN_FORMAT_2 = {
    "shuffle": True,
    "weight_decay_on": "all",
    "ema_decay": None,
    "min_lr": 0.0,
    "deterministic": False,
    "tf32": None,
}


def upgraded(checkpoint: Row) -> Row:
    if checkpoint["format"] == 1:
        checkpoint = from_format_1(checkpoint)
    return from_format_2(checkpoint) if checkpoint["format"] == 2 else checkpoint


def from_format_1(old: Row) -> Row:
    """It had no scheduler or scaler of torch's, counted no epochs, and held the whole log."""
    settings, progress, facts = NEW_IN_FORMAT_2 | old["settings"], old["progress"], old["facts"]
    rounding = math.floor if settings["drop_last"] else math.ceil
    steps = rounding(facts["data"]["train data length"] / settings["batch_size"])
    epoch, step_in_epoch = divmod(progress["step"], steps)
    validation_steps = settings["validate_every_steps"] or steps
    end_rows = [row["step"] for row in progress["rows"] if row["step"] % steps and row["step"] % validation_steps]
    scaler = torch.amp.GradScaler("cpu", progress["loss_scale"], enabled=settings["precision"] == "fp16").state_dict()
    return old | {
        "format": 2,
        "settings": settings,
        "scaler": scaler and scaler | {"_growth_tracker": progress["calm"]},
        "schemas": {(): old["schema"]} if old["schema"] else {},
        "omitted": {},
        "flags": None,
        "samples_as_in_format_1": True,
        "facts": facts | {"settings": NEW_IN_FORMAT_2 | facts["settings"]},
        "progress": {
            **{name: progress[name] for name in ("step", "sums", "rows", "best", "best_step")},
            "epoch": epoch,
            "step_in_epoch": step_in_epoch,
            "end_row_step": max(end_rows, default=0),
            "validations_since_best": progress["stale"],
            "items_per_sample": progress["unit"] / settings["batch_size"],
        },
    }


def from_format_2(old: Row) -> Row:
    settings, flags = old["settings"], old["flags"]
    best_mode = settings["best_mode"] or ("min" if settings["best_by"].endswith("loss") else "max")
    settings = settings | {"best_mode": best_mode}
    # The data's fingerprints were of another kind, so only its lengths can still be compared.
    facts = {name: fact for name, fact in old["facts"]["data"].items() if name == "splits" or name.endswith("length")}
    facts = {name: fact or 0 for name, fact in facts.items()}
    facts |= {name: str(settings[name]) for name, fact in old["facts"]["settings"].items() if fact != "a path"}
    facts |= {name.removeprefix("model "): x.removesuffix(" frozen") for name, x in old["facts"]["model"].items()}
    graph_types = {
        position: {
            key or None: {name: empty_value(*kind) for name, kind in kinds.items()} for key, kinds in schema.items()
        }
        for position, schema in old["schemas"].items()
    }
    return old | {
        "format": FORMAT,
        "settings": settings,
        "facts": facts,
        "batching": {
            "graph_types": graph_types,
            "plain_order": old["samples_as_in_format_1"],
            "lane_size": settings["micro_batch_size"],
        },
        "omitted": {name: row[:1].tolist() for name, row in old["omitted"].items()},  # the norm was too inexact
        "frozen": flags and switched_off(flags["trains"]),
        "in_evaluation_mode": flags and switched_off(flags["is_training"]),
        "bad_steps": old["progress"].get("bad_steps", 0),
        "changes": old["progress"].get("changes", []),
        "progress": progress_from_format_2(old["progress"]),
    }


def progress_from_format_2(old: Row) -> Row:
    rows, since_best, end = old["rows"], old["validations_since_best"], old["end_row_step"]
    if end and old["best"] is not None and end != old["best_step"]:  # that row only marked the end of a shorter run
        rows, since_best = [row for row in rows if row["step"] != end], max(0, since_best - 1)
    logged_step = rows[-1]["step"] if rows else 0  # a validation that was due is in its step's row
    same = ("step", "epoch", "step_in_epoch", "best", "items_per_sample", "sums", "log_size")
    return {name: old.get(name, 0) for name in same} | {
        "rows": rows,
        "logged_step": logged_step,
        "validated_step": logged_step,
        "validations_since_best": since_best,
    }


def empty_value(kind: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(kind, torch.dtype):
        return torch.zeros(shape, dtype=kind)
    return 0 if kind == "number" else []


def switched_off(flags: dict[str, bool]) -> list[str]:
    """Of the model alone, among all the modules that were saved."""
    return [name.partition(".")[2] for name, is_on in flags.items() if not is_on and name.split(".")[0] == "model"]
