"""Data: load the task's splits, and choose for each the fastest way from sample numbers to a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from engine.errors import UserError
from engine.packing import (
    Columns,
    PackedGraphs,
    as_index,
    borrow_columns,
    copy_columns,
    has_stock_increments,
    pack_batch,
)
from engine.schema import (
    Forms,
    Schema,
    collate_graphs,
    first_of_each,
    is_filled,
    is_graph,
    merge_forms,
    scan_forms,
    split_schema,
)
from engine.seeds import next_draws, reseed
from engine.settings import Config
from engine.task import Task
from engine.world import World, encode, reloaded


@dataclass
class Split:
    dataset: Any
    fetch: Callable[[list[int]], Any]  # sample numbers -> a batch
    in_memory: bool
    draws: bool  # fetching runs the user's code, which may draw random numbers
    schema: Schema = field(default_factory=dict)
    cover: list[int] = field(default_factory=list)  # graphs that between them have every type of the split


def load_data(task: Task, options: Any, seed: int, world: World) -> tuple[dict[str, Any], Any]:
    """Return the splits and their spec. Rank 0 fills the caches first, then one rank for each node's own disk."""
    reseed(seed, "data")
    untouched, data = next_draws(), None
    for my_turn in (world.rank == 0, world.rank > 0 and world.first_on_host):
        if my_turn:
            with world.watchdog.patience("preparing data"):
                reseed(seed, "data")
                data = (task.prepare_data or task.load_data)(options)
            if task.prepare_data or next_draws() != untouched:
                data = None  # what was drawn only to fill a cache must not give this rank another split
        world.barrier()
    with world.watchdog.patience("loading data"):
        reseed(seed, "data")
        data = task.load_data(options) if data is None else data
        if not isinstance(data, dict) or "train" not in data or not set(data) <= {"train", "val", "test"}:
            found = list(data) if isinstance(data, dict) else type(data).__name__
            raise UserError(f"load_data must return a dict of 'train', and optionally 'val' and 'test', not {found}.")
        for name in [name for name in ("val", "test") if data.get(name, True) is None]:
            del data[name]
        for name, dataset in data.items():
            check_dataset(name, dataset)
        reseed(seed, "describe")
        spec = task.describe(data)
    return data, reloaded(encode(spec), "what describe returns")


def check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"The {name} data is a {type(dataset).__name__}, which cannot be indexed, so it cannot be shared out "
            "exactly or resumed. Return a list, or a dataset with __len__ and __getitem__."
        )
    if len(dataset) == 0:
        raise UserError(f"The {name} data is empty. Give it samples" + ", or leave it out." * (name in ("val", "test")))


def unwrap(dataset: Any) -> tuple[Any, Tensor | None]:
    """The dataset under any Subsets, and which of its rows they select."""
    if type(dataset) is not Subset:
        return dataset, None
    (base, rows), chosen = unwrap(dataset.dataset), torch.as_tensor(dataset.indices, dtype=torch.long)
    return base, (torch.arange(len(base)) if rows is None else rows)[chosen]


def is_plain_in_memory(dataset: Any) -> bool:
    """Whether this is a PyG InMemoryDataset that does nothing to a graph on access."""
    owners = [getattr(getattr(type(dataset), name, None), "__qualname__", "") for name in ("get", "__getitem__")]
    return owners == ["InMemoryDataset.get", "Dataset.__getitem__"] and dataset.transform is None


def fetch_samples(dataset: Any, collate: Callable[[list[Any]], Any], indices: list[int]) -> Any:
    at_once = getattr(dataset, "__getitems__", None)
    return collate(at_once(indices) if at_once else [dataset[index] for index in indices])


def fetch_rows(tensors: tuple[Tensor, ...], rows: Tensor | None, indices: list[int]) -> list[Tensor]:
    index = as_index(indices) if rows is None else rows[as_index(indices)]
    return [tensor.index_select(0, index) for tensor in tensors]


def make_splits(
    task: Task, options: Any, data: dict[str, Any], config: Config, world: World, known: Schema | None = None
) -> tuple[dict[str, Split], Schema]:
    splits, forms, borrowed = {}, {}, {}
    with world.watchdog.patience("scanning data"):
        for name, dataset in data.items():
            reseed(config.seed, "scan", name)
            base, rows = unwrap(dataset)
            collate = task.build_collate(options, data, name) if task.build_collate else None
            in_memory = type(base) in (list, tuple, TensorDataset) or is_plain_in_memory(base)
            fetch = partial(fetch_samples, dataset, collate or default_collate)
            splits[name] = Split(dataset, fetch, in_memory, draws=bool(collate) or not in_memory)
            if collate is None and type(base) is TensorDataset:
                splits[name].fetch = partial(fetch_rows, base.tensors, rows)
            elif collate is None and is_graph(dataset[0]):
                if is_plain_in_memory(base) and base.slices:
                    stored = torch.as_tensor(base.indices())
                    borrowed[name] = borrow_columns(base, stored if rows is None else stored[rows])
                forms[name] = scan_share(splits[name], borrowed.get(name), config.seed, world)
    shares = world.gather(forms)
    forms = world.share({name: first_of_each([share[name] for share in shares]) for name in forms})
    schema = merge_forms(forms, known or {})
    with world.watchdog.patience("packing graphs"):
        for name in forms:
            prepare_graphs(splits[name], split_schema(schema, forms[name], name), borrowed.get(name), config.pack_gb)
            first = {key: index for (key, held), index in reversed(forms[name].items()) if is_filled(key, held)}
            splits[name].cover = sorted(set(first.values()))
            how = "packed" if isinstance(splits[name].fetch, PackedGraphs) else "read one by one"
            world.say(f"{name}: {len(data[name])} graphs, {how}")
    return splits, schema


def scan_share(split: Split, columns: Columns | None, seed: int, world: World) -> Forms:
    """The forms of this rank's share of the graphs. Packed graphs are alike, so the largest of each type will do."""

    def graph(index: int) -> tuple[int, Any]:
        if not split.in_memory:
            reseed(seed, "scan", index)
        return index, split.dataset[index]

    if columns:
        return scan_forms(map(graph, sorted({int(column.sizes.argmax()) for column in columns.values()})), graph(0)[1])
    return scan_forms(map(graph, range(world.rank, len(split.dataset), world.size)), graph(0)[1])


def prepare_graphs(split: Split, schema: Schema, columns: Columns | None, pack_gb: float) -> None:
    split.schema, split.fetch = schema, partial(fetch_samples, split.dataset, partial(collate_graphs, schema=schema))
    kinds = {(key, name): kind[0] for key in schema for name, kind in schema[key].items()}
    if "nested" in kinds.values():
        return
    template = collate_graphs([first := split.dataset[0]], schema)
    if split.in_memory and not (columns and kinds.keys() <= columns.keys() and has_stock_increments(first, schema)):
        graphs = [split.dataset[index] for index in range(len(split.dataset))]
        columns = copy_columns(graphs, schema, template, pack_gb * 2**30)
    one_by_one = partial(fetch_samples, split.dataset, partial(pack_batch, schema=schema, template=template))
    split.fetch = PackedGraphs(columns, template) if columns else one_by_one
