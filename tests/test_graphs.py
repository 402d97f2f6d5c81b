"""Graph batches equal PyG's own on graphs that were padded by hand, on the packed and on the general path."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset

import train as trainer
from ddp_extras import UserError
from ddp_extras.graphs import collate_unscanned, layouts_of, merge_types
from ddp_extras.packed_graphs import PackedGraphs

WIDTHS = {"a": 3, "b": 1, "c": None}  # c has no features, only num_nodes
RELATIONS = [("a", "r", "a"), ("a", "s", "b"), ("b", "t", "a"), ("c", "u", "b")]


class Pointing(HeteroData):
    def __inc__(self, key, value, store=None, *args, **kwargs):
        return self["a"].num_nodes if key == "pointer" else super().__inc__(key, value, store, *args, **kwargs)


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return (
            torch.tensor([[self.num_nodes], [2]])
            if key == "link_index"
            else super().__inc__(key, value, *args, **kwargs)
        )

    def __cat_dim__(self, key, value, *args, **kwargs):
        return None if key == "stacked" else super().__cat_dim__(key, value, *args, **kwargs)


def fetch_samples(split, samples):
    return split.fetch(trainer.MicroBatch(0, 0, samples, len(samples), len(samples)))


def fetchers(**data):
    """From sample numbers to a batch of the train split: with packing, and with no room for it."""
    task, found = SimpleNamespace(**dict.fromkeys(trainer.TASK_FUNCTIONS)), []
    for config in (trainer.Config(pack_gb=1), trainer.Config(pack_gb=-1)):
        split = trainer.open_splits(task, data, None, config, {})[0]["train"]
        found.append(split.read_whole or partial(fetch_samples, split))
    return found


def batched_by_pyg(samples, chosen):
    """The path of a stream, and of predict.load: PyG's own batching of padded graphs."""
    known = merge_types({"train": layouts_of(enumerate(samples))}, {})
    return collate_unscanned([samples[index] for index in chosen], trainer.GraphCollate, known)


def edges(generator, count, sources, destinations):
    return torch.stack([torch.randint(max(n, 1), (count,), generator=generator) for n in (sources, destinations)])


@st.composite
def hetero_graphs(draw):
    """Pairs of a graph that omits or garbles its empty types, in any order, and its tidy twin that has them all."""
    cls, generator, plans = draw(st.sampled_from([HeteroData, Pointing])), torch.Generator().manual_seed(0), []
    for number in range(draw(st.integers(1, 6))):
        nodes = {kind: draw(st.integers(0, 3)) for kind in WIDTHS}
        stores = {}
        for kind, count in nodes.items():
            stores[kind] = (
                {"x": torch.randn(count, WIDTHS[kind], generator=generator)} if WIDTHS[kind] else {"num_nodes": count}
            )
        stores["b"]["words"] = [f"w{number}"] * nodes["b"]
        for relation in RELATIONS:
            count = draw(st.integers(0, 3)) if nodes[relation[0]] and nodes[relation[2]] else 0
            index = edges(generator, count, nodes[relation[0]], nodes[relation[2]])
            stores[relation] = {"edge_index": index, "edge_attr": torch.randn(count, 2, generator=generator)}
        sizes = nodes | {relation: stores[relation]["edge_index"].shape[1] for relation in RELATIONS}
        present = [key for key in draw(st.permutations(list(stores))) if sizes[key] or draw(st.booleans())]
        own = {
            "y": torch.tensor([[number, 1.0]]),
            "name": f"g{number}",
            "count": number,
            "flag": torch.tensor(number % 2),
        }
        plans.append((stores, present, own | {"pointer": torch.arange(nodes["a"])}))
    # A relation brings its node types with it.
    for _, present, _ in plans:
        present += [end for key in list(present) if isinstance(key, tuple) for end in key[::2] if end not in present]
    plans[0][1].append("a")
    union = sorted({key for _, present, _ in plans for key in present}, key=str)

    def build(stores, keys, own):
        graph = cls(**own)
        for key in keys:
            graph[key].update(stores[key])
        return graph

    return [build(s, present, own) for s, present, own in plans], [build(s, union, own) for s, _, own in plans]


@st.composite
def plain_graphs(draw):
    cls, featureless = draw(st.sampled_from([Data, Pair])), draw(st.booleans())
    generator, messy, tidy = torch.Generator().manual_seed(0), [], []
    for number in range(draw(st.integers(1, 6))):
        nodes = draw(st.integers(0, 4))
        count = draw(st.integers(0, 4)) if nodes else 0
        values = {"num_nodes": nodes} if featureless else {"x": torch.randn(nodes, 2, 3, generator=generator)}
        values |= {
            "edge_index": edges(generator, count, nodes, nodes),
            "edge_attr": torch.rand(count, generator=generator),
        }
        values |= {
            "y": number / 2,
            "face": torch.zeros(3, count, dtype=torch.long),
            "root_index": 0,
            "tags": ["t"] * number,
        }
        values |= {"link_index": edges(generator, nodes, nodes, 2), "stacked": torch.full((2, 2), number)}
        tidy.append(cls(**values))
        if count == 0 and number:
            values |= draw(st.sampled_from([{"edge_attr": None}, {"edge_index": torch.tensor([])}, {}]))
        messy.append(cls(**dict(draw(st.permutations(list(values.items()))))))
    return messy, tidy


def assert_equal_graphs(actual, expected):
    ours, theirs = ({store._key: store.to_dict() for store in graph.stores} for graph in (actual, expected))
    assert {key: set(values) for key, values in ours.items()} == {key: set(values) for key, values in theirs.items()}
    for key, values in theirs.items():
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(ours[key][name], value, rtol=0, atol=0, msg=f"{key} {name}")
            else:
                assert ours[key][name] == value, (key, name)


