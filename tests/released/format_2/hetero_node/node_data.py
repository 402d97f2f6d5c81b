"""The graph for the example task: generated, or from a file."""

from __future__ import annotations

from pathlib import Path

import torch
from torch_geometric.data import HeteroData

from saved_graphs import read_saved_graphs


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


def read_graph(path: Path) -> HeteroData:
    """A file from torch.save(graph, path), with a HeteroData or a plain Data."""
    if not path.is_file():
        raise SystemExit(f"--data {path} is not a file.")
    graph, *others = read_saved_graphs(path)
    if others:
        raise SystemExit(f"{path} must be one saved graph, but holds {1 + len(others)}.")
    for relation, edges in graph.edge_index_dict.items():
        for kind, ends in zip(relation[::2], edges, strict=True):
            count = graph[kind].num_nodes if kind in graph.node_types else None
            if count is None or (ends < 0).any() or (ends >= count).any():
                raise SystemExit(f"{path}: {relation} points outside '{kind}'. Give that type its x or num_nodes.")
    return graph


def with_reverse_relations(graph: HeteroData) -> HeteroData:
    """Let messages flow both ways, unless the graph has the reverse of a relation already."""
    given = dict(graph.edge_index_dict)
    for (source, verb, destination), edges in given.items():
        pairs = (edges[1] * graph[source].num_nodes + edges[0]).sort().values
        opposite = (e for relation, e in given.items() if relation[::2] == (destination, source))
        if not any(torch.equal((e[0] * graph[source].num_nodes + e[1]).sort().values, pairs) for e in opposite):
            reverse = graph[destination, f"{verb}_reversed", source]
            reverse.edge_index = edges.flip(0)
            reverse.edge_attr = graph[source, verb, destination].get("edge_attr")
    return graph
