"""Loading: call the task's load_data in an order that is safe for caches, and make its splits ready."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from engine.base.errors import UserError
from engine.base.seeds import next_draws, reseed
from engine.batches.splits import Split, plain_split
from engine.graphs.seam import (
    GraphBatching,
    Schemas,
    Survey,
    graph_batching,
    join_surveys,
    merge_surveys,
    survey_graphs,
)
from engine.launch.messages import reloaded
from engine.launch.world import World
from engine.settings.task import Task
from engine.settings.values import Settings

Scans = dict[str, tuple[Survey, Tensor]]  # of graphs that are slow to read: their layouts and sizes, by split


@dataclass
class TaskData:
    given: dict[str, Any]  # what load_data returned
    spec: Any = None  # what describe returned
    splits: dict[str, Split] = field(default_factory=dict)
    schemas: Schemas = field(default_factory=dict)  # of the graphs in all splits
    scans: Scans = field(default_factory=dict)


def load_task_data(task: Task, options: Any, config: Settings, world: World, known: Schemas, scans: Scans) -> TaskData:
    """A collective. `known` and `scans` are from a checkpoint."""
    given = fill_caches(task, options, config.seed, world)
    with world.watchdog.patience("loading data"):
        reseed(config.seed, "data")
        data = TaskData(tidy_splits(task.load_data(options) if given is None else given))
        make_plain_splits(data, task, options, config)
        reseed(config.seed, "describe")
        data.spec = reloaded(task.describe(data.given) if task.describe else {}, "what describe returns")
        train = data.splits["train"]
        if task.sample_weights:
            train.weights = one_for_each_sample("sample_weights", "weights", task.sample_weights(data.given), train)
    prepare_graph_splits(data, config, world, known, scans)
    for name, source in data.given.items():
        if isinstance(source, DataLoader):
            world.say(
                f"{name}: the loader lends its dataset and collate function. Its batch size, order, drop_last, workers "
                "and worker_init_fn are not used: see --batch-size, --no-shuffle, --drop-last and --workers."
            )
    return data


def fill_caches(task: Task, options: Any, seed: int, world: World) -> Any:
    """Rank 0 goes first, then one rank for each node's own disk. Return the data, if that loaded it in a usable way."""
    reseed(seed, "data")
    untouched, given = next_draws(), None
    for my_turn in (world.rank == 0, world.rank > 0 and world.first_on_host):
        if my_turn:
            with world.watchdog.patience("preparing data"):
                reseed(seed, "data")
                given = (task.prepare_data or task.load_data)(options)
            if task.prepare_data or next_draws() != untouched:
                given = None  # what was drawn only to fill a cache must not give this rank another split
        world.barrier()
    return given


def tidy_splits(given: Any) -> dict[str, Any]:
    if isinstance(given, dict) and "validation" in given and "val" not in given:
        given["val"] = given.pop("validation")
    if not isinstance(given, dict) or "train" not in given or not set(given) <= {"train", "val", "test"}:
        found = list(given) if isinstance(given, dict) else type(given).__name__
        raise UserError(f"load_data must return a dict of 'train', and optionally 'val' and 'test', not {found}.")
    for name in ("val", "test"):
        if name in given and given[name] is None:
            del given[name]
    return given


def make_plain_splits(data: TaskData, task: Task, options: Any, config: Settings) -> None:
    for name, source in data.given.items():
        reseed(config.seed, "scan", name)
        collate = task.build_collate(options, data.given, name) if task.build_collate else None
        split = data.splits[name] = plain_split(name, source, collate)
        sizes = task.sample_sizes(data.given, name) if task.sample_sizes else None
        if sizes is not None:
            split.sizes = one_for_each_sample("sample_sizes", "sizes", sizes, split)
            split.is_padded = True


def one_for_each_sample(function: str, what: str, values: Any, split: Split) -> Tensor:
    if split.is_stream:
        raise UserError(f"The {split.name} data is a stream, whose samples have no numbers. Remove {function}.")
    numbers = torch.as_tensor(values, dtype=torch.float64)
    if numbers.shape != (split.length,) or numbers.min() < 0 or not 0 < numbers.sum() < math.inf:
        raise UserError(f"{function} must return {split.length} finite {what}, none negative and not all zero.")
    return numbers


def prepare_graph_splits(data: TaskData, config: Settings, world: World, known: Schemas, scans: Scans) -> None:
    """A collective."""
    candidates = [split for split in data.splits.values() if not split.collate and not split.fetch_whole]
    surveys = {}
    for split in candidates:
        earlier = scans.get(split.name)
        survey, sizes = earlier if earlier and len(earlier[1]) == split.length else scan_split(split, config, world)
        if survey:
            surveys[split.name] = survey
        if survey and not split.in_memory:
            data.scans[split.name] = survey, sizes
    data.schemas = merge_surveys(surveys, known)
    batchings = {}
    with world.watchdog.patience("packing graphs"):
        for split in (data.splits[name] for name in surveys):
            batchings[split.name] = batching = batch_as_graphs(split, surveys[split.name], data.schemas, config)
            if split.sizes is None:
                split.sizes = data.scans[split.name][1] if batching.sizes is None else batching.sizes
            world.say(f"{split.name}: {split.length} graphs, {'packed' if batching.packed else 'read one by one'}")
    for name, batching in batchings.items():
        alike = {other: each.cover for other, each in batchings.items() if each.schemas == batching.schemas}
        members = [(data.splits[other].dataset, index) for other, cover in alike.items() for index in cover]
        data.splits[name].cover = partial(cover_batch, batching.collate, members)


def scan_split(split: Split, config: Settings, world: World) -> tuple[Survey, Tensor]:
    """A collective: the ranks share the scan."""
    share = range(world.rank, len(split.dataset), world.size)
    with world.watchdog.patience("scanning data"):
        reseed(config.seed, "scan", split.name)
        job = partial(survey_graphs, split.dataset, share, None if split.in_memory else config.seed)
        [(survey, own_sizes)] = split.read_aside([job], config.workers)
    shares = world.all_gather((survey, torch.tensor(own_sizes, dtype=torch.int32)))
    sizes = torch.zeros(sum(len(part) for _, part in shares), dtype=torch.int32)
    for rank, (_, part) in enumerate(shares):
        sizes[rank :: world.size] = part
    return join_surveys([survey for survey, _ in shares]), sizes


def batch_as_graphs(split: Split, survey: Survey, schemas: Schemas, config: Settings) -> GraphBatching:
    most_bytes = config.pack_gb * 2**30 if split.in_memory else None
    job = partial(graph_batching, split.name, split.dataset, survey, schemas, most_bytes, split.pyg_options)
    [batching] = split.read_aside([job], config.workers)
    split.collate, split.fetch_whole, split.is_padded = batching.collate, batching.packed, False
    return batching


def cover_batch(collate: Any, members: list[tuple[Any, int]]) -> Any:
    """The first graph comes twice, since some layers need two."""
    return collate([dataset[index] for dataset, index in [*members, members[0]]])
