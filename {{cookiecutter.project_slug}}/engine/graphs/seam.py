"""All that the rest of the library knows of graphs: survey a split, then make its batches in the fastest right way."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from engine.base.errors import UserError
from engine.base.indices import under_subsets
from engine.base.seeds import reseed
from engine.base.walk import named_leaves
from engine.graphs.columns import Columns, borrow_columns, copy_columns, has_stock_increments
from engine.graphs.packing import PackedGraphs, pack_batch
from engine.graphs.private import stores_of, values_of
from engine.graphs.schema import (
    Layouts,
    Schema,
    collate_graphs,
    is_filled,
    is_graph,
    join_layouts,
    merge_layouts,
    note_layouts,
    split_schema,
)

Position = tuple[Any, ...]  # of a graph within a sample: () if the sample is the graph, (0,) for the first of a pair
Survey = dict[Position, Layouts]  # empty if the samples hold no graph
Schemas = dict[Position, Schema]
Collate = Callable[[list[Any]], Any]


@dataclass
class GraphBatching:
    collate: Collate  # from samples
    packed: PackedGraphs | None = None  # from sample numbers, if the whole split is packed
    cover: list[int] = field(default_factory=list)  # samples that between them have every type of the split
    schemas: Schemas = field(default_factory=dict)
    sizes: Tensor | None = None  # of graphs in memory


def is_plain_in_memory(dataset: Any) -> bool:
    """Whether this is a PyG InMemoryDataset that does nothing to a graph on access."""
    owners = [getattr(getattr(type(dataset), name, None), "__qualname__", "") for name in ("get", "__getitem__")]
    return owners == ["InMemoryDataset.get", "Dataset.__getitem__"] and dataset.transform is None


def graph_positions(sample: Any, position: Position = ()) -> list[Position]:
    if is_graph(sample):
        return [position]
    if not isinstance(sample, Mapping | list | tuple) or "torch_geometric" not in sys.modules:
        return []
    keys = sample if isinstance(sample, Mapping) else range(len(sample))
    return [found for key in keys for found in graph_positions(sample[key], (*position, key))]


def lent_columns(dataset: Any) -> Columns | None:
    base, rows = under_subsets(dataset)
    if not is_plain_in_memory(base) or not base.slices:
        return None
    stored = torch.as_tensor(base.indices())
    with suppress(Exception):  # a storage of a form that is new to us is read graph by graph
        return borrow_columns(base, stored if rows is None else stored[rows])
    return None


def survey_graphs(dataset: Any, share: range, seed: int | None) -> tuple[Survey, list[int]]:
    """The layouts in a share of the samples. For a dataset that makes its graphs on access, give a seed for its draws:
    then the samples' sizes are noted too, so that they need not be read again.
    """
    first = dataset[0]
    survey: Survey = {position: {} for position in graph_positions(first)}
    sizes = []
    indices: Any = share if survey else []
    if columns := lent_columns(dataset):  # its graphs are alike, so the first and the largest of each type will do
        indices = sorted({0, *(int(column.sizes.argmax()) for column in columns.values())})
    for index in indices:
        if seed is not None:
            reseed(seed, "scan", index)
        sample = dataset[index]
        for position, layouts in survey.items():
            graph, like = reduce(getitem, position, sample), reduce(getitem, position, first)
            if type(graph) is not type(like):
                raise UserError(
                    f"graph {index} is a {type(graph).__name__} among {type(like).__name__}s. Use one class."
                )
            note_layouts(layouts, graph, index)
        if seed is not None:
            sizes.append(sample_size(sample, list(survey)))
    return survey, sizes


def sample_size(sample: Any, positions: list[Position]) -> int:
    """Nodes and edges."""
    graphs = [reduce(getitem, position, sample) for position in positions]
    nodes = sum(store.num_nodes or 0 for graph in graphs for store in graph.node_stores if store.can_infer_num_nodes)
    return int(nodes + sum(store.num_edges for graph in graphs for store in graph.edge_stores))


def join_surveys(shares: list[Survey]) -> Survey:
    return {position: join_layouts([share[position] for share in shares]) for position in shares[0]}


def merge_surveys(surveys: dict[str, Survey], known: Schemas) -> Schemas:
    """One schema for all splits. What a checkpoint knows comes first, so that a stored run keeps its order."""
    schemas = {}
    for position in dict.fromkeys(position for survey in surveys.values() for position in survey):
        layouts = {split: survey[position] for split, survey in surveys.items() if position in survey}
        schemas[position] = merge_layouts(layouts, known.get(position, {}))
    return schemas


def graph_batching(
    name: str, dataset: Any, survey: Survey, schemas: Schemas, most_bytes: float | None, pyg_options: dict[str, Any]
) -> GraphBatching:
    """`most_bytes` is how much of the dataset may be copied, or None if its graphs are made on access."""
    own = {position: split_schema(schemas[position], layouts, name) for position, layouts in survey.items()}
    firsts: dict[Any, int] = {}
    for position, layouts in survey.items():
        for (key, attributes), index in layouts.items():
            if is_filled(key, attributes):
                firsts.setdefault((position, key), index)
    cover = sorted(set(firsts.values()))
    indices = [*cover, len(dataset) // 2, len(dataset) - 1]
    samples = [dataset[index] for index in indices]
    collates: dict[Position, Collate] = {}
    for position, schema in own.items():
        collates[position] = partial(collate_graphs, schema=schema, **pyg_options)
        if not pyg_options:
            collates[position] = fastest_collate([reduce(getitem, position, sample) for sample in samples], schema)
    batching = GraphBatching(partial(collate_parts, collates=collates), cover=cover, schemas=own)
    if () in own and most_bytes is not None and not pyg_options:
        batching.packed = pack_dataset(dataset, own[()], most_bytes, indices)
    if batching.packed:
        batching.sizes = batching.packed.graph_sizes()
    elif most_bytes is not None:
        batching.sizes = torch.tensor([sample_size(dataset[index], list(own)) for index in range(len(dataset))])
    else:
        batching.collate = partial(collate_as_surveyed, collate=batching.collate, name=name, schemas=own)
    return batching


def collate_as_surveyed(samples: list[Any], collate: Collate, name: str, schemas: Schemas) -> Any:
    """A graph that is made on access may have what the scan did not see, which padding would silently drop."""
    for position, schema in schemas.items():
        for sample in samples:
            for key, store in stores_of(reduce(getitem, position, sample)).items():
                if new := values_of(store).keys() - schema.get(key, {}).keys():
                    raise UserError(
                        f"A {name} graph has {sorted(new)} for {key or 'the graph'}, which none had when they were "
                        "scanned. Give graphs the same attributes on every access."
                    )
    return collate(samples)


def fastest_collate(graphs: list[Any], schema: Schema) -> Collate:
    fast = partial(pack_batch, schema=schema, template=collate_graphs(graphs[:1], schema))
    return fast if equals_pygs(partial(fast, graphs), graphs, schema) else partial(collate_graphs, schema=schema)


def pack_dataset(dataset: Any, schema: Schema, most_bytes: float, trial: list[int]) -> PackedGraphs | None:
    graphs = [dataset[index] for index in trial]
    template = collate_graphs([dataset[0]], schema)
    columns = lent_columns(dataset) or {}
    attributes = {(key, name) for key in schema for name in schema[key]}
    with suppress(Exception):  # sparse and nested attributes, for instance, are left to PyG
        if not (attributes <= columns.keys() and has_stock_increments(graphs[0], schema)):
            everything = [dataset[index] for index in range(len(dataset))]
            columns = copy_columns(everything, schema, template, most_bytes) or {}
        packed = PackedGraphs(columns, template)
        return packed if equals_pygs(partial(packed, trial), graphs, schema) else None
    return None


def equals_pygs(make_batch: Callable[[], Any], graphs: list[Any], schema: Schema) -> bool:
    """The fast paths lean on PyG's private names and rules, which any release may change."""
    try:
        ours, theirs = (dict(named_leaves(batch.to_dict())) for batch in (make_batch(), collate_graphs(graphs, schema)))
        return ours.keys() == theirs.keys() and all(is_same_value(ours[name], theirs[name]) for name in ours)
    except Exception:
        return False


