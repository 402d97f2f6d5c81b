"""From samples that are graphs, or that hold some, to a batch: in the fastest way that gives what PyG gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

from engine.base.errors import UserError
from engine.graphs.packing import pack_batch
from engine.graphs.private import stores_of, values_of
from engine.graphs.schema import Schema, collate_graphs, split_schema
from engine.graphs.survey import Position, Schemas, graph_at, is_same_graph, merge_surveys, survey_in_memory

Collate = Callable[[list[Any]], Any]


def equals_pygs(make_batch: Callable[[], Any], graphs: list[Any], schema: Schema) -> bool:
    """The fast paths lean on PyG's private names and rules, which any release may change."""
    try:
        return is_same_graph(make_batch(), collate_graphs(graphs, schema))
    except Exception:  # sparse and nested attributes, for instance, are left to PyG
        return False


def fastest_collate(samples: list[Any], schemas: Schemas, pyg_options: dict[str, Any]) -> Collate:
    """It is tried on these samples."""
    collates: dict[Position, Collate] = {}
    for position, schema in schemas.items():
        graphs = [graph_at(sample, position) for sample in samples]
        fast = partial(pack_batch, schema=schema, template=collate_graphs(graphs[:1], schema))
        is_usable = not pyg_options and equals_pygs(partial(fast, graphs), graphs, schema)
        collates[position] = fast if is_usable else partial(collate_graphs, schema=schema, **pyg_options)
    return partial(collate_parts, collates=collates)


def collate_parts(samples: list[Any], collates: dict[Position, Collate], position: Position = ()) -> Any:
    """What is no graph is batched as PyG's DataLoader does it."""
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


def collate_as_surveyed(samples: list[Any], collate: Collate, schemas: Schemas) -> Any:
    """A graph that is made on access may have what the scan did not see, which padding would silently drop."""
    for position, schema in schemas.items():
        for sample in samples:
            for key, store in stores_of(graph_at(sample, position)).items():
                if new := values_of(store).keys() - schema.get(key, {}).keys():
                    raise UserError(
                        f"A graph has {sorted(new)} for {key or 'the graph'}, which none had when they were scanned. "
                        "Give graphs the same attributes on every access."
                    )
    return collate(samples)


def collate_unsurveyed(samples: list[Any], known: Schemas | None = None) -> Any:
    """For samples that were not scanned beforehand, as in a stream: a batch has the known types and its own."""
    survey = survey_in_memory(samples, range(len(samples))).survey
    if not survey:
        return default_collate(samples)
    collates: dict[Position, Collate] = {}
    for position, schema in merge_surveys({"given": survey}, known or {}).items():
        collates[position] = partial(collate_graphs, schema=split_schema(schema, survey[position], "given"))
    return collate_parts(samples, collates)
