"""Other orders of an epoch's samples than torch.randperm: the task's own, weighted, and too long to list."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ddp_extras import UserError

LONGEST_LISTED_ORDER = 2**22  # samples
STRETCH = 2**16  # how many places of a long order are worked out at once
DRAW_GLOBALLY = "Use the global generators of torch, random or numpy.random, change no list in place, and sort any set."


@dataclass
class TasksOrder:
    """The task's sample_order. Every rank calls these methods."""

    function: Callable[[int], Any]
    split: Any
    all_gather: Callable[[Any], list[Any]]
    steps: list[int] = field(default_factory=list)  # of each epoch

    def count_steps(self, config: Any) -> list[int]:
        """A schedule needs the length of the run before it starts."""
        if not self.draw(0).equal(self.draw(0)):
            raise UserError(f"sample_order gives another order each time for the same epoch. {DRAW_GLOBALLY}")
        epochs, steps_left = config.epochs or (math.inf if config.max_steps else 10), config.max_steps or math.inf
        while len(self.steps) < epochs and steps_left > 0:
            self.steps.append(self.steps_in(self.draw(len(self.steps))))
            steps_left -= self.steps[-1]
        if 0 in self.steps:
            advice = "Give it more samples, or pass --no-drop-last."
            raise UserError(f"sample_order gives epoch {self.steps.index(0)} less than a batch. {advice}")
        if config.schedule == "step" and len(set(self.steps)) > 1:
            advice = "Drop that flag, return a StepLR from build_scheduler, and pass --scheduler-every epoch."
            raise UserError(f"--schedule step needs epochs of one length, and those of sample_order differ. {advice}")
        return self.steps

    def for_training(self, epoch: int) -> Tensor:
        order, batching = self.draw(epoch), self.split.batching
        checksum = hash(tuple(order.tolist()))
        if len(set(self.all_gather(checksum))) > 1:
            raise UserError(f"sample_order gives the ranks different orders for epoch {epoch}. {DRAW_GLOBALLY}")
        if self.steps[epoch : epoch + 1] not in ([], [self.steps_in(order)]):
            raise UserError(
                f"sample_order gives epoch {epoch} {self.steps_in(order)} steps, but {self.steps[epoch]} at the start, "
                "when the schedule was made. Let the length of the order depend on `epoch` alone."
            )
        if batching["order_checksum"].get(epoch, checksum) != checksum and not self.split.config.accept_changes:
            raise UserError(
                f"The run stopped within epoch {epoch}, and sample_order now gives that epoch another order. "
                "Some samples would be repeated, and others missed. To go on, pass --accept-changes."
            )
        batching["order_checksum"] = {epoch: checksum}
        return order

    def steps_in(self, order: Tensor) -> int:
        config = self.split.config
        return (math.floor if config.drop_last else math.ceil)(len(order) / config.batch_size)

    def draw(self, epoch: int) -> Tensor:
        self.split.seed_everything(self.split.seed, "order", epoch)
        given = self.function(epoch)
        given = list(given) if isinstance(given, Iterator | torch.utils.data.Sampler) else given
        try:
            order = torch.as_tensor(given.tolist() if hasattr(given, "tolist") else given, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            order = torch.zeros(0)
        is_list_of_integers = order.dim() == 1 and order.dtype is torch.long
        if not is_list_of_integers or order.min() < 0 or order.max() >= len(self.split):
            raise UserError(
                f"sample_order must return one flat list of sample numbers from 0 to {len(self.split) - 1}, "
                f"with at least one. For epoch {epoch} it returned {given!r:.100}."
            )
        return order


def weighted_order(weights: Tensor, generator: torch.Generator) -> Tensor:
    """With replacement. torch.multinomial takes no more than 2**24 weights."""
    ends = weights.cumsum(0)
    points = torch.rand(len(weights), generator=generator, dtype=torch.float64) * ends[-1]
    return torch.searchsorted(ends, points, right=True)


class LongOrder:
    """A permutation of range(length), or that range itself if there is no generator. Slices of it are tensors."""

    def __init__(self, length: int, generator: torch.Generator | None) -> None:
        self.length = length
        self.half_bits = ((length - 1).bit_length() + 1) // 2
        self.keys = torch.randint(2**30, (6,), generator=generator).tolist() if generator else []
        self.start, self.stretch = 0, torch.zeros(0, dtype=torch.long)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, places: slice) -> Tensor:
        start, stop, _ = places.indices(self.length)
        if start < self.start or stop > self.start + len(self.stretch):
            self.start = start
            self.stretch = self.scrambled(torch.arange(start, min(max(stop, start + STRETCH), self.length)))
        return self.stretch[start - self.start : stop - self.start]

    def scrambled(self, numbers: Tensor) -> Tensor:
        """A Feistel network permutes all numbers of so many bits. One that lands beyond the length goes round again."""
        mask = 2**self.half_bits - 1
        left, right = numbers >> self.half_bits, numbers & mask
        for key in self.keys:
            mixed = (right ^ key) * 0x45D9F3B & 0xFFFFFFFF
            mixed = (mixed ^ mixed >> 16) * 0x45D9F3B & 0xFFFFFFFF
            left, right = right, left ^ (mixed ^ mixed >> 16) & mask
        numbers = left << self.half_bits | right
        is_beyond = numbers >= self.length
        if is_beyond.any():
            numbers[is_beyond] = self.scrambled(numbers[is_beyond])
        return numbers
