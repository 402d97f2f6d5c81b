"""What a run says at its start: what it found, and what may surprise."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ddp_extras.batchnorm import SharedBatchNorm
from ddp_extras.settings_checks import defaults_of

SHOWN_ELSEWHERE = ("task", "config", "out_dir", "optimizer", "lr", "schedule")


def say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def listed(items: Iterable[object], most: int = 5) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def task_notices(module: Any, known_names: list[str]) -> Iterator[str]:
    """What the task defines, and what looks misspelt."""
    defined = [name for name in known_names if callable(getattr(module, name, None))]
    yield f"{module.__file__} defines {', '.join(defined)}"
    absent = [name for name in known_names if name not in defined]
    with suppress(OSError, TypeError):  # it may have no source file
        source = "" if hasattr(module, "TASK_FUNCTIONS") else inspect.getsource(module)  # not train.py's own names
        for name in re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE):
            is_unused = name not in known_names and len(re.findall(rf"\b{name}\b", source)) == 1
            for meant in difflib.get_close_matches(name, absent, n=1, cutoff=0.8) if is_unused else []:
                yield f"Nothing calls the task's {name}. Did you mean {meant}?"


def settings_notice(config: Any, options: Any) -> str:
    """Every setting that is not a default, since a file that was made for another task can do harm unseen."""
    shown = [
        f"{name} {getattr(group, name)}"
        for group in (config, options)
        for name, default in defaults_of(group).items()
        if str(getattr(group, name)) != str(default) and name not in SHOWN_ELSEWHERE
    ]
    source = f"{config.config} and flags" if config.config else "flags"
    return f"Settings from {source}: {', '.join(shown) or 'all are defaults'}"


def parts_in_evaluation_mode(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        found |= parts_in_evaluation_mode(child, f"{prefix}{name}.") if child.training else {prefix + name: child}
    return found


def model_notices(model: nn.Module, optimized: set[Any], config: Any, ranks: int) -> Iterator[str]:
    if kept := parts_in_evaluation_mode(model):
        yield f"These parts came in evaluation mode, and stay so: {listed(kept)}"
    if idle := [name for name, p in model.named_parameters() if p.requires_grad and p not in optimized]:
        yield f"No optimizer holds these parameters, so they will not change: {listed(idle)}"
    if halves := [name for name, p in model.named_parameters() if p.requires_grad and p.dtype is torch.float16]:
        yield f"These train in float16, where small updates vanish and Adam gives NaN. Call .float(): {listed(halves)}"
    if config.micro_batch_size < config.batch_size and any(type(x).__name__ == "HANConv" for x in model.modules()):
        yield (
            "HANConv weighs relations by a mean over the nodes of a micro-batch, so results depend on the number of "
            "ranks. With --deterministic they do not. HGTConv has no such mean."
        )
    norms = [
        layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
    ]
    are_shared = all(isinstance(layer, SharedBatchNorm) for layer in norms)
    seen = config.micro_batch_size * (ranks if are_shared else 1)
    if norms and seen < config.batch_size:
        yield (
            f"BatchNorm sees {seen} samples of each batch of {config.batch_size}, so results depend on that. "
            "See --sync-batchnorm and --micro-batch-size."
        )
