"""Batches: one global order, cut into micro-batches that are dealt to the ranks like cards."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from engine.data import Split
from engine.errors import UserError
from engine.seeds import reseed, seed_for
from engine.settings import Config
from engine.world import World, start_worker


class MicroBatch(NamedTuple):
    step: int  # counted over the whole run; -1 in evaluation
    number: int  # within the global batch
    parts: int  # how many micro-batches the global batch has
    size: int  # 0 for a rank that has nothing to do in this step
    data: Any  # sample numbers, until the loader puts their batch here


class ExactSampler(DistributedSampler[MicroBatch]):
    """Unlike its parent it never pads, so each sample counts once, and its batches do not depend on the world size."""

    def __init__(self, dataset: Any, config: Config, world: World, train: bool, weights: Any = None) -> None:
        super().__init__(dataset, world.size, world.rank, shuffle=train, seed=config.seed)
        self.length, self.micro_size = len(dataset), config.micro_batch_size or config.batch_size
        self.batch_size = config.batch_size if train else self.length
        self.epoch_steps = (math.floor if config.drop_last else math.ceil)(self.length / self.batch_size)
        if self.epoch_steps == 0:
            raise UserError(f"--drop-last leaves none of the {self.length} samples. Pass a smaller --batch-size.")
        self.steps = range(0, 2**62) if train else range(-1, 0)  # those of the run that are still to do
        self.weights = None if weights is None else torch.as_tensor(weights, dtype=torch.float64)
        if (w := self.weights) is not None and not (w.shape == (self.length,) and w.min() >= 0 < w.sum() < math.inf):
            raise UserError(f"sample_weights must return {self.length} finite weights, none negative and not all zero.")

    def order(self) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed_for(self.seed, "order", self.epoch))
        if self.weights is None:
            return torch.randperm(self.length, generator=generator) if self.shuffle else torch.arange(self.length)
        draws = torch.rand(self.length, generator=generator, dtype=torch.float64) * (ends := self.weights.cumsum(0))[-1]
        return torch.searchsorted(ends, draws, right=True)

    def __iter__(self) -> Iterator[MicroBatch]:
        order, first = self.order(), self.epoch * self.epoch_steps if self.shuffle else -1
        for step in range(max(first, self.steps.start), min(first + self.epoch_steps, self.steps.stop)):
            start = (step - first) * self.batch_size
            size = min(self.batch_size, self.length - start)
            parts = math.ceil(size / self.micro_size)
            for number in range(self.rank, parts, self.num_replicas):
                indices = order[start + size * number // parts : start + size * (number + 1) // parts].tolist()
                yield MicroBatch(step, number, parts, len(indices), indices)
            if self.rank >= parts and self.shuffle:
                yield MicroBatch(step, self.rank, parts, 0, None)


@dataclass
class Fetcher(Dataset[MicroBatch]):
    split: Split
    seed: int

    def __getitem__(self, micro: MicroBatch) -> MicroBatch:
        if self.split.draws:
            reseed(self.seed, "fetch", micro.step, micro.number)
        return micro._replace(data=self.split.fetch(micro.data)) if micro.size else micro


def to_device(batch: Any, device: torch.device) -> Any:
    def move(item: Any) -> Any:
        if hasattr(item, "to"):  # MPS has no pinned memory, and would copy from a tensor that is already freed
            return item.to(device, non_blocking=device.type != "mps")
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{f.name: to_device(getattr(item, f.name), device) for f in fields(item) if f.init})
        return item

    return batch if device.type == "cpu" else pytree.tree_map(move, batch, is_leaf=lambda item: hasattr(item, "to"))


class Loader:
    """This rank's micro-batches of a split, on the device."""

    def __init__(self, name: str, split: Split, config: Config, world: World, weights: Any = None) -> None:
        self.name, self.world, self.waited = name, world, 0.0
        self.sampler = ExactSampler(split.dataset, config, world, name == "train", weights)
        self.fetcher: Any = Fetcher(split, config.seed)
        self.loader = DataLoader(
            self.fetcher,
            batch_size=None,
            sampler=self.sampler,
            collate_fn=copy.copy,  # the fetcher's batch is ready as it is
            num_workers=config.workers,
            persistent_workers=config.workers > 0,
            worker_init_fn=start_worker,
            pin_memory=world.device.type not in ("cpu", "mps"),
        )

    def __iter__(self) -> Iterator[MicroBatch]:
        self.world.watchdog.beat(f"fetching {self.name} data")
        asked, direct = time.perf_counter(), not (self.loader.num_workers or self.loader.pin_memory)
        for micro in (self.fetcher[micro] for micro in self.sampler) if direct else self.loader:
            self.waited += time.perf_counter() - asked
            self.world.watchdog.beat(f"in step {micro.step + 1}" if micro.step >= 0 else f"evaluating {self.name} data")
            yield micro._replace(data=to_device(micro.data, self.world.device))
            self.world.watchdog.beat(f"fetching {self.name} data")
            asked = time.perf_counter()
        self.world.watchdog.beat(f"waiting for the others after its {self.name} data")
