"""Records what a dataset holds (`samples`), and what PyG's batching does to heterogeneous graphs (`broken_batch`)."""

from __future__ import annotations

import fcntl
import os
import random
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

import torch

from ddp_smoke.observer.events import record
from ddp_smoke.observer.inside.digests import checksum, digest, leaves
from ddp_smoke.observer.inside.patching import after_import, wrap

MOST_DATASETS, MOST_SAMPLES = 4, 4096
looked_into: set[int] = set()


def install() -> None:
    after_import("torch_geometric.data.batch", lambda module: wrap(module, "collate")(collate))


def look_into(loader: Any) -> None:
    """In a fork, so that the script's generators, caches and lazily opened files stay as they were."""
    if id(loader.dataset) in looked_into or len(looked_into) == MOST_DATASETS:
        return
    looked_into.add(id(loader.dataset))
    with warnings.catch_warnings(), file_positions_kept():
        warnings.simplefilter("ignore")  # of forking beside threads, as loader workers do too
        if child := os.fork():
            with suppress(ChildProcessError):
                os.waitpid(child, 0)
            return
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(5)
            torch.set_num_threads(1)
            record_samples(loader.dataset)
            batch_mixed_graphs(loader)
        finally:
            os._exit(0)


@contextmanager
def file_positions_kept() -> Iterator[None]:
    """A fork shares them, and the dataset may read from a file that is already open."""
    positions = {}
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                positions[number] = os.lseek(number, 0, os.SEEK_CUR)
    yield
    for number, position in positions.items():
        with suppress(OSError):
            os.lseek(number, position, os.SEEK_SET)


def for_seconds(seconds: float, numbers: range) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    for number in numbers:
        yield number
        if time.monotonic() > deadline:
            return


def read(dataset: Any, index: int, seed: int = 0) -> tuple[int, int]:
    """Digests of a sample's inputs, and of its integer labels. Its augmentation is the same on every rank."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)
    parts = list(leaves(dataset[index]))
    labels = [part for part in parts if is_label(part)]
    return digest([part for part in parts if not is_label(part)]), digest(labels)


def is_label(part: Any) -> bool:
    return isinstance(part, int) or ("int" in str(getattr(part, "dtype", "")) and part.shape in ((), (1,)))


def names_of(dataset: Any) -> list[Any]:
    """The indices or file names by which it lists its samples. They cover data too large to read."""
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, list) and len(value) == len(dataset):
            names = [each[0] if isinstance(each, tuple) and each else each for each in value]
            if all(isinstance(name, int | str | PurePath) for name in names) and len(set(names)) == len(names):
                return names
    return []


def is_in_folder_order(dataset: Any, names: list[Any]) -> bool:
    files = [os.path.basename(str(name)) for name in names[:64]]
    if len(files) < 8 or files == sorted(files):
        return False
    folders = [value for value in vars(dataset).values() if isinstance(value, str | PurePath)]
    listings = [os.listdir(folder) for folder in [os.path.dirname(str(names[0])), *folders] if os.path.isdir(folder)]
    return any(list(filter(set(files).__contains__, listing)) == files for listing in listings)


def record_samples(dataset: Any) -> None:
    samples, is_random = [], False
    with suppress(Exception):
        samples = [read(dataset, index) for index in for_seconds(0.4, range(min(len(dataset), MOST_SAMPLES)))]
        some = range(min(len(samples), 64))
        is_random = any(read(dataset, index, seed=index + 1) != samples[index] for index in some)
        if any(read(dataset, index) != samples[index] for index in some[:16]):
            samples = []  # it has a generator of its own
    names = names_of(dataset)
    digests = list(map(checksum, names))
    facts = {"samples": samples, "order": checksum(digests), "names": sorted(digests)[:MOST_SAMPLES]}
    facts["is_in_folder_order"] = is_in_folder_order(dataset, names)
    record("samples", owner=os.getppid(), dataset=id(dataset), is_random=is_random, **facts)


def batch_mixed_graphs(loader: Any) -> None:
    """A shortened epoch may not reach a rare graph. This gives the loader's collate_fn the batches that could break."""
    dataset, size = loader.dataset, loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    is_plain = type(loader.batch_sampler).__name__ in ("BatchSampler", "BatchSamplerShard")
    if is_plain and size and hasattr(dataset[0], "edge_types"):
        for start in for_seconds(2, range(0, len(dataset), size)):
            graphs = [dataset[index] for index in range(start, min(start + size, len(dataset)))]
            if len({frozenset(stores_of(graph)) for graph in graphs}) > 1:
                loader.collate_fn(graphs)


def stores_of(graph: Any) -> dict[Any, Any]:
    return {store._key: store for store in graph.stores if store._key is not None}


def size_of(store: Any) -> int:
    if not store:
        return 0
    return (store.num_edges if isinstance(store._key, tuple) else store.num_nodes) or 0


def collate(old: Any, cls: Any, data_list: Any, *arguments: Any, **keywords: Any) -> Any:
    """PyG takes the types from the first graph, and counts only the graphs that have a type for its offsets."""
    graphs = [stores_of(graph) for graph in data_list if hasattr(type(graph), "edge_types")]
    for key in {key for graph in graphs for key in graph if not all(key in other for other in graphs)}:
        last = max((number for number, graph in enumerate(graphs) if size_of(graph.get(key))), default=0)
        gaps = [graph for graph in graphs[:last] if key not in graph]
        if isinstance(key, tuple) and key in graphs[0]:
            gaps = [graph for graph in gaps if size_of(graph.get(key[0])) or size_of(graph.get(key[-1]))]
        if gaps:
            record("broken_batch", type=str(key), is_lost=key not in graphs[0], pids=[os.getpid(), os.getppid()])
    return old(cls, data_list, *arguments, **keywords)
