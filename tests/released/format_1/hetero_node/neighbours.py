"""Heterogeneous neighbour sampling in plain torch. It draws from torch's generator, which train.py seeds."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.data import HeteroData


class NeighbourSampler:
    """Called with seed nodes, it returns their neighbourhood, with every node type and relation, empty or not.

    The seeds are the first `batch_size` nodes of their type, and `n_id` holds each node's number in the whole graph.
    At each hop, a new node gets up to `fanouts[hop]` of its incoming edges in each relation, without replacement.
    """

    def __init__(self, graph: HeteroData, target: str, fanouts: Sequence[int]) -> None:
        self.graph, self.target, self.fanouts = graph, target, fanouts
        self.incoming = {}  # relation -> the edges' sources, sorted by destination, and where each destination starts
        for relation in sorted(graph.edge_types):
            source, destination = graph[relation].edge_index
            degrees = destination.bincount(minlength=graph[relation[2]].num_nodes)
            starts = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
            self.incoming[relation] = source[destination.argsort(stable=True)], starts

    def __call__(self, seeds: Sequence[int]) -> HeteroData:
        nothing = torch.zeros(0, dtype=torch.long)
        nodes = dict.fromkeys(sorted(self.graph.node_types), nothing) | {self.target: torch.tensor(seeds)}
        expanded = dict.fromkeys(nodes, 0)  # how many of each type's nodes have had their turn
        edges = {relation: [nothing.view(2, 0)] for relation in self.incoming}
        for fanout in self.fanouts:
            frontier = {kind: (expanded[kind], ids[expanded[kind] :]) for kind, ids in nodes.items()}
            expanded = {kind: len(ids) for kind, ids in nodes.items()}
            for relation, (sources, starts) in self.incoming.items():
                offset, ids = frontier[relation[2]]
                owners, picks = pick_edges(starts[ids], starts[ids + 1] - starts[ids], fanout)
                nodes[relation[0]], local = add_nodes(nodes[relation[0]], sources[picks])
                edges[relation].append(torch.stack([local, owners + offset]))

        batch = HeteroData()
        for kind, ids in nodes.items():
            batch[kind].n_id = ids
            for name in (name for name in ("x", "y") if name in self.graph[kind]):
                batch[kind][name] = self.graph[kind][name].index_select(0, ids)
        for relation, parts in edges.items():
            batch[relation].edge_index = torch.cat(parts, 1)
        batch[self.target].batch_size = len(seeds)
        return batch


def pick_edges(starts: Tensor, degrees: Tensor, fanout: int) -> tuple[Tensor, Tensor]:
    """Each picked edge's owner and position. The work depends on the fanout, not on the degree of a hub."""
    taken = degrees.clamp(max=fanout)
    owners = torch.repeat_interleave(taken)
    offsets = torch.arange(len(owners)) - (taken.cumsum(0) - taken)[owners]
    if (crowded := degrees > fanout).any():  # Floyd's algorithm for a uniform subset, on all crowded nodes at once
        limits = degrees[crowded] - fanout + torch.arange(fanout)[:, None]
        chosen = (torch.rand(limits.shape, dtype=torch.float64) * (limits + 1)).long()
        for turn in range(1, fanout):
            chosen[turn] = torch.where((chosen[:turn] == chosen[turn]).any(0), limits[turn], chosen[turn])
        offsets[crowded[owners]] = chosen.T.flatten()
    return owners, starts[owners] + offsets


def add_nodes(known: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
    """Append the found nodes that are new. Return all nodes, and each found node's position among them."""
    ids, inverse = torch.cat([known, found]).unique(return_inverse=True)
    position = torch.full_like(ids, len(known))
    position.scatter_reduce_(0, inverse[: len(known)], torch.arange(len(known)), "amin")  # a seed may be drawn twice
    new = position == len(known)
    position[new] += torch.arange(int(new.sum()))
    return torch.cat([known, ids[new]]), position[inverse[len(known) :]]