def assert_equal_batches(actual, graphs):
    expected = Batch.from_data_list(graphs)
    assert type(actual) is type(expected) and actual.num_graphs == len(graphs)
    assert_equal_graphs(actual, expected)
    for key in getattr(expected, "node_types", []):  # PyG cannot split a type that has only num_nodes without this
        expected._slice_dict.setdefault(key, {})
    for ours, theirs in zip(actual.to_data_list(), expected.to_data_list(), strict=True):
        assert_equal_graphs(ours, theirs)


@settings(max_examples=120)
@given(st.one_of(hetero_graphs(), plain_graphs()), st.data())
def test_batches_equal_pygs_on_padded_graphs(graphs, data):
    messy, tidy = graphs
    before = [graph.clone() for graph in messy]
    packed, general = fetchers(train=messy)
    assert isinstance(packed, PackedGraphs) == (len(messy) > 1) and not isinstance(general, PackedGraphs)
    for _ in range(2):
        indices = data.draw(st.lists(st.integers(0, len(messy) - 1), min_size=1, max_size=7))
        for fetch in (packed, general, lambda chosen: batched_by_pyg(messy, chosen)):
            assert_equal_batches(fetch(indices), [tidy[index] for index in indices])
    for graph, original in zip(messy, before, strict=True):
        assert_equal_graphs(graph, original)


@settings(max_examples=40)
@given(st.one_of(hetero_graphs(), plain_graphs()), st.data())
def test_an_in_memory_dataset_gives_pygs_batches_from_its_own_storage(graphs, data):
    tidy = [graph.clone() for graph in graphs[1] * 2]
    for graph in tidy:
        if "c" in getattr(graph, "node_types", []):  # PyG cannot store a type that has only num_nodes
            graph["c"].mark = torch.ones(graph["c"].num_nodes)
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(tidy)
    view = dataset[data.draw(st.permutations(range(len(tidy))))[1:]]
    packed, _ = fetchers(train=view)
    indices = data.draw(st.lists(st.integers(0, len(view) - 1), min_size=1, max_size=7))
    assert_equal_batches(packed(indices), [view[index] for index in indices])
    if type(tidy[0]) in (Data, HeteroData) and len(view) > 1:
        assert packed.columns[None, "y"].values is dataset._data.y


def hetero(**stores):
    return HeteroData(**{"y": torch.zeros(1), "a": {"x": torch.ones(2, 3)}, **stores})


@pytest.mark.parametrize(
    "train, val, message",
    [
        (
            [hetero(), hetero(), hetero(a={"x": torch.ones(2, 4)})],
            [hetero()],
            r"'x' of a is .*4.* in train graph 2, but .*3.* in train graph 0",
        ),
        ([hetero()], [hetero(), hetero(a={"x": torch.ones(2, 3).long()})], "'x' of a is .*int64.* in val graph 1"),
        ([hetero(), hetero(y=None)], [hetero()], "train graph 1 has no 'y' for the graph, but graph 0 has"),
        (
            [hetero(), hetero(a={"x": torch.ones(2, 3), "y": torch.ones(2)})],
            [hetero()],
            "train graph 0 has no 'y' for a",
        ),
        ([Data(x=torch.ones(1, 1)), Data(x=torch.ones(1, 1), y=1)], [Data(x=torch.ones(1, 1))], "graph 0 has no 'y'"),
        ([hetero(), Data(x=torch.ones(1, 1))], [hetero()], "graph 1 is a Data"),
    ],
)
def test_graphs_that_cannot_be_batched_are_refused_by_number_and_attribute(train, val, message):
    with pytest.raises(UserError, match=message):
        fetchers(train=train, val=val)


def test_a_split_with_no_labels_at_all_gets_no_made_up_ones():
    for fetch in fetchers(train=[hetero(y=None), hetero(y=None)], val=[hetero(b={"x": torch.ones(1, 5)})]):
        batch = fetch([1, 0])
        assert "y" not in batch and batch["b"].x.shape == (0, 5) and batch["b"].ptr.tolist() == [0, 0, 0]


def test_sparse_and_nested_attributes_are_left_to_pyg():
    graphs = [
        Data(x=torch.ones(n, 2), adj=torch.eye(n).to_sparse(), parts=[torch.ones(n), torch.ones(1)]) for n in (2, 3)
    ]
    batch = fetchers(train=graphs)[0]([1, 0])
    assert batch.adj.to_dense().equal(torch.eye(5)) and [len(part) for part in batch.parts] == [5, 2]


def test_a_sparse_attribute_that_some_graphs_lack_is_refused():
    having = hetero()
    having["a", "r", "a"].adj_t = torch.eye(2).to_sparse()
    with pytest.raises(UserError, match="lack the sparse or nested attribute 'adj_t'"):
        fetchers(train=[hetero(), having])[0]([0, 1])


def test_an_empty_sparse_attribute_is_batched_as_the_refusal_advises():
    graphs = [hetero(b={"x": torch.ones(n, 5), "links": torch.eye(n).to_sparse()}) for n in (0, 2)]
    links = fetchers(train=graphs)[0]([0, 1])["b"].links
    assert links.is_sparse and links.to_dense().equal(Batch.from_data_list(graphs)["b"].links.to_dense())


def test_changing_a_batch_in_place_leaves_later_batches_alone():
    packed, _ = fetchers(train=[hetero(), hetero()])
    first = packed([0, 1])
    first["a"].x.zero_()
    first["a"].extra, first["new"].x = torch.ones(4), torch.ones(1)
    assert_equal_batches(packed([0, 1]), [hetero(), hetero()])
