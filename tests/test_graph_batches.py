"""Wherever graphs share their types, a batch is PyG's own of the untouched graphs: in values, types and order."""

import copy
import inspect

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from hypothesis import assume, given, settings, strategies as st
from test_graphs import fetchers
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset

from ddp_extras import packed_graphs
from ddp_extras.packed_graphs import PackedGraphs

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore")]
NODE_NAMES = ["x", "pos", "feat", "n_id", "node_type", "node_mass", "z", "batch", "cluster_batch"]
OTHER_NAMES = [
    "y",
    "feat",
    "pos",
    "face",
    "root_index",
    "batch_id",
    "ptr",
    "node_count",
    "name",
    "weight",
    "parts",
    "array",
]


def assert_identical(actual, expected, where=()):
    assert type(actual) is type(expected), where
    if isinstance(expected, Data | HeteroData):
        assert [store._key for store in actual.stores] == [store._key for store in expected.stores], where
        for ours, theirs in zip(actual.stores, expected.stores, strict=True):
            assert_identical(ours.to_dict(), theirs.to_dict(), (*where, theirs._key))
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for name in expected:
            assert_identical(actual[name], expected[name], (*where, name))
    elif isinstance(expected, list | tuple):
        assert_identical(dict(enumerate(actual)), dict(enumerate(expected)), where)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual.to_dense(), expected.to_dense(), rtol=0, atol=0, equal_nan=True, msg=str(where)
        )
    else:
        assert np.array_equal(actual, expected), where


def check_against_pyg(graphs, indices):
    """As a list and as an InMemoryDataset, packed and not."""
    sources = [graphs]
    try:
        dataset = InMemoryDataset()
        dataset.data, dataset.slices = dataset.collate(graphs)
        Batch.from_data_list([dataset[index] for index in indices])
        sources.append(dataset)
    except Exception:
        pass  # PyG cannot store such graphs
    for source in sources:
        expected = Batch.from_data_list([source[index] for index in indices])
        for fetch in fetchers(train=source):
            batch = fetch(indices)
            assert_identical(batch, expected)
            assert batch.num_nodes == expected.num_nodes