def is_same_value(one: Any, other: Any) -> bool:
    if not isinstance(one, Tensor):
        return one is other or repr(one) == repr(other)
    is_alike = type(one) is type(other) and (one.dtype, one.shape) == (other.dtype, other.shape)
    return is_alike and bool(((one == other) | (one != one)).all())  # NaN differs from itself


def collate_parts(samples: list[Any], collates: dict[Position, Collate], position: Position = ()) -> Any:
    """Batch samples that are graphs or that hold some, as PyG's DataLoader does."""
    first = samples[0]
    if position in collates:
        return collates[position](samples)
    if isinstance(first, Mapping):
        return {key: collate_parts([sample[key] for sample in samples], collates, (*position, key)) for key in first}
    if isinstance(first, list | tuple):
        columns = zip(*samples, strict=True)
        parts = [collate_parts(list(column), collates, (*position, key)) for key, column in enumerate(columns)]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    return torch.tensor(samples, dtype=torch.float) if isinstance(first, float) else default_collate(samples)


def collate_unsurveyed(samples: list[Any], known: Schemas | None = None) -> Any:
    """For samples that were not scanned beforehand, as in a stream: a batch has the known types and its own."""
    survey, _ = survey_graphs(samples, range(len(samples)), seed=None)
    if not survey:
        return default_collate(samples)
    collates: dict[Position, Collate] = {}
    for position, schema in merge_surveys({"given": survey}, known or {}).items():
        collates[position] = partial(collate_graphs, schema=split_schema(schema, survey[position], "given"))
    return collate_parts(samples, collates)


def from_pyg_loader(loader: Any) -> tuple[Any, Collate | None, dict[str, Any]] | None:
    """If this is one of PyG's loaders: its samples, its own collate function if it needs one, and its options."""
    pyg = sys.modules.get("torch_geometric.loader")
    if pyg is None:
        return None
    if isinstance(loader, pyg.NodeLoader | pyg.LinkLoader):
        return loader.dataset, partial(sample_neighbourhood, loader), {}
    if isinstance(loader, pyg.TemporalDataLoader):
        return range(len(loader.data)), partial(gather_events, loader), {}
    if isinstance(loader, pyg.DataLoader):
        options = {"follow_batch": loader.follow_batch, "exclude_keys": loader.exclude_keys}
        return loader.dataset, None, {name: value for name, value in options.items() if value}
    return None


def sample_neighbourhood(loader: Any, seeds: list[int]) -> Any:
    sampled = loader.collate_fn(seeds)
    return sampled if loader.filter_per_worker else loader.filter_fn(sampled)


def gather_events(loader: Any, events: list[int]) -> Any:
    """The loader's own batch, negative samples included, of just these events."""
    single = type(loader)(loader.data[torch.tensor(events)], len(events))
    vars(single).update({name: value for name, value in vars(loader).items() if name.endswith(("_dst", "_ratio"))})
    return single([0])
