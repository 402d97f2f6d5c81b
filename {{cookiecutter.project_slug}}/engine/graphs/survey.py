"""The survey: read a split's graphs once, for their layouts and sizes."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from engine.base.errors import UserError
from engine.base.indices import base_of, under_subsets
from engine.base.seeds import next_draws, reseed
from engine.base.walk import named_leaves
from engine.graphs.columns import Columns, borrow_columns
from engine.graphs.private import stores_of, values_of
from engine.graphs.schema import Layouts, Schema, is_graph, join_layouts, merge_layouts, note_layouts

Position = tuple[Any, ...]  # of a graph within a sample: () if the sample is the graph, (0,) for the first of a pair
Survey = dict[Position, Layouts]  # empty if the samples hold no graph
Schemas = dict[Position, Schema]


@dataclass
class SurveyedShare:
    survey: Survey
    sizes: list[int] = field(default_factory=list)  # of samples that are made on access
    kept: list[Any] | None = None  # those samples, if they are graphs that need not be read again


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


def graph_at(sample: Any, position: Position) -> Any:
    return reduce(getitem, position, sample)


def lent_columns(dataset: Any) -> Columns | None:
    if not is_plain_in_memory(base_of(dataset)) or not base_of(dataset).slices:
        return None
    base, rows = under_subsets(dataset)
    stored = torch.as_tensor(base.indices())
    with suppress(Exception):  # a storage of a form that is new to us is read graph by graph
        return borrow_columns(base, stored if rows is None else stored[rows])
    return None


def survey_in_memory(dataset: Any, share: range) -> SurveyedShare:
    first = dataset[0]
    survey: Survey = {position: {} for position in graph_positions(first)}
    indices: Any = share if survey else []
    if columns := lent_columns(dataset):  # its graphs are alike, so the first and the largest of each type will do
        indices = sorted({0, *(int(column.sizes.argmax()) for column in columns.values())})
    for index in indices:
        note_sample(survey, dataset[index], index, first)
    return SurveyedShare(survey)


def survey_on_access(dataset: Any, share: range, seed: int, most_bytes: float) -> SurveyedShare:
    """For graphs from a disk or a transform. They are kept while they fit, and while reading draws no random number."""
    first = dataset[0]
    found = SurveyedShare({position: {} for position in graph_positions(first)})
    found.kept = [] if is_graph(first) and all(is_same_graph(dataset[n], dataset[n]) for n in share[:4]) else None
    for index in share if found.survey else []:
        reseed(seed, "scan", index)
        untouched = next_draws()
        reseed(seed, "scan", index)
        sample = dataset[index]
        note_sample(found.survey, sample, index, first)
        found.sizes.append(sample_size(sample, list(found.survey)))
        if found.kept is not None:
            found.kept.append(sample.clone())
            most_bytes -= sum(getattr(leaf, "nbytes", 0) for leaf in graph_values(sample).values() if is_dense(leaf))
            found.kept = found.kept if most_bytes > 0 and next_draws() == untouched else None
    return found


def note_sample(survey: Survey, sample: Any, index: int, first: Any) -> None:
    for position, layouts in survey.items():
        graph, like = graph_at(sample, position), graph_at(first, position)
        if type(graph) is not type(like):
            raise UserError(f"graph {index} is a {type(graph).__name__} among {type(like).__name__}s. Use one class.")
        note_layouts(layouts, graph, index)


def sample_size(sample: Any, positions: list[Position]) -> int:
    """Nodes and edges."""
    graphs = [graph_at(sample, position) for position in positions]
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


def is_dense(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.layout is torch.strided


def graph_values(graph: Any) -> dict[str, Any]:
    return dict(named_leaves({key: values_of(store) for key, store in stores_of(graph).items()}))


def is_same_graph(one: Any, other: Any) -> bool:
    ours, theirs = graph_values(one), graph_values(other)
    return ours.keys() == theirs.keys() and all(is_same_value(ours[name], theirs[name]) for name in ours)


def is_same_value(one: Any, other: Any) -> bool:
    if not isinstance(one, Tensor) or not is_dense(one):
        return one is other or repr(one) == repr(other)
    is_alike = type(one) is type(other) and (one.dtype, one.shape) == (other.dtype, other.shape)
    return is_alike and bool(((one == other) | (one != one)).all())  # NaN differs from itself
