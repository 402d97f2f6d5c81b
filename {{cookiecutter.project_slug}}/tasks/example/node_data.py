"""The graph for the example task: generated, or from a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from example.features import feature_widths, refuse_missing_types, refuse_other_widths
from example.saved_graphs import as_graphs, read_saved_graphs


def citation_graph(papers: int = 3000, classes: int = 4) -> HeteroData:
    """Papers with weak features, whose authors and venues have none but mostly keep to one field."""
    generator = torch.Generator().manual_seed(0)
    field = torch.randint(classes, (papers,), generator=generator)
    graph = HeteroData()
    graph["paper"].x = torch.randn(papers, 16, generator=generator) + torch.eye(classes, 16)[field]
    graph["paper"].y = field
    share = torch.rand(papers, generator=generator)
    graph["paper"].train_mask, graph["paper"].test_mask = share < 0.3, share >= 0.5
    graph["paper"].val_mask = (share >= 0.3) & (share < 0.5)
    for kind, verb, count, each in (("author", "writes", papers // 3, 3), ("venue", "prints", 40, 1)):
        paper = torch.arange(papers).repeat(each)
        stray = torch.rand(len(paper), generator=generator) < 0.2
        other = torch.randint(count // classes, paper.shape, generator=generator) * classes + field[paper] + stray
        graph[kind].num_nodes = count
        graph[kind, verb, "paper"].edge_index = torch.stack([other % count, paper])
    return graph


def read_graph(source: Any) -> HeteroData:
    """A HeteroData or a plain Data: in a file, in memory, or generated for None."""
    if source is None:
        return citation_graph()
    name = str(source) if isinstance(source, Path) else "The input"
    graph, *others = read_saved_graphs(source) if isinstance(source, Path) else as_graphs(source, name)
    if others or not graph.edge_types:
        raise SystemExit(f"{name} must be one graph with an edge_index, but holds {1 + len(others)} graph(s).")
    for relation, edges in graph.edge_index_dict.items():
        for kind, ends in zip(relation[::2], edges, strict=True):
            count = graph[kind].num_nodes if kind in graph.node_types else None
            if count is None or (ends < 0).any() or (ends >= count).any():
                raise SystemExit(f"{name}: {relation} points outside '{kind}'. Give that type its x or num_nodes.")
    if graph.node_types == ["node"] and "y" in graph.stores[0]:  # a plain graph with no train_mask
        graph["node"].y = graph.stores[0].pop("y")
    return graph


def read_new_graph(source: Any, spec: dict[str, Any]) -> HeteroData:
    """A graph for a trained model. It must give what the training graph gave."""
    graph = read_graph(source)
    if unknown := [relation for relation in graph.edge_types if relation not in spec["relations"]]:
        raise SystemExit(f"The model has never seen {unknown}. Use the names in {spec['relations']}, or drop those.")
    for relation in graph.edge_types:
        if reverse_of(relation) in spec["relations"] and reverse_of(relation) not in graph.edge_types:
            add_reverse(graph, relation)
    named = [*graph.node_types, *graph.edge_types]
    missing = [key for key in (*spec["featureless"], *spec["relations"]) if key not in named]
    refuse_missing_types([key for key in missing if key not in map(reverse_of, spec["relations"])] or missing)
    refuse_other_widths(feature_widths([graph], with_edges=False), spec.get("given_widths", {}))
    for kind, count in spec["featureless"].items():
        if count and graph[kind].num_nodes != count:
            raise SystemExit(
                f"'{kind}' has no x, so the model learned an embedding for each of its {count} nodes. This graph has "
                f"{graph[kind].num_nodes}. Keep those nodes and their order, or train with an x for '{kind}'."
            )
    return graph


def chosen_nodes(nodes: Any, mask: Tensor, name: str) -> Tensor:
    nodes.y = nodes.y.flatten()
    if mask.dtype != torch.bool or mask.shape != nodes.y.shape or ((nodes.y < 0) | (nodes.y % 1 != 0))[mask].any():
        raise SystemExit(f"{name} must be one bool a node, and its nodes' y one class number from 0 each.")
    return mask.nonzero()[:, 0]


def with_reverse_relations(graph: HeteroData) -> HeteroData:
    """Let messages flow both ways, unless the graph has the reverse of a relation already."""
    given = dict(graph.edge_index_dict)
    for (source, verb, destination), edges in given.items():
        pairs = (edges[1] * graph[source].num_nodes + edges[0]).sort().values
        opposite = (e for relation, e in given.items() if relation[::2] == (destination, source))
        if not any(torch.equal((e[0] * graph[source].num_nodes + e[1]).sort().values, pairs) for e in opposite):
            add_reverse(graph, (source, verb, destination))
    return graph


def reverse_of(relation: tuple[str, str, str]) -> tuple[str, str, str]:
    return relation[2], f"{relation[1]}_reversed", relation[0]


def add_reverse(graph: HeteroData, relation: tuple[str, str, str]) -> None:
    graph[reverse_of(relation)].edge_index = graph[relation].edge_index.flip(0)
    graph[reverse_of(relation)].edge_attr = graph[relation].get("edge_attr")
