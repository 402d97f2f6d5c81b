"""Looking into batches, outputs and models, and running a model without changing it."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ddp_extras.buffers import copies_of, using_buffers
from ddp_extras.workers import leaves
from ddp_smoke.observer.events import user_lines
from ddp_smoke.observer.inside.digests import digest
from train import copy_to, sums_of


def identity(value: Any) -> int:
    """Equal, in any process, for equal samples or batches. `digest` knows their order, and `leaves` opens objects."""
    return hash((digest(value), *sorted(map(digest, leaves(value)))))


def sketch(tensor: Tensor) -> Tensor:
    """Up to 2,000 of a tensor's values, and its mean."""
    flat = tensor.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return torch.cat([flat[:: 1 + len(flat) // 2000].double(), flat.sum().double()[None] / max(1, len(flat))])


def summed_loss(outputs: dict[str, Any]) -> tuple[Tensor, float] | None:
    """The sum of the items' losses, and their number. None for outputs with no such loss: train.py judges those."""
    if "loss" not in outputs or (outputs["loss"].dim() == 0 and "count" not in outputs):
        return None
    total, count = sums_of(outputs, samples=1)["loss"]
    return total, float(count)


def copied(batch: Any) -> Any:
    """For a step that changes its batch in place."""
    try:
        return copy.deepcopy(batch)
    except RuntimeError:  # it holds a CSR tensor, or one that is not a leaf
        return copy_to(torch.device("cpu"), batch)


def task_line() -> str:
    """Where the task's own code stands, as file:line."""
    return next((line for line in user_lines() if not re.search("/(ddp_smoke/|ddp_extras/|smoke.py)", line)), "")


def attributes_of(model: nn.Module) -> dict[str, Any]:
    """Its modules' plain attributes, which `to` does not move and no checkpoint holds."""
    standard = vars(nn.Module())
    found = {(path, name): x for path, part in model.named_modules() for name, x in vars(part).items()}
    return {f"{path}.{name}".lstrip("."): x for (path, name), x in found.items() if name not in standard}


def has_running_statistics(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")  # BatchNorm and its kin


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to a model's modes, caches, counters and buffers."""
    attributes = {
        module: {name: copy.copy(x) if type(x) in (list, dict, set) else x for name, x in vars(module).items()}
        for module in model.modules()
    }
    was_training = model.training
    try:
        with using_buffers(model, copies_of(dict(model.named_buffers(remove_duplicate=False)))):
            yield
    finally:
        model.train(was_training)  # some modules do work of their own in train()
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)
