"""Graphs for the example task: generated, from a TU folder, or from a file. Nothing is written anywhere."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import HeteroData

from example.features import feature_widths, refuse_missing_types, refuse_other_widths
from example.saved_graphs import as_graphs, ids_in, is_id, read_saved_graphs
from example.tu_folders import find_tu_files, links_to_sink, read_tu_files


class Graphs(list[HeteroData]):
    """Graphs that the model can read, with what their source gave."""

    given_widths: dict[str, int]  # of each kind of feature, and 0 if there was none
    required: list[Any]  # the node types and relations that new graphs cannot do without
    ids: list[dict[str, str]]  # each graph's


def program_graphs(count: int, tokens: int) -> list[HeteroData]:
    """Chains of tokens with properties. The label says whether the tainted token comes just before the call.

    Every graph has one call and one taint, so the nodes alone say nothing: the answer is in the edges.
    """
    generator, kinds, graphs = torch.Generator().manual_seed(0), torch.eye(8), []
    for label in torch.randint(2, (count,), generator=generator).tolist():
        length = int(torch.randint(max(4, tokens // 2), tokens * 3 // 2 + 1, (), generator=generator))
        token_kinds = torch.randint(1, 8, (length,), generator=generator)
        owners = torch.randperm(length - 1, generator=generator)[: 2 + length // 4]
        token_kinds[owners[0 if label else 1] + 1] = 0  # the call follows the owner of property 0, or of another
        property_kinds = torch.randint(1, 4, (len(owners),), generator=generator)
        property_kinds[0] = 0  # the taint
        has = torch.stack([owners, torch.arange(len(owners))])
        graph = HeteroData(y=torch.tensor([label]))
        graph["token"].x = kinds[token_kinds]
        graph["property"].x = kinds[property_kinds, :4]
        graph["sink"].x = torch.ones(1, 1)
        graph["token", "next", "token"].edge_index = torch.stack([torch.arange(length - 1), torch.arange(1, length)])
        graph["token", "has", "property"].edge_index = has
        graph["property", "of", "token"].edge_index = has.flip(0)
        graph["token", "to", "sink"].edge_index = links_to_sink(length)
        graph["property", "to", "sink"].edge_index = links_to_sink(len(owners))
        graphs.append(graph)
    return graphs


def read_graphs(source: Any, node_width: int = 0, prefers_numbers: bool = False) -> Graphs:
    """From a path, from graphs in memory, or generated for None.

    The last two are for a TU folder: the training data's width, and whether its graph attributes are the targets.
    """
    if not isinstance(source, Path):
        return prepared(program_graphs(2000, tokens=20) if source is None else as_graphs(source, "The input"))
    files = find_tu_files(source)
    if files is None:
        return prepared(read_saved_graphs(source))
    graphs = prepared(read_tu_files(files, node_width, prefers_numbers))
    graphs.given_widths = files.widths() | graphs.given_widths
    graphs.required = []  # a relation stands for an edge label, which a small folder may lack
    return graphs


def prepared(given: list[HeteroData]) -> Graphs:
    graphs = Graphs(given)
    graphs.given_widths = feature_widths(graphs)
    graphs.required = usual_types(graphs)
    graphs.ids = [{name: value for name, (value,) in ids_in(graph.stores[0], 1).items()} for graph in graphs]
    for graph in graphs:
        for name in [name for name, value in graph.stores[0].items() if is_id(name, value)]:
            del graph.stores[0][name]
        for nodes in (nodes for nodes in graph.node_stores if "x" not in nodes):
            nodes.x = torch.ones(nodes.num_nodes or 0, 1)
    return graphs


def usual_types(graphs: list[HeteroData]) -> list[Any]:
    """Those that every graph names, and that are not empty in most."""
    named = set.intersection(*({*graph.node_types, *graph.edge_types} for graph in graphs))
    filled = Counter(kind for graph in graphs for kind, nodes in graph.node_items() if nodes.num_nodes)
    filled.update(relation for graph in graphs for relation, edges in graph.edge_items() if edges.num_edges)
    return sorted((key for key in named if filled[key] > len(graphs) / 2), key=str)


def read_new_graphs(source: Any, spec: dict[str, Any]) -> Graphs:
    """Graphs for a trained model. They must give what its training data gave."""
    graphs = read_graphs(source, spec["widths"].get("node", 0), prefers_numbers=spec["target"] == "regression")
    refuse_other_widths(graphs.given_widths, spec.get("given_widths", {}))
    named = {key for graph in graphs for key in (*graph.node_types, *graph.edge_types)}
    refuse_missing_types([key for key in spec.get("required", []) if key not in named])
    return graphs


def with_ids_and_no_targets(graphs: Graphs) -> list[HeteroData]:
    names = dict.fromkeys(name for ids in graphs.ids for name in ids)
    for graph, ids in zip(graphs, graphs.ids, strict=True):
        del graph.y
        if names:
            graph.ids = {name: ids.get(name, "") for name in names}
    return list(graphs)
