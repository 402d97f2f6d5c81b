"""Loaders: this rank's micro-batches of a split, whether it can be indexed or is a stream."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from engine.base.errors import UserError
from engine.base.indices import spread
from engine.batches.cutting import cut_evenly
from engine.batches.fetching import Fetcher, WorkerLoader
from engine.batches.fingerprints import digest_leaves, fingerprint, summed_digests
from engine.batches.sampler import ExactSampler, MicroBatch, evaluation_plan
from engine.batches.splits import Split
from engine.batches.streams import UNSEEDED_STREAM, StreamReader, first_micro_batches, read_own_share, stream_steps
from engine.launch.world import World
from engine.settings.values import Settings

WARM_UP_SAMPLES = 2048  # of each split, at most, in search of one that reaches a layer which is still lazy


class Loader:
    """Fetches what a sampler asks for, in --workers processes or in this one."""

    def __init__(self, split: Split, sampler: Any, config: Settings, world: World) -> None:
        self.split, self.sampler, self.config, self.world = split, sampler, config, world
        self.fetcher = Fetcher(split, config.seed)
        self.workers = None
        if config.workers and not split.is_stream:
            self.workers = WorkerLoader(self.fetcher, config.workers, world, sampler=sampler, persistent_workers=True)
        self.spare = cache(lambda: stream_start(split, config, steps=1)[0])  # what an idle rank repeats

    def micro_batches(self) -> Iterator[MicroBatch]:
        if self.split.is_stream:
            share = read_own_share(stream_reader(self.split, self.config), self.config.workers, self.world)
            return (micro for kept, _, _ in share for micro in kept)
        if self.workers is not None:
            return map(self.workers.unpacked, self.workers)
        return map(self.fetcher.__getitem__, self.sampler)

    def steps(self) -> Iterator[list[MicroBatch]]:
        """For training: the rest of the sampler's epoch, a step at a time."""
        if self.split.is_stream:
            yield from stream_steps(self.sampler, stream_reader(self.split, self.config), self.spare, self.world)
            return
        step: list[MicroBatch] = []
        for micro in self.micro_batches():
            self.world.watchdog.beat("fetching train data")
            step.append(micro)
            if micro.is_last:
                yield step
                step = []


def training_loader(sampler: ExactSampler, world: World) -> Loader:
    return Loader(sampler.split, sampler, sampler.config, world)


def evaluation_loader(split: Split, config: Settings, world: World, in_batches: bool = False) -> Loader:
    plan = [] if split.is_stream else evaluation_plan(split, config, world, in_batches)
    return Loader(split, plan, config, world)


def stream_reader(split: Split, config: Settings) -> StreamReader:
    return StreamReader(split, config.seed, config.batch_size, config.micro_batch_size)


def stream_start(split: Split, config: Settings, steps: int) -> list[MicroBatch]:
    [found] = split.read_aside([partial(first_micro_batches, stream_reader(split, config), steps)], config.workers)
    return list(found)


def split_facts(split: Split, config: Settings) -> dict[str, Any]:
    """What must be the same on all ranks, and when a run resumes."""
    if not split.is_stream:
        [found] = split.read_aside([partial(fingerprint, split, config.seed)], config.workers)
        return {"length": split.length, **found}
    whole = replace(config, micro_batch_size=config.batch_size)  # one lane
    readings = [digest_leaves([micro.batch for micro in stream_start(split, whole, steps=2)]) for _ in range(2)]
    if readings[0] != readings[1]:
        raise UserError(f"The {split.name} stream gives other samples each time that it is opened. {UNSEEDED_STREAM}")
    sizes = stream_reader(split, config).lane_sizes
    even = replace(config, batch_size=len(sizes) * max(sizes), micro_batch_size=max(sizes))  # as many from each lane
    starts = [digest_leaves(micro.batch) for micro in stream_start(split, even, steps=1)] if split.has_lanes else []
    if len(starts) > 1 and starts[0] == starts[1]:
        raise UserError(
            f"Lanes 0 and 1 of the {split.name} stream begin with the same samples, which would count twice. "
            "Give each lane its own share, as in files[lane::lanes]."
        )
    return {"length": split.length, **summed_digests(readings[0])}


def warm_up_batches(splits: dict[str, Split], config: Settings) -> Iterator[tuple[str, Any]]:
    """Batches, each with its split. In the first, every type has a member, since some layers fail on an empty one."""
    for name, split in splits.items():
        if split.cover:
            yield from ((name, batch) for batch in split.read_aside([split.cover], config.workers))
    for name, split in splits.items():
        yield from ((name, micro.batch) for micro in spread_micro_batches(split, config) if not micro.error)


def spread_micro_batches(split: Split, config: Settings) -> Iterable[MicroBatch]:
    if split.is_stream:
        return stream_start(split, config, steps=min(4, math.ceil(WARM_UP_SAMPLES / config.batch_size)))
    samples = spread(len(split.dataset), WARM_UP_SAMPLES)
    left_over = len(samples) % config.micro_batch_size if config.drop_last and split.name == "train" else 0
    parts = cut_evenly(samples[left_over:] or samples, config.micro_batch_size)  # with --drop-last, all are whole
    wanted = [MicroBatch(-1, number, len(part), part) for number, part in enumerate(parts)]
    fetcher = Fetcher(split, config.seed)
    return split.read_aside([partial(fetcher.__getitem__, micro) for micro in wanted], config.workers)
