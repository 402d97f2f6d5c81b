"""Evaluation: each sample once, on the plain model, with no collective inside the loop for uneven ranks to hang in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.batches import Loader, MicroBatch
from engine.devices import autocast
from engine.progress import add_sums, means
from engine.seeds import reseed
from engine.settings import Config
from engine.task import Task
from engine.trainer import Totals, read_back, totals_of


@torch.no_grad()
def run_split(
    model: nn.Module, call: Callable[..., Any], loader: Loader, config: Config
) -> Iterator[tuple[MicroBatch, Any]]:
    world = loader.world
    for buffer in model.buffers() if world.size > 1 else []:
        dist.broadcast(shared := buffer.contiguous(), 0)  # running statistics are rank 0's
        buffer.copy_(shared)
    model.eval()
    for micro in loader:
        if world.watchdog.stop:
            break
        reseed(config.seed, "compute", micro.step, micro.number, device=world.device)
        with autocast(config.precision, world.device):
            outputs = call(model, micro.data)
        yield micro, outputs
    model.train()


def evaluate(model: nn.Module, task: Task, loader: Loader, config: Config) -> dict[str, float] | None:
    """The split's scores, the same on every rank, or None if a rank was asked to stop meanwhile."""
    world, kept = loader.world, {}
    totals: Totals = []
    for micro, outputs in run_split(model, task.step, loader, config):
        totals += totals_of(outputs)
        if task.metrics:  # a copy, because a tensor from a loader worker holds a file handle
            kept[micro.number] = {name: value.to("cpu", copy=True) for name, value in outputs.items()}
    shares = world.gather((read_back(totals, loader.name)[0], kept, world.watchdog.stop))
    scores = None
    if world.rank == 0 and not any(stopped for *_, stopped in shares):
        scores = means(reduce(add_sums, (sums for sums, *_ in shares)))
        if task.metrics:
            with world.watchdog.patience("computing metrics"):
                parts = [part for _, part in sorted(item for _, kept, _ in shares for item in kept.items())]
                names = dict.fromkeys(name for part in parts for name in part)
                joined = {name: concatenate([part[name] for part in parts if name in part]) for name in names}
                scores |= {f"{loader.name}/{name}": float(value) for name, value in task.metrics(joined).items()}
    return world.share(scores)


def concatenate(parts: list[Tensor]) -> Tensor:
    """Join along the first dimension. Parts of unequal width, such as padded sequences, are flattened first."""
    even = len({part.shape[1:] for part in parts}) == 1
    joined = torch.cat([torch.atleast_1d(part) if even else part.flatten() for part in parts])
    return joined.float() if joined.dtype in (torch.bfloat16, torch.float16) else joined
