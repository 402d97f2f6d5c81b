"""Buffers: state that a forward pass may change, so that it must be kept, put back and shared at the right moments."""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from engine.base.private import buffer_table, copy_all, is_saved_buffer
from engine.launch.world import World

SMALL_BUFFER = 2**20  # bytes. Larger ones, such as tables and graphs, are not copied at every step.


def has_running_statistics(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")  # BatchNorm and its kin


class Buffers:
    """Some of those buffers of a model that a checkpoint holds, by name. The others are each rank's own caches."""

    def __init__(self, model: nn.Module, statistics: bool = True, others: bool = True, small: bool = False) -> None:
        most_bytes = SMALL_BUFFER if small else math.inf
        self.places: dict[str, tuple[nn.Module, str]] = {}
        for prefix, module in model.named_modules():
            is_wanted = statistics if has_running_statistics(module) else others
            for name, buffer in module.named_buffers(recurse=False) if is_wanted else []:
                is_dense = not is_lazy(buffer) and buffer.layout is torch.strided
                if is_saved_buffer(module, name) and is_dense and buffer.nbytes <= most_bytes:
                    self.places[f"{prefix}.{name}".lstrip(".")] = module, name

    def current(self) -> dict[str, Tensor]:
        """Looked up anew, since a module may put another tensor in a buffer's place."""
        return {key: buffer_table(module)[name] for key, (module, name) in self.places.items()}

    def snapshot(self) -> dict[str, Tensor]:
        return copies_of(self.current())

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        current = self.current()
        for name, value in copies_of(snapshot).items():
            current[name].data = value

    def share(self, world: World) -> None:
        """A collective: give every rank rank 0's values."""
        if world.size > 1 and self.places:
            current = self.current()
            for name, value in world.share(current).items():
                current[name].data = value.to(current[name].device)


def copies_of(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    names_by_kind = defaultdict(list)
    for name, tensor in tensors.items():
        names_by_kind[tensor.dtype, tensor.device].append(name)
    copies: dict[str, Tensor] = {}
    for names in names_by_kind.values():
        copies.update(zip(names, copy_all([tensors[name].detach() for name in names]), strict=True))
    return copies