def value_for(name, nodes, number, per_node):
    rows = nodes if per_node else 1
    special = {
        "face": torch.zeros(3, number % 3, dtype=torch.long),
        "name": f"graph {number}",
        "weight": number / 2,
        "num_nodes": nodes,
        "parts": [torch.ones(nodes), torch.ones(1)],
        "array": np.ones((nodes, 2)),
    }
    is_whole = any(part in name for part in ("index", "batch", "ptr", "_id", "type"))
    return special.get(name, torch.arange(rows) // 2 if is_whole else torch.rand(rows, 2) + number)


@st.composite
def graphs_with_any_names(draw):
    def names():
        per_node = draw(st.lists(st.sampled_from([*NODE_NAMES, "num_nodes"]), min_size=1, max_size=3, unique=True))
        others = [
            name
            for name in draw(st.lists(st.sampled_from(OTHER_NAMES), max_size=3, unique=True))
            if name not in per_node
        ]
        return [(name, name in per_node) for name in draw(st.permutations(per_node + others))]

    kinds = draw(st.lists(st.sampled_from(["z", "a", "genre", "0", "B"]), max_size=3, unique=True))
    plans = {kind: names() for kind in kinds or [None]}
    ends, verbs = st.sampled_from(kinds or [None]), st.sampled_from(["to", "genre", "0"])
    relations = draw(st.lists(st.tuples(ends, verbs, ends), min_size=1, max_size=3 if kinds else 1, unique=True))
    edge_names = draw(st.permutations(["edge_index", "edge_attr", "edge_label_index"]))
    graphs = []
    for number in range(draw(st.integers(2, 4))):
        graph, nodes = HeteroData() if kinds else Data(), draw(st.integers(2, 4))
        for kind, plan in plans.items():
            store = graph.get_node_store(kind) if kinds else graph
            for name, per_node in plan:
                store[name] = value_for(name, nodes, number, per_node)
        for relation in relations:
            store, count = graph.get_edge_store(*relation) if kinds else graph, draw(st.integers(0, 2))
            for name in edge_names:
                store[name] = torch.rand(count, 3) if name == "edge_attr" else torch.randint(2, (2, count))
        graphs.append(graph)
    return graphs


@settings(max_examples=150)
@given(graphs_with_any_names(), st.data())
def test_any_names_in_any_order_give_pygs_batch(graphs, data):
    try:
        Batch.from_data_list(graphs)
    except Exception:
        assume(False)
    check_against_pyg(graphs, data.draw(st.lists(st.integers(0, len(graphs) - 1), min_size=1, max_size=4)))


def rich_graph(number):
    nodes = 4 + number
    ring = torch.stack([torch.arange(nodes), (torch.arange(nodes) + 1) % nodes])
    edges = torch.cat([ring, ring.flip(0)], 1)
    return Data(
        x=torch.rand(nodes, 3),
        edge_index=edges,
        edge_attr=torch.rand(2 * nodes),
        pos=torch.rand(nodes, 3),
        y=torch.arange(nodes) % 2,
    )


def forms_of(number):
    graph = rich_graph(number)
    mesh = Data(pos=graph.pos, face=torch.stack([torch.arange(3), torch.arange(1, 4)], 1))
    indexed = Data(x=graph.x, edge_index=EdgeIndex(graph.edge_index), y=graph.y)
    flat = Data(pos=graph.pos[:, :2], edge_index=graph.edge_index, y=graph.y, train_mask=graph.y > 0)
    return (
        graph,
        mesh,
        graph.to_heterogeneous(),
        indexed,
        flat,
        Data(pos=graph.pos, norm=graph.x, edge_index=graph.edge_index),
    )


def transformed():
    """What each transform of PyG makes of some graphs, if it runs here and PyG can batch the result."""
    guesses = {
        "max_degree": 9,
        "num_hops": 1,
        "walk_length": 2,
        "k": 2,
        "num": 3,
        "K": 2,
        "num_nodes": 9,
        "size": 0.5,
        "r": 0.5,
    }
    guesses |= {
        "degrees": 30,
        "axis": 0,
        "scales": (1, 2),
        "shear": 0.1,
        "translate": 0.1,
        "out_channels": 2,
        "alpha": 0.5,
    }
    guesses |= {
        "max_num_nodes": 9,
        "matrix": torch.eye(3),
        "channels": 2,
        "missing_mask": torch.zeros(1, 3, dtype=torch.bool),
    }
    guesses |= {"metapaths": [[("0", "0", "0")] * 2], "classes": [0], "transforms": [T.Center(), T.Distance()]}
    for name, cls in inspect.getmembers(T, inspect.isclass):
        required = [
            p.name
            for p in inspect.signature(cls).parameters.values()
            if p.default is p.empty and p.kind < p.VAR_POSITIONAL
        ]
        required = ["num_nodes"] if cls is T.ToDense else required
        for form in range(6):
            try:
                torch.manual_seed(0)
                graphs = [cls(*(guesses[each] for each in required))(forms_of(number)[form]) for number in range(3)]
                graphs = [graph[0] if isinstance(graph, tuple) else graph for graph in graphs]  # a split gives three
                Batch.from_data_list(graphs)
            except Exception:
                continue
            yield name, graphs


def test_the_output_of_every_transform_gives_pygs_batch():
    names = set()
    for name, graphs in transformed():
        check_against_pyg(graphs, [2, 0, 1, 2])
        names.add(name)
    assert len(names) > 45 and {"RootedEgoNets", "ToSparseTensor", "LineGraph", "VirtualNode", "ToDense"} <= names


def test_types_come_in_the_order_first_seen():
    graphs = [HeteroData(z={"x": torch.ones(1, 1)}), HeteroData(m={"x": torch.ones(2, 1)}, a={"x": torch.ones(1, 1)})]
    assert [fetch([1]).node_types for fetch in fetchers(train=graphs)] == [["z", "m", "a"]] * 2


def test_a_fast_batch_that_differs_from_pygs_is_not_used(monkeypatch):
    """As when a new PyG changes a rule."""
    graphs, gather = [rich_graph(number) for number in range(3)], packed_graphs.gather_column
    assert isinstance(fetchers(train=graphs)[0], PackedGraphs)
    monkeypatch.setattr(packed_graphs, "gather_column", lambda *given: (gather(*given)[0] + 1, None))
    check_against_pyg(graphs, [1, 2])


def test_tuples_and_dicts_that_hold_graphs_are_batched_as_pygs_loader_does():
    from torch_geometric.loader import DataLoader

    samples = [(rich_graph(n), {"other": forms_of(n)[2], "label": n / 2, "name": "a"}, n) for n in range(3)]
    assert_identical(fetchers(train=samples)[0]([0, 1, 2]), next(iter(DataLoader(copy.deepcopy(samples), 3))))
    samples[1][1]["other"]["rare"].x = torch.ones(2, 1)
    assert fetchers(train=samples)[0]([0, 1])[1]["other"]["rare"].batch.tolist() == [1, 1]
