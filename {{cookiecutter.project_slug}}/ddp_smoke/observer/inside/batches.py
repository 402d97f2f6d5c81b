"""Records what DataLoaders do: `epoch` for each iter(), `batch`, and `draws` for the dataset's random numbers."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddp_smoke.observer.events import record
from ddp_smoke.observer.inside import datasets
from ddp_smoke.observer.inside.digests import digest, generator_states, own_generator_states, torch_generator_state
from ddp_smoke.observer.inside.patching import wrap
from ddp_smoke.observer.inside.training import made_at, now, remember_lines, user_line
from ddp_smoke.observer.source import text_at

FETCHES_WATCHED = 4  # of each epoch and worker
epoch_numbers = itertools.count()
loader_lines: dict[int, str] = {}  # by the id of the dataset


def install() -> None:
    remember_lines(DistributedSampler, Subset)
    wrap(DataLoader, "__init__")(make_loader)
    wrap(DataLoader, "__iter__")(start_epoch)
    wrap(_BaseDataLoaderIter, "_reset")(reset)
    wrap(_BaseDataLoaderIter, "_next_index")(next_index)
    wrap(_BaseDataLoaderIter, "__next__")(next_batch)
    wrap(_MapDatasetFetcher, "fetch")(fetch)
    datasets.install()


def make_loader(old: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
    """Lightning and Accelerate make the user's loader anew. It keeps the line at which the user made it."""
    old(loader, *arguments, **keywords)
    line = user_line()
    if "Loader(" in text_at(line):
        loader_lines[id(loader.dataset)] = line
    made_at[id(loader)] = loader_lines.get(id(loader.dataset), line)


def length_of(value: Any) -> int | None:
    with suppress(Exception):
        return len(value)
    return None


def samplers_of(loader: Any) -> Iterator[Any]:
    """From the outermost to the innermost."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(4):
        yield sampler
        inner = getattr(sampler, "__dict__", {})
        sampler = inner.get("batch_sampler", inner.get("sampler"))
        if sampler is None:
            return


def describe_sampler(loader: Any) -> dict[str, Any]:
    samplers = list(samplers_of(loader))
    for each in samplers:
        if isinstance(each, DistributedSampler):
            facts = {name: getattr(each, name, None) for name in ("shuffle", "seed", "epoch", "rank", "num_replicas")}
            is_stock = type(each).__iter__ is DistributedSampler.__iter__
            facts |= {"at": made_at.get(id(each), ""), "length": length_of(each), "is_stock": is_stock}
            return {"sampler": facts, "is_split": (facts["num_replicas"] or 1) > 1, "is_plain": False}
    is_split = type(samplers[0]).__name__ == "BatchSamplerShard"  # Accelerate's
    is_plain = all(type(each).__name__ in ("BatchSampler", "RandomSampler", "SequentialSampler") for each in samplers)
    return {"sampler": None, "is_split": is_split, "is_plain": is_plain}


def describe_shuffler(loader: Any) -> dict[str, Any] | None:
    """The sampler whose order depends on set_epoch. Accelerate calls that itself on its own samplers."""
    samplers = [each for each in samplers_of(loader) if not type(each).__module__.startswith("accelerate.")]
    for each in reversed(samplers):
        if hasattr(each, "set_epoch"):
            facts = {name: getattr(each, name, None) for name in ("shuffle", "seed", "epoch")}
            return facts | {"name": type(each).__name__, "makes_batches": each is loader.batch_sampler}
    return None


def start_epoch(old: Any, loader: Any) -> Any:
    """`length` is None for a stream, whose len() would change what the loader warns of."""
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    size = None if is_stream else length_of(loader.dataset)
    number = next(epoch_numbers)
    record(
        "epoch",
        number=number,
        length=None if is_stream else length_of(loader._index_sampler),
        size=size,
        loader_at=made_at.get(id(loader), ""),
        dataset=id(loader.dataset),
        subset_at=made_at.get(id(loader.dataset), "") if isinstance(loader.dataset, Subset) else "",
        is_stream=is_stream,
        workers=loader.num_workers,
        seeds_workers=bool(loader.generator or loader.worker_init_fn),
        shuffler=describe_shuffler(loader),
        **describe_sampler(loader),
    )
    if size and loader.batch_sampler is not None:
        datasets.look_into(loader)
    iterator = old(loader)
    vars(getattr(iterator, "iterator", iterator))["smoke_epoch"] = number  # PyG's loaders wrap torch's iterator
    return iterator


def reset(old: Any, iterator: Any, *arguments: Any, **keywords: Any) -> None:
    vars(iterator).pop("smoke_indices", None)  # persistent workers drop what they fetched ahead
    old(iterator, *arguments, **keywords)


def next_index(old: Any, iterator: Any) -> Any:
    indices = old(iterator)
    order = indices
    if isinstance(indices, list):  # the template's own micro-batches hold the step, which says nothing of the order
        order = [each._replace(step=0) if hasattr(each, "is_repeat") else each for each in indices]
    vars(iterator).setdefault("smoke_indices", deque()).append(digest(order))
    return indices


def next_batch(old: Any, iterator: Any) -> Any:
    batch = old(iterator)
    waiting = vars(iterator).get("smoke_indices") or deque([None])
    record("batch", epoch=vars(iterator).get("smoke_epoch"), indices=waiting.popleft(), digest=digest(batch))
    now.lines.clear()
    now.generator = torch_generator_state()
    return batch


def fetch(old: Any, fetcher: Any, indices: Any) -> Any:
    fetcher.smoke_fetches = getattr(fetcher, "smoke_fetches", 0) + 1
    if fetcher.smoke_fetches > FETCHES_WATCHED or not fetcher.auto_collation:
        return old(fetcher, indices)
    collate, states = fetcher.collate_fn, []

    def add_state() -> None:
        states.append(generator_states() | own_generator_states(fetcher.dataset))

    def watched_collate(samples: Any) -> Any:
        add_state()
        return collate(samples)

    add_state()
    fetcher.collate_fn = watched_collate
    try:
        batch = old(fetcher, indices)
    finally:
        fetcher.collate_fn = collate
    add_state()
    facts = {"owner": os.getppid() if get_worker_info() else os.getpid(), "size": length_of(fetcher.dataset)}
    for drawer, (before, after) in zip(["dataset", "collate_fn"], itertools.pairwise(states), strict=False):
        for name in (name for name in before if after.get(name, before[name]) != before[name]):
            state = [drawer, name, *before[name], after[name][0]]  # a dataset that seeds itself ends somewhere else
            record("draws", indices=digest(indices), state=state, **facts)
    return batch
