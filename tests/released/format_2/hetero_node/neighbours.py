"""Heterogeneous neighbour sampling, with no compiled extension. It draws from torch's generator, which train.py seeds.

The bookkeeping is in NumPy, whose calls cost less than torch's on such small arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.data import HeteroData

Numbers = np.ndarray[Any, Any]
NOTHING = np.zeros(0, dtype=np.int64)


class Incoming(NamedTuple):
    """A relation's edges, sorted by destination."""

    edges: Numbers  # their numbers in the whole graph
    sources: Numbers
    starts: Numbers  # of each destination's


class NeighbourSampler:
    """Called with seed nodes, it returns their neighbourhood, with every node type and relation, empty or not.

    The seeds are the first `batch_size` nodes of their type, and `n_id` holds each node's number in the whole graph.
    At each hop, a new node gets up to `fanouts[hop]` of its incoming edges in each relation, or all for -1.
    """

    def __init__(self, graph: HeteroData, target: str, fanouts: Sequence[int]) -> None:
        if min(fanouts, default=0) < -1:
            raise SystemExit(f"--fanouts takes numbers of neighbours, or -1 for all, not {min(fanouts)}.")
        self.graph, self.target, self.fanouts = graph, target, fanouts
        self.places = {kind: np.full(graph[kind].num_nodes, -1) for kind in sorted(graph.node_types)}  # in the batch
        self.features = {
            key: {n: store[n] for n in ("x", "y", "edge_attr") if n in store}
            for key, store in (*graph.node_items(), *graph.edge_items())
        }
        self.incoming = {}
        for relation in sorted(graph.edge_types):
            source, destination = graph[relation].edge_index.long()
            degrees = destination.bincount(minlength=graph[relation[2]].num_nodes)
            order, starts = destination.argsort(stable=True), torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
            self.incoming[relation] = Incoming(order.numpy(), source[order].numpy(), starts.numpy())

    def __call__(self, seeds: Sequence[int]) -> HeteroData:
        nodes = dict.fromkeys(self.places, NOTHING) | {self.target: np.array(seeds, dtype=np.int64)}
        distinct, first_places = np.unique(nodes[self.target], return_index=True)  # a seed may be drawn twice
        self.places[self.target][distinct] = first_places
        expanded = dict.fromkeys(nodes, 0)  # how many of each type's nodes have had their turn
        edges = {relation: [NOTHING.reshape(3, 0)] for relation in self.incoming}  # source, destination and number
        for fanout in self.fanouts:
            frontier = {kind: (expanded[kind], ids[expanded[kind] :]) for kind, ids in nodes.items()}
            expanded = {kind: len(ids) for kind, ids in nodes.items()}
            for relation, incoming in self.incoming.items():
                offset, ids = frontier[relation[2]]
                if len(ids):
                    starts = incoming.starts[ids]
                    owners, picks = pick_edges(starts, incoming.starts[ids + 1] - starts, fanout)
                    sources = self.add_nodes(nodes, relation[0], incoming.sources[picks])
                    edges[relation].append(np.stack([sources, owners + offset, picks]))
        for kind, ids in nodes.items():
            self.places[kind][ids] = -1
        return self.as_batch(
            nodes, {relation: np.concatenate(parts, 1) for relation, parts in edges.items()}, len(seeds)
        )

    def add_nodes(self, nodes: dict[str, Numbers], kind: str, found: Numbers) -> Numbers:
        """Append the found nodes that are new, in the order of their numbers. Return each found node's place."""
        places = self.places[kind]
        unseen = np.sort(found[places[found] < 0])
        new = unseen[np.diff(unseen, prepend=-1) > 0]
        places[new] = np.arange(len(nodes[kind]), len(nodes[kind]) + len(new))
        nodes[kind] = np.concatenate([nodes[kind], new])
        return places[found]

    def as_batch(self, nodes: dict[str, Numbers], edges: dict[Any, Numbers], seeds: int) -> HeteroData:
        batch = HeteroData()
        for kind, ids in nodes.items():
            store = batch.get_node_store(kind)
            store["n_id"] = index = torch.from_numpy(ids.copy())
            for name, values in self.features[kind].items():
                store[name] = values.index_select(0, index)
        for relation, rows in edges.items():
            store = batch.get_edge_store(*relation)
            store["edge_index"] = torch.from_numpy(rows[:2].copy())
            if "edge_attr" in self.features[relation]:
                index = torch.from_numpy(self.incoming[relation].edges[rows[2]])
                store["edge_attr"] = self.features[relation]["edge_attr"].index_select(0, index)
        batch.get_node_store(self.target)["batch_size"] = seeds
        return batch


def pick_edges(starts: Numbers, degrees: Numbers, fanout: int) -> tuple[Numbers, Numbers]:
    """Each picked edge's owner and position. The work depends on the fanout, not on the degree of a hub."""
    taken = degrees if fanout == -1 else np.minimum(degrees, fanout)
    owners = np.repeat(np.arange(len(taken)), taken)
    offsets = np.arange(len(owners)) - (taken.cumsum() - taken)[owners]
    is_crowded = degrees > taken
    if fanout and is_crowded.any():  # Floyd's algorithm for a uniform subset, on all crowded nodes at once
        limits = degrees[is_crowded] - fanout + np.arange(fanout)[:, None]
        chosen = (torch.rand(limits.shape, dtype=torch.float64).numpy() * (limits + 1)).astype(np.int64)
        for turn in range(1, fanout):
            np.copyto(chosen[turn], limits[turn], where=(chosen[:turn] == chosen[turn]).any(0))
        offsets[is_crowded[owners]] = chosen.T.ravel()
    return owners, starts[owners] + offsets
