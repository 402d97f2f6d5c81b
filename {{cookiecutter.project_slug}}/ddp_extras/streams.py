"""Streams as splits. Each micro-batch comes from one lane, in turn, and a rank opens only its own lanes.

A plain IterableDataset has no lanes: every rank reads all of it, and keeps its share.
"""

from __future__ import annotations

import copy
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count, islice, zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ddp_extras import UserError
from ddp_extras.advice import explain_error
from ddp_extras.gathering import as_one_process
from ddp_extras.workers import for_transport, leaves, read_aside

SEED_IT = "Give its shuffling a fixed seed, or use the global generators. Or samples would be skipped or repeated."


class MicroBatch(NamedTuple):
    """As train.py's, but a stream's samples have no numbers."""

    step: int
    number: int
    size: int
    batch: Any
    samples: Sequence[int] = ()
    global_size: int = 0
    is_repeat: bool = False


class Part(NamedTuple):
    """What all ranks know of a micro-batch."""

    position: int  # which read of its lane it is
    lane: int
    size: int
    micro: MicroBatch | None  # on the rank that read it


def has_lanes(source: Any) -> bool:
    return callable(source) and not hasattr(source, "__getitem__") and not isinstance(source, Iterable)


def is_stream(source: Any) -> bool:
    return isinstance(source, IterableDataset) or has_lanes(source)


@contextmanager
def alone() -> Iterator[None]:
    """Hide the other ranks from libraries such as webdataset, which would split the data among them again."""
    before = {name: os.environ[name] for name in ("RANK", "WORLD_SIZE") if name in os.environ}
    os.environ.update({name: "0" if name == "RANK" else "1" for name in before})
    try:
        with as_one_process():
            yield
    finally:
        os.environ.update(before)


@dataclass
class Reader(IterableDataset[Any]):
    """Yields, for each read of all lanes, this reader's micro-batches and a number that stands for the content."""

    split: Any
    batch_size: int
    most: int  # samples in a micro-batch
    epoch: int = 0
    skip: int = 0  # reads to drop
    drop_last: bool = False  # leave out the short read that ends a lane
    reader: int = 0  # it keeps micro-batch `reader`, `reader + readers`, and so on
    readers: int = 1

    def __iter__(self) -> Iterator[tuple[list[MicroBatch], float]]:
        split, in_lanes = self.split, has_lanes(self.split.dataset)
        sizes = [*map(len, split.cut(self.most, range(self.batch_size)))] if in_lanes else [self.batch_size]
        own = range(self.reader, len(sizes), self.readers) if in_lanes else [0]
        lanes = {lane: self.open(lane, len(sizes)) for lane in own}
        for position in count():
            parts, mark = {}, 0.0
            for lane, stream in lanes.items():
                split.seed_everything(split.seed, "read", self.epoch, position, lane)
                samples = self.read(stream, sizes[lane])
                if len(samples) >= (sizes[lane] if self.drop_last else 1):
                    parts[lane] = samples
            if not parts:
                return
            if position < self.skip:
                continue
            if not in_lanes:
                mark = sum(digest(parts[0][0])) if self.readers > 1 else 0.0
                parts = dict(list(enumerate(split.cut(self.most, parts[0])))[self.reader :: self.readers])
            yield [self.collate(position, number, samples) for number, samples in parts.items()], mark

    def open(self, lane: int, lanes: int) -> Iterator[Any]:
        source = self.split.dataset
        self.split.seed_everything(self.split.seed, "open", self.epoch, lane)
        with alone():
            if hasattr(source, "set_epoch"):
                source.set_epoch(self.epoch)
            return iter(source(lane, lanes, self.epoch) if has_lanes(source) else source)

    def read(self, stream: Iterator[Any], size: int) -> list[Any]:
        try:
            with alone():
                return list(islice(stream, size))
        except Exception as error:
            raise UserError(
                f"{explain_error(error)}\nThe {self.split.name} stream cannot go on after an error, so "
                "--skip-bad-steps cannot help. Catch the error inside the stream, and leave that record out."
            ) from None

    def collate(self, position: int, number: int, samples: list[Any]) -> MicroBatch:
        self.split.seed_everything(self.split.seed, "collate", self.epoch, position, number)
        return MicroBatch(-1, number, len(samples), self.split.collate(samples))

    def first(self, steps: int) -> list[MicroBatch]:
        return [micro for micro_batches, _ in islice(self, steps) for micro in micro_batches]


