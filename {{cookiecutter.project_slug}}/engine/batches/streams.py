"""Streams. Micro-batch k of every step comes from lane k, and a rank opens only its own lanes.

A plain IterableDataset has no lanes: every rank reads all of it, and keeps its share.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from engine.base.errors import UserError
from engine.base.seeds import reseed
from engine.batches.cutting import cut_evenly
from engine.batches.fetching import WorkerLoader
from engine.batches.fingerprints import digest_leaves, is_same_fact
from engine.batches.sampler import ExactSampler, MicroBatch
from engine.batches.splits import Split
from engine.launch.world import World, alone

UNSEEDED_STREAM = (
    "Give its shuffling a fixed seed, or draw from the global generators, which train.py seeds. "
    "Otherwise samples would be lost and doubled."
)


@dataclass
class StreamReader(IterableDataset[Any]):
    """Yields, for each step, this reader's micro-batches, the sizes of all that it saw, and a mark of the content."""

    split: Split
    seed: int
    batch_size: int
    micro_batch_size: int
    epoch: int = 0
    skip: int = 0  # steps to read and drop
    drop_last: bool = False  # leave out the short read that ends a lane
    reader: int = 0  # it keeps micro-batch `reader`, `reader + readers`, and so on
    readers: int = 1

    @property
    def lane_sizes(self) -> list[int]:
        return [len(part) for part in cut_evenly(range(self.batch_size), self.micro_batch_size)]

    def __iter__(self) -> Iterator[tuple[list[MicroBatch], dict[int, int], float]]:
        sizes = dict(enumerate(self.lane_sizes)) if self.split.has_lanes else {0: self.batch_size}
        own = [lane for lane in sizes if self.keeps(lane) or not self.split.has_lanes]
        lanes = {lane: self.open(lane, len(sizes)) for lane in own}
        least = sizes if self.drop_last else dict.fromkeys(sizes, 1)
        for position in itertools.count():
            parts = {lane: self.read(stream, lane, position, sizes[lane]) for lane, stream in lanes.items()}
            parts = {lane: samples for lane, samples in parts.items() if len(samples) >= least[lane]}
            if not parts:
                return
            if position >= self.skip:
                yield self.cut(parts, position)

    def keeps(self, number: int) -> bool:
        return number % self.readers == self.reader

    def open(self, lane: int, lanes: int) -> Iterator[Any]:
        source = self.split.dataset
        reseed(self.seed, "open", self.epoch, lane)
        with alone():
            if hasattr(source, "set_epoch"):
                source.set_epoch(self.epoch)
            return iter(source(lane, lanes, self.epoch) if self.split.has_lanes else source)

    def read(self, stream: Iterator[Any], lane: int, position: int, size: int) -> list[Any]:
        reseed(self.seed, "read", self.epoch, position, lane)
        with alone():
            return list(islice(stream, size))

    def cut(self, parts: dict[int, list[Any]], position: int) -> tuple[list[MicroBatch], dict[int, int], float]:
        mark = 0.0
        if not self.split.has_lanes:
            mark = stream_mark(parts[0][0]) if self.readers > 1 else 0.0
            parts = dict(enumerate(cut_evenly(parts[0], self.micro_batch_size)))
        kept = []
        for number in filter(self.keeps, parts):
            reseed(self.seed, "collate", self.epoch, position, number)
            kept.append(MicroBatch(-1 - position, number, len(parts[number]), batch=self.split.batch_of(parts[number])))
        return kept, {number: len(samples) for number, samples in parts.items()}, mark


def stream_mark(sample: Any) -> float:
    return sum(digest.checksum % 1009 + digest.projection for digest in digest_leaves(sample).values())


def first_micro_batches(reader: StreamReader, steps: int) -> list[MicroBatch]:
    """For the warm-up, the fingerprint and an idle rank: the start of the stream, or of all its lanes."""
    found = [micro for kept, _, _ in islice(reader, steps) for micro in kept]
    if not found:
        raise UserError(f"The {reader.split.name} data is empty. Give the stream samples.")
    return found


def read_own_share(reader: StreamReader, workers: int, world: World) -> Iterator[tuple[list[MicroBatch], Any, float]]:
    """Each worker has a DataLoader to itself, or a library would split its lane again among the workers."""
    own_lanes = len(reader.lane_sizes[world.rank :: world.size]) if reader.split.has_lanes else 1
    workers = min(workers, own_lanes)
    sources: list[Any] = [replace(reader, reader=world.rank, readers=world.size)]
    if workers:
        numbers = range(world.rank, world.size * workers, world.size)
        shares = [replace(reader, reader=number, readers=world.size * workers) for number in numbers]
        loaders = [WorkerLoader(share, 1, world) for share in shares]
        sources = [map(loader.unpacked, loader) for loader in loaders]
    for results in zip_longest(*sources, fillvalue=([], {}, 0.0)):
        kept = sorted((micro for result in results for micro in result[0]), key=lambda micro: micro.number)
        yield kept, {number: size for result in results for number, size in result[1].items()}, results[0][2]


def stream_steps(sampler: ExactSampler, reader: StreamReader, spare: Any, world: World) -> Iterator[list[MicroBatch]]:
    """A collective, since only together can the ranks tell that a stream has ended. Yield this rank's steps."""
    config = sampler.config
    reader = replace(reader, epoch=sampler.epoch, skip=sampler.done_in_epoch, drop_last=config.drop_last)
    share = read_own_share(reader, config.workers, world)
    nothing: tuple[list[MicroBatch], Any, float] = [], {}, 0.0
    for step in itertools.count(sampler.first_step):
        if step == sampler.first_step:  # a resumed run reads its way to where it stopped
            watch = world.watchdog.patience("opening the stream")
        else:
            watch = world.watchdog.timing("fetching train data")
        with watch:
            kept, own_sizes, mark = next(share, nothing)
        sizes = agree_on_sizes([own_sizes.get(number, 0) for number in range(len(reader.lane_sizes))], mark, world)
        if sum(sizes) == 0:
            return
        turns = max(sum(size > 0 for size in sizes[rank :: world.size]) for rank in range(world.size))
        repeats = [replace(spare(), is_repeat=True) for _ in range(turns - len(kept))]
        micro_batches = [replace(micro, step=step, global_size=sum(sizes)) for micro in kept + repeats]
        micro_batches[-1].is_last = True
        yield micro_batches


def agree_on_sizes(sizes: list[int], mark: float, world: World) -> list[int]:
    figures = torch.tensor([*sizes, mark, -mark], dtype=torch.float64)
    if world.size > 1:
        with world.waiting():
            dist.all_reduce(figures, dist.ReduceOp.MAX)
    *largest, highest_mark, negated_lowest_mark = figures.tolist()
    if not is_same_fact(highest_mark, -negated_lowest_mark):
        raise UserError(f"The ranks read different samples from the train stream. {UNSEEDED_STREAM}")
    return [int(size) for size in largest]
