"""All that the rest of the library knows of graphs: scan a split, then make its batches in the fastest right way."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.base.errors import UserError
from engine.graphs.collating import (
    Collate,
    collate_as_surveyed,
    collate_unsurveyed as collate_unsurveyed,
    equals_pygs,
    fastest_collate,
)
from engine.graphs.columns import copy_columns, has_stock_increments, interleave_columns
from engine.graphs.packing import PackedGraphs
from engine.graphs.pyg_loaders import Lent as Lent, from_pyg_loader as from_pyg_loader
from engine.graphs.schema import Schema, collate_graphs, is_filled, split_schema
from engine.graphs.survey import (
    Schemas,
    Survey,
    SurveyedShare as SurveyedShare,
    is_plain_in_memory as is_plain_in_memory,
    is_same_graph,
    join_surveys as join_surveys,
    lent_columns,
    merge_surveys as merge_surveys,
    sample_size,
    survey_in_memory as survey_in_memory,
    survey_on_access as survey_on_access,
)
from engine.launch.messages import reloaded
from engine.launch.world import World


@dataclass
class GraphBatching:
    collate: Collate  # from samples
    cover: list[int]  # samples that between them have every type of the split
    schemas: Schemas
    fetch: Callable[[list[int]], Any] | None = None  # from sample numbers, if the whole split is packed
    sizes: Tensor | None = None  # of graphs in memory


def graph_batching(
    name: str,
    dataset: Any,
    survey: Survey,
    schemas: Schemas,
    most_bytes: float | None,
    pyg_options: dict[str, Any],
    is_read_once: bool = False,
) -> GraphBatching:
    """`most_bytes` is how much of the dataset may be copied, or None if its graphs are made on access."""
    own = {position: split_schema(schemas[position], layouts, name) for position, layouts in survey.items()}
    cover = covering_samples(survey)
    trial = [*cover, len(dataset) // 2, len(dataset) - 1][: len(dataset)]
    collate = fastest_collate([dataset[index] for index in trial], own, pyg_options)
    if most_bytes is None:
        return GraphBatching(partial(collate_as_surveyed, collate=collate, schemas=own), cover, own)
    if is_read_once and not lent_columns(dataset):  # each rank packs only its own batches
        return GraphBatching(collate, cover, own)
    may_pack = () in own and not pyg_options and len(dataset) > 1  # a single graph gains nothing from a copy
    if may_pack and (packed := pack_dataset(dataset, own[()], most_bytes, trial)):
        return GraphBatching(collate, cover, own, packed, packed.graph_sizes())
    sizes = [sample_size(dataset[index], list(own)) for index in range(len(dataset))]
    return GraphBatching(collate, cover, own, sizes=torch.tensor(sizes))


def covering_samples(survey: Survey) -> list[int]:
    firsts: dict[Any, int] = {}
    for position, layouts in survey.items():
        for (key, attributes), index in layouts.items():
            if is_filled(key, attributes):
                firsts.setdefault((position, key), index)
    return sorted(set(firsts.values()))


def pack_dataset(dataset: Any, schema: Schema, most_bytes: float, trial: list[int]) -> PackedGraphs | None:
    graphs = [dataset[index] for index in trial]
    template = collate_graphs([dataset[0]], schema)
    columns = lent_columns(dataset) or {}
    attributes = {(key, name) for key in schema for name in schema[key]}
    with suppress(Exception):  # what cannot be packed is left to PyG
        if not (attributes <= columns.keys() and has_stock_increments(graphs[0], schema)):
            everything = [dataset[index] for index in range(len(dataset))]
            columns = copy_columns(everything, schema, template, most_bytes) or {}
        packed = PackedGraphs(columns, template)
        return packed if equals_pygs(partial(packed, trial), graphs, schema) else None
    return None


def pack_scanned(dataset: Any, kept: list[Any] | None, batching: GraphBatching, world: World) -> None:
    """A collective. The ranks exchange the graphs that their scans kept, so that none is read a second time."""
    own, schema = None, batching.schemas.get((), {})
    with suppress(Exception):  # what cannot be packed or sent is read again
        assert kept
        template = collate_graphs(kept[:1], schema)
        columns = copy_columns(kept, schema, template, math.inf) or {}
        assert equals_pygs(partial(PackedGraphs(columns, template), [0, len(kept) - 1]), [kept[0], kept[-1]], schema)
        own = {place: vars(column) for place, column in columns.items()}
        reloaded([column.values for column in columns.values() if isinstance(column.values, list)], "a graph")
    if all(world.all_gather(own is not None)):
        packed = PackedGraphs(interleave_columns([world.share(own, rank) for rank in range(world.size)]), template)
        batching.fetch = partial(fetch_remembered, packed, dataset, batching.collate)


def fetch_remembered(packed: PackedGraphs, dataset: Any, collate: Collate, indices: list[int]) -> Any:
    """Now and then, see that the dataset still gives what it gave."""
    if sum(indices) % 8 == 0 and not is_same_graph(packed(indices[:1]), collate([dataset[indices[0]]])):
        raise UserError(f"Graph {indices[0]} has changed since it was first read. Pass --pack-gb 0, to keep none.")
    return packed(indices)
