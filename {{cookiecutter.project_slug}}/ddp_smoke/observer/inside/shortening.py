"""Shortens each DataLoader to a few batches. Equal lengths stay equal in all processes, and unequal ones unequal.

The processes agree without waiting for each other, since a loader may run on one rank only: each appends what it
learns to one log, and all work out the lengths from that log in the same way.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddp_smoke.observer import events
from ddp_smoke.observer.events import record, user_lines
from ddp_smoke.observer.inside.patching import wrap
from ddp_smoke.observer.source import loop_at

SLOW_EPOCH_SECONDS = 10
COUNTING_SECONDS = 2  # for the rest of a stream
appended: set[str] = set()
step_times: list[float] = []


@dataclass
class Loop:
    """One pass over a loader."""

    at: str
    length: int | None  # the true one; a stream has none that can be trusted
    times: list[float] = field(default_factory=list)  # of each batch
    has_ended: bool = False


def true_length(loader: Any) -> int:
    return type(loader).__len__(loader) if is_stream(loader) else len(loader._index_sampler)


def is_stream(loader: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(loader.dataset, IterableDataset)


@functools.lru_cache(1)
def short_lengths(log: str, batches: int) -> dict[int, int]:
    """Each true length in the log, with its short one."""
    lengths: dict[int, int] = {}
    furthest, slow_after = 0, None
    for word, text in map(str.split, log.splitlines()):
        number = int(text)
        if word == "length" and number not in lengths:
            lengths[number] = first_free(number, lengths, batches)
        elif word == "batch":
            furthest = max(furthest, number)
        elif word == "slow":
            slow_after = slow_after or furthest  # no process has gone beyond it
    if slow_after:
        return {true: min(short, slow_after + short % 3) for true, short in lengths.items()}
    return lengths


def first_free(length: int, lengths: dict[int, int], batches: int) -> int:
    near = [short + length - true for true, short in lengths.items() if abs(length - true) <= 2]
    short = min(length, next(iter(near), length if length <= 2 * batches else batches))
    while short in lengths.values() and short > batches // 2:
        short -= 1
    return max(short, min(length, 1))


def shortened(length: int, *news: str) -> int:
    batches = int(os.environ[events.BATCHES])
    if not batches:
        return length
    with Path(os.environ[events.FOLDER], "lengths").open("a+b", buffering=0) as log:
        for line in {f"length {length}", *news} - appended:
            log.write(f"{line}\n".encode())
            appended.add(line)
        log.seek(0)
        whole_lines = log.read().decode().rpartition("\n")[0]
    return short_lengths(whole_lines, batches)[length]


def is_slow(loop: Loop) -> bool:
    """Only a `for` can be ended sooner than len() has said, and only after a step is it known to be long enough."""
    if len(loop.times) < 2 or not step_times or not loop_at(loop.at):
        return False
    seconds_per_batch = (time.monotonic() - loop.times[0]) / len(loop.times)
    return seconds_per_batch * int(os.environ[events.BATCHES]) > SLOW_EPOCH_SECONDS


def is_over(loop: Loop) -> bool:
    given = len(loop.times)
    if loop.length is None:  # next() may count on a stream that never ends
        return 0 < int(os.environ[events.BATCHES]) <= given and bool(loop_at(loop.at))
    if is_slow(loop):
        shortened(loop.length, "slow 0")
    return loop.length > shortened(loop.length, f"batch {given + 1}") <= given


def count_the_rest(iterator: Any) -> tuple[int, bool]:
    """How many more batches a stream was seen to have, and whether that is all."""
    count, deadline = 0, time.monotonic() + COUNTING_SECONDS
    while time.monotonic() < deadline:
        try:
            iterator._next_data()
        except StopIteration:
            return count, True
        count += 1
    return count, False


def end(loop: Loop, length: int, is_exact: bool = True) -> None:
    if not loop.has_ended:
        record("loop_end", at=loop.at, batches=len(loop.times), length=length, is_exact=is_exact)
    loop.has_ended = True


def next_batch(fetch: Callable[[Any], Any], iterator: Any) -> Any:
    loop = getattr(iterator, "smoke_loop", None)
    if loop is None:
        return fetch(iterator)
    if not loop.times:
        loop.at = next(iter(user_lines()), "")
        short = loop.length and shortened(loop.length)
        record("loop", length=loop.length, short=short)
    if loop.has_ended or is_over(loop):
        rest, is_exact = (0, True) if loop.length or loop.has_ended else count_the_rest(iterator)
        end(loop, loop.length or len(loop.times) + rest, is_exact)
        raise StopIteration
    try:
        batch = fetch(iterator)
    except StopIteration:
        end(loop, len(loop.times))
        raise
    loop.times.append(time.monotonic())
    return batch


def install() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

    register_optimizer_step_post_hook(lambda *_: step_times.append(time.monotonic()))
    wrap(_BaseDataLoaderIter, "__next__")(next_batch)

    @wrap(_BaseDataLoaderIter, "__len__")
    def _(length: Callable[[Any], int], iterator: Any) -> int:
        return shortened(length(iterator))

    @wrap(DataLoader, "__len__")
    def _(length: Callable[[Any], int], loader: Any) -> int:
        return length(loader) if is_stream(loader) else shortened(length(loader))

    @wrap(DataLoader, "__iter__")
    def _(start: Callable[[Any], Any], loader: Any) -> Any:
        iterator = start(loader)
        iterator.smoke_loop = Loop("", None)
        with suppress(TypeError, NotImplementedError):  # a sampler need not have a length
            iterator.smoke_loop.length = None if is_stream(loader) else true_length(loader)
        return iterator
