"""The sampler: one global order, cut into micro-batches that are dealt to the ranks like cards."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from engine.base.errors import UserError
from engine.base.indices import as_index
from engine.base.seeds import seed_for
from engine.batches.cutting import (
    ACCELERATOR_PASS_COST,
    CPU_PASS_COST,
    cut_evenly,
    cut_in_order,
    cut_sorted,
    deal_by_size,
)
from engine.batches.orders import LONGEST_LISTED_ORDER, LongOrder
from engine.batches.splits import Split
from engine.launch.world import World
from engine.settings.values import Settings


@dataclass
class MicroBatch:
    """What one forward pass gets."""

    step: int  # of the run. Evaluation counts its batches from -1 down.
    number: int  # within the global batch
    size: int
    samples: Sequence[int] = ()  # their numbers in the split; none for a stream
    batch: Any = None  # the loader puts it here
    error: str = ""  # why the loader could not
    global_size: int = 0  # the samples of all ranks in this step
    is_last: bool = False  # of this rank in this step
    is_repeat: bool = False  # it only keeps an idle rank in step with the others, and counts for nothing
    is_out_of_order: bool = False  # in evaluation: the split was sorted by size


def steps_per_epoch(split: Split, config: Settings) -> int | None:
    """None for a stream of unknown length."""
    if split.length is None:
        return None
    rounding = math.floor if config.drop_last else math.ceil
    if rounding(split.length / config.batch_size) == 0:
        raise UserError(f"--drop-last leaves none of the {split.length} samples. Pass a smaller --batch-size.")
    return rounding(split.length / config.batch_size)


def cut_for_training(samples: list[int], split: Split, config: Settings, world: World) -> list[list[int]]:
    most, budget = config.micro_batch_size, config.micro_batch_budget or math.inf
    if split.sizes is None or split.keeps_order:
        return cut_without_mixing(samples, split, config)
    pairs = largest_first(samples, split.sizes)
    if not split.is_padded:
        return deal_by_size(pairs, most, budget)
    return cut_sorted(pairs, most, budget, CPU_PASS_COST if world.device.type == "cpu" else ACCELERATOR_PASS_COST)


def cut_without_mixing(samples: Sequence[int], split: Split, config: Settings) -> list[Any]:
    if split.sizes is None or not config.micro_batch_budget:
        return cut_evenly(samples, config.micro_batch_size)
    pairs = list(zip(split.sizes[as_index(list(samples))].tolist(), samples, strict=True))
    return cut_in_order(pairs, config.micro_batch_size, config.micro_batch_budget, split.is_padded)


def largest_first(samples: Sequence[int], sizes: Tensor) -> list[tuple[float, int]]:
    index = as_index(list(samples))
    ordered, places = sizes[index].sort(descending=True, stable=True)
    return list(zip(ordered.tolist(), index[places].tolist(), strict=True))


def own_turns(parts: int, rank: int, ranks: int) -> list[tuple[int, bool, bool]]:
    """Which of a step's parts a rank takes, whether as a repeat, and whether as its last.

    All ranks take equally many, so that collectives match: DDP's, and any in the model's own layers.
    """
    turns = range(rank, math.ceil(parts / ranks) * ranks, ranks)
    return [(turn % parts, turn >= parts, turn == turns[-1]) for turn in turns]


class ExactSampler(DistributedSampler[MicroBatch]):
    """Unlike its parent it never pads, so each sample counts once, and its batches do not depend on the world size."""

    def __init__(self, split: Split, config: Settings, world: World) -> None:
        length: Any = range(split.length or 0)
        super().__init__(length, world.size, world.rank, shuffle=config.shuffle, seed=config.seed)
        self.split, self.config, self.world = split, config, world
        self.first_step, self.total_steps = 0, sys.maxsize  # of the run
        self.done_in_epoch = 0  # steps to leave out, when a run resumes

    def order(self) -> Tensor | LongOrder:
        generator = torch.Generator().manual_seed(seed_for(self.seed, "order", self.epoch))
        length = len(self.split.dataset)
        if self.split.weights is not None:
            ends = self.split.weights.cumsum(0)
            draws = torch.rand(length, generator=generator, dtype=torch.float64) * ends[-1]
            return torch.searchsorted(ends, draws, right=True)
        if length > LONGEST_LISTED_ORDER and not self.split.lists_its_order:
            return LongOrder(length, generator if self.shuffle else None)
        return torch.randperm(length, generator=generator) if self.shuffle else torch.arange(length)

    def __iter__(self) -> Iterator[MicroBatch]:
        order, size = self.order(), self.config.batch_size
        positions = range(self.done_in_epoch, steps_per_epoch(self.split, self.config) or 0)
        for step, position in zip(range(self.first_step, self.total_steps), positions, strict=False):
            batch = order[position * size : (position + 1) * size].tolist()
            parts = cut_for_training(batch, self.split, self.config, self.world)
            for number, is_repeat, is_last in own_turns(len(parts), self.rank, self.num_replicas):
                micro = MicroBatch(step, number, len(parts[number]), parts[number], global_size=len(batch))
                micro.is_repeat, micro.is_last = is_repeat, is_last
                yield micro


def evaluation_plan(split: Split, config: Settings, world: World, in_batches: bool) -> list[MicroBatch]:
    """This rank's share of a whole split. A batch_loss needs it in order, and in batches of --batch-size."""
    everything = range(len(split.dataset))
    if split.sizes is not None and split.is_padded and not in_batches:
        budget = config.micro_batch_budget or math.inf
        parts = cut_in_order(largest_first(everything, split.sizes), config.micro_batch_size, budget, is_padded=True)
        plan = [MicroBatch(-1, number, len(part), part, is_out_of_order=True) for number, part in enumerate(parts)]
        return plan[world.rank :: world.size]
    size = config.batch_size if in_batches else len(everything)
    plan = []
    for position, start in enumerate(everything[::size]):
        for number, part in enumerate(cut_without_mixing(everything[start : start + size], split, config)):
            plan.append(MicroBatch(-1 - position, number, len(part), part))
    return plan[world.rank :: world.size]
