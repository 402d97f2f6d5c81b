"""Loading: call the task's load_data in an order that is safe for caches, and make its splits ready."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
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
    SurveyedShare,
    graph_batching,
    join_surveys,
    merge_surveys,
    pack_scanned,
    survey_in_memory,
    survey_on_access,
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
    shares: dict[str, SurveyedShare] = {}
    for name, split in data.splits.items():
        if name in scans and len(scans[name][1]) == split.length and not split.collate:
            shares[name] = SurveyedShare(scans[name][0], scans[name][1].tolist())
        elif not split.collate and not split.fetch_whole:
            shares[name] = scan_split(split, config, world)
    shares = {name: share for name, share in shares.items() if share.survey}
    data.schemas = merge_surveys({name: share.survey for name, share in shares.items()}, known)
    batchings = {name: batch_as_graphs(data.splits[name], shares[name], data.schemas, config, world) for name in shares}
    for name, batching in batchings.items():
        split = data.splits[name]
        world.say(f"{name}: {split.length} graphs, {'packed' if batching.fetch else 'read one by one'}")
        if not split.in_memory and not batching.fetch:
            data.scans[name] = shares[name].survey, torch.tensor(shares[name].sizes, dtype=torch.int32)
        alike = {other: each.cover for other, each in batchings.items() if each.schemas == batching.schemas}
        members = [(data.splits[other].dataset, index) for other, cover in alike.items() for index in cover]
        split.cover = partial(cover_batch, batching.collate, members)


def scan_split(split: Split, config: Settings, world: World) -> SurveyedShare:
    """A collective: the ranks share the scan. The survey and the sizes are those of the whole split."""
    share = range(world.rank, len(split.dataset), world.size)
    job = partial(survey_in_memory, split.dataset, share)
    if not split.in_memory:
        most_bytes = 0 if split.pyg_options else config.pack_gb * 2**30 / world.size
        job = partial(survey_on_access, split.dataset, share, config.seed, most_bytes)
    with world.watchdog.patience("scanning data"):
        reseed(config.seed, "scan", split.name)
        [own] = split.read_aside([job], config.workers)
    shares = world.all_gather((own.survey, own.sizes))
    sizes = [size for sizes in zip_longest(*(sizes for _, sizes in shares)) for size in sizes if size is not None]
    return SurveyedShare(join_surveys([survey for survey, _ in shares]), sizes, own.kept)


def batch_as_graphs(
    split: Split, share: SurveyedShare, schemas: Schemas, config: Settings, world: World
) -> GraphBatching:
    """A collective."""
    most_bytes = config.pack_gb * 2**30 if split.in_memory else None
    job = partial(graph_batching, split.name, split.dataset, share.survey, schemas, most_bytes, split.pyg_options)
    is_read_once = split.name == "predict" and not config.micro_batch_budget
    with world.watchdog.patience("packing graphs"):
        [batching] = split.read_aside([partial(job, is_read_once)], config.workers)
        if not split.in_memory:
            pack_scanned(split.dataset, share.kept, batching, world)
    split.collate, split.fetch_whole, split.is_padded = batching.collate, batching.fetch, False
    if split.sizes is None:
        split.sizes = batching.sizes if split.in_memory else torch.tensor(share.sizes)
    return batching


def cover_batch(collate: Any, members: list[tuple[Any, int]]) -> Any:
    """The first graph comes twice, since some layers need two."""
    return collate([dataset[index] for dataset, index in [*members, members[0]]])