class StreamLoader:
    """Yields this rank's micro-batches of each step. It is its own sampler. Every rank must iterate over it."""

    def __init__(self, reader: Reader, job: Any) -> None:
        self.reader, self.job, self.sampler, self.first_step = reader, job, self, -1
        self.steps = (math.floor if reader.drop_last else math.ceil)(len(reader.split) / reader.batch_size) or None
        self.parts, self.first_lane = math.ceil(reader.batch_size / reader.most), 0  # the parts of a whole step
        self.spare = reader.split.spare = reader.split.spare or read_start(replace(reader, drop_last=False), steps=1)[0]

    def set_epoch(self, epoch: int) -> None:
        self.reader.epoch = epoch

    def start_at(self, step: int, step_in_epoch: int) -> None:
        place = self.reader.split.batching["stream_place"].get(step) if step_in_epoch else None
        self.first_step, (self.reader.skip, self.first_lane) = step, place or (step_in_epoch, 0)

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        """A step takes micro-batches in turn until it is full. So when a lane ends, the others fill its place."""
        self.job.seconds_left = math.inf  # until the first forward pass: a resumed run reads its way to its place
        reads, batch_size, ranks = self.reads(), self.reader.batch_size, self.job.size
        waiting: list[Part] = []
        for step in count(self.first_step):
            while sum(part.size for part in waiting) < batch_size and (more := next(reads, None)) is not None:
                waiting += more
            totals = list(accumulate(part.size for part in waiting))
            if not totals or (self.reader.drop_last and totals[-1] < batch_size):
                if step == self.first_step == 0:
                    raise UserError("--drop-last leaves none of the stream's samples. Pass a smaller --batch-size.")
                return
            fitting = sum(total <= batch_size for total in totals)
            parts, waiting = waiting[:fitting], waiting[fitting:]
            if self.reader.split.name == "train" and has_lanes(self.reader.split.dataset):  # else a read is a step
                self.reader.split.batching["stream_place"] = {step + 1: (parts[-1].position, parts[-1].lane + 1)}
            own = [part.micro._replace(number=number) for number, part in enumerate(parts) if part.micro]
            passes = max(Counter(part.lane % ranks for part in parts).values())
            # A copy, since the task's step may change its batch.
            own += [copy.deepcopy(self.spare)._replace(is_repeat=True) for _ in range(passes - len(own))]
            yield [micro._replace(step=step, global_size=totals[fitting - 1]) for micro in own]

    def reads(self) -> Iterator[list[Part]]:
        sources = zip_longest(*self.sources(), fillvalue=([], 0.0))
        for position in count(self.reader.skip):
            shares: Any = next(sources, [([], 0.0)])
            own = {micro.number: micro for share, _ in shares for micro in share}
            sizes = self.agree_on_sizes({lane: micro.size for lane, micro in own.items()}, mark=shares[0][1])
            if not any(sizes):
                return
            parts = [Part(position, lane, size, own.get(lane)) for lane, size in enumerate(sizes) if size]
            yield [part for part in parts if position > self.reader.skip or part.lane >= self.first_lane]

    def sources(self) -> list[Any]:
        """Each worker has a DataLoader to itself, or a library would split its lane again among the workers."""
        split, rank, ranks = self.reader.split, self.job.rank, self.job.size
        workers = min(split.workers, len(range(rank, self.parts, ranks)) if has_lanes(split.dataset) else 1)
        step = ranks * max(1, workers)
        readers = [replace(self.reader, reader=number, readers=step) for number in range(rank, step, ranks)]
        how = {"collate_fn": for_transport, "worker_init_fn": split.start_worker}
        pins = self.job.device.type != "cpu"
        return [DataLoader(each, None, num_workers=1, pin_memory=pins, **how) if workers else each for each in readers]

    def agree_on_sizes(self, own: dict[int, int], mark: float) -> list[int]:
        """Only together can the ranks tell the size of a step, and that the stream has ended."""
        numbers = torch.tensor([*(own.get(part, 0) for part in range(self.parts)), mark, -mark], dtype=torch.float64)
        if self.job.size > 1:
            dist.all_reduce(numbers, dist.ReduceOp.MAX, self.job.patient_group)
        *sizes, highest_mark, negated_lowest_mark = numbers.tolist()
        if not math.isclose(highest_mark, -negated_lowest_mark, rel_tol=1e-5, abs_tol=1e-5):
            raise UserError(f"The ranks read different samples from the {self.reader.split.name} stream. {SEED_IT}")
        return [int(size) for size in sizes]


def read_start(reader: Reader, steps: int) -> list[MicroBatch]:
    micro_batches = read_aside(reader.split, partial(reader.first, steps))
    if not micro_batches:
        raise UserError(f"The {reader.split.name} data is empty. Give the stream samples.")
    return micro_batches


def check_stream(split: Any, batch_size: int, most: int) -> None:
    first, second = (digest(read_start(Reader(split, batch_size, batch_size), steps=2)) for _ in range(2))
    if first != second:
        raise UserError(f"The {split.name} stream gives other samples each time that it is opened. {SEED_IT}")
    has_two_lanes = has_lanes(split.dataset) and most < batch_size
    starts = read_start(Reader(split, 2 * batch_size, batch_size), steps=1) if has_two_lanes else []
    if len(starts) > 1 and digest(starts[0].batch) == digest(starts[1].batch):
        raise UserError(
            f"Lanes 0 and 1 of the {split.name} stream begin with the same samples, which would count twice. "
            "Give each lane its own share, as in files[lane::lanes]."
        )


def digest(value: Any) -> list[float]:
    """A number for each tensor and text. Floats are summed, not hashed: their last bits may vary between machines."""
    numbers = []
    for leaf in leaves(value):
        if hasattr(leaf, "__array__") and not torch.is_tensor(leaf):  # from NumPy, or a picture
            array = leaf.__array__()
            leaf = torch.tensor(array.astype(float)) if array.dtype.kind in "biuf" else str(array.tolist())
        if isinstance(leaf, str | bytes | int):
            numbers.append(float(zlib.crc32(ascii(leaf).encode()) % 1009))
        elif isinstance(leaf, float) or (torch.is_tensor(leaf) and leaf.layout is torch.strided):
            values = (100 * torch.as_tensor(leaf).detach().cpu().flatten().real.double()).asinh().nan_to_num(1, 2, 3)
            numbers.append(float(values @ torch.arange(1, len(values) + 1).double().sin()))
    return numbers
