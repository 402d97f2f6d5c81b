"""A forward pass that runs again must find the buffers as they were, and must not update them a second time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import torch
from torch import Tensor, nn

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # the names of BatchNorm's buffers


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that a checkpoint holds. The others are each rank's own caches."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    saved = set(map(id, model.state_dict(keep_vars=True).values())) if buffers else set()
    return {name: buffer for name, buffer in buffers.items() if id(buffer) in saved}


def copies_of(buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tensor with two names is copied once, so that it stays shared."""
    copies = {buffer: buffer.detach().clone() for buffer in set(buffers.values())}
    return {name: copies[buffer] for name, buffer in buffers.items()}


def swap_buffers(model: nn.Module, buffers: dict[str, Tensor]) -> None:
    """Put these into the model, and the model's into the dict. A copy in place would spoil a pending backward pass."""
    for name, buffer in buffers.items():
        path, _, attribute = name.rpartition(".")
        owner = attrgetter(path)(model) if path else model
        buffers[name] = getattr(owner, attribute)
        setattr(owner, attribute, buffer)


@contextmanager
def using_buffers(model: nn.Module, buffers: dict[str, Tensor]) -> Iterator[None]:
    """Within it, the model reads and updates these in place of its own."""
    swap_buffers(model, buffers)
    try:
        yield
    finally:
        swap_buffers(model, buffers)


def are_equal(one: Tensor, other: Tensor) -> bool:
    if one.layout is not torch.strided:  # a graph's adjacency, which torch cannot compare
        return True
    return one.shape == other.shape and one.allclose(other, rtol=0, atol=0, equal_nan=True)
