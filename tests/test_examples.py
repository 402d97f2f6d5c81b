"""The three example tasks, on their generated data and on users' files."""

import csv
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies as st
from processes import EXAMPLES, assert_same_run, checkpoint, log_rows
from torch_geometric.data import HeteroData
from torch_geometric.io import read_tu_data

from example.graph_data import program_graphs, read_graphs
from example.neighbours import NeighbourSampler
from example.node_data import citation_graph
from example.tu_folders import WALKS


@pytest.fixture
def example(start):
    return lambda name, ranks=2, **settings: start(
        ranks, EXAMPLES / f"{name}.py", config=EXAMPLES / f"{name}.yaml", **settings
    )


@pytest.fixture
def predictions(start, tmp_path):
    def predictions(data):
        task = Path(checkpoint(tmp_path / "run")["settings"]["task"])
        start(2, task, None, "predict.py", [tmp_path / "run" / "best.pt"], data=data).succeeded()
        with (tmp_path / "predictions.csv").open(newline="") as file:
            return [row["prediction"] for row in csv.DictReader(file)]

    return predictions


@pytest.mark.parametrize(
    "name, epochs, least", [("hetero_graph", 12, 0.95), ("hetero_node", 5, 0.8), ("tensor", 5, 0.9)]
)
def test_each_example_learns_its_generated_data(example, tmp_path, name, epochs, least):
    example(name, epochs=epochs).succeeded()
    assert log_rows(tmp_path / "run")[-1]["test/accuracy"] >= least


def test_program_graphs_say_nothing_without_their_edges():
    graphs = program_graphs(2000, 20)
    counts = torch.stack([torch.cat([g["token"].x.sum(0), g["property"].x.sum(0)]) for g in graphs])
    labels = torch.cat([graph.y for graph in graphs]).bool()
    gap = (counts[labels].mean(0) - counts[~labels].mean(0)).abs()
    assert (gap <= 4 * counts.std(0) * (2 / 1000) ** 0.5).all()
    for graph in graphs[:100]:
        tainted = graph["has"].edge_index[0, graph["property"].x[:, 0].argmax()]
        assert graph.y == graph["token"].x[tainted + 1, 0]


def write_tu(folder, **tables):
    (folder / "raw").mkdir(parents=True)
    for name, rows in tables.items():
        (folder / "raw" / f"T_{name}.txt").write_text("\n".join(rows.split(";")) + "\n")
    return folder


def test_a_tu_folder_keeps_its_label_numbers_and_graphs_without_edges(tmp_path):
    folder = write_tu(
        tmp_path / "T",
        A="1, 2;2, 1",
        graph_indicator="1;1;2",
        node_labels="2;1;1",
        edge_labels="1;3",
        graph_labels="-1;1",
    )
    first, second = read_graphs(folder, node_width=WALKS + 6)
    assert first["node"].x[:, 1 + WALKS :].tolist() == [[0, 0, 1, 0, 0], [0, 1, 0, 0, 0]]
    assert first["node"].x[:, 0].tolist() == [1, 1] and [first.y, second.y] == [-1, 1]
    assert first["label1"].edge_index.tolist() == [[0], [1]] and first["label3"].edge_index.tolist() == [[1], [0]]
    assert [edges.shape[1] for edges in second.edge_index_dict.values()] == [1, 0, 0]
    with pytest.raises(SystemExit, match="T_node_labels.txt has 2 rows"):
        read_graphs(write_tu(tmp_path / "short", A="1, 2", graph_indicator="1;1;2", node_labels="0;1"))
    with pytest.raises(SystemExit, match="no edge may join two graphs"):
        read_graphs(write_tu(tmp_path / "joined", A="1, 3", graph_indicator="1;1;2"))


def test_a_tu_nodes_features_tell_a_triangle_from_a_lone_node_and_a_pair(tmp_path):
    edges = "5, 6;6, 5;1, 2;2, 1;2, 3;3, 2;1, 3;3, 1"
    triangle, lone, pair = read_graphs(write_tu(tmp_path / "T", A=edges, graph_indicator="1;1;1;2;3;3"))
    assert (triangle["node"].x[:, 1:4] / 3).tolist() == [[1 / 2, 1 / 4, 3 / 8]] * 3
    assert (pair["node"].x[:, 1:4] / 3).tolist() == [[1, 0, 1]] * 2 and not lone["node"].x[:, 1:].any()


def test_real_molecules_read_as_pyg_reads_them_and_train_packed_with_nothing_written(example, public_data, tmp_path):
    folder = shutil.copytree(public_data / "MUTAG", tmp_path / "MUTAG")
    before = sorted(folder.rglob("*"))
    graphs, (data, slices, _) = read_graphs(folder), read_tu_data(str(folder / "raw"), "MUTAG")
    assert torch.cat([graph["node"].x[:, 1 + WALKS :] for graph in graphs]).equal(data.x)
    for number, graph in enumerate(graphs):
        part = slice(*slices["edge_index"][number : number + 2])
        theirs = zip(data.edge_attr[part].argmax(1).tolist(), *data.edge_index[:, part].tolist(), strict=True)
        ours = [
            (int(r[1][5:]), *e) for r, edges in graph.edge_index_dict.items() if r[1] != "to" for e in edges.T.tolist()
        ]
        assert sorted(ours) == sorted(theirs)
    assert "graphs, packed" in example("hetero_graph", data=folder, epochs=1).succeeded()
    assert sorted(folder.rglob("*")) == before


def test_a_file_of_graphs_trains_and_predicts_in_the_users_labels(example, predictions, tmp_path):
    graphs = program_graphs(60, 6)
    for number, graph in enumerate(graphs):
        graph.y, graph["sink"].x, graph["sink"].num_nodes = [-1, 7][number % 2], None, 1
        graph["token"].x += 3 * (number % 2)
    torch.save(graphs, tmp_path / "graphs.pt")
    example("hetero_graph", data=tmp_path / "graphs.pt", epochs=15, hidden=8, layers=1, lr=0.03).succeeded()
    for graph in graphs:
        del graph.y
    torch.save(graphs[:5], tmp_path / "new.pt")
    assert predictions(tmp_path / "new.pt") == ["-1", "7", "-1", "7", "-1"]
    assert (
        "Graph 0 needs a class, labels or numbers as its y"
        in example("hetero_graph", data=tmp_path / "new.pt", out="b").failed()
    )
    torch.save([print], tmp_path / "code.pt")
    assert "must be a saved list of HeteroData" in example("hetero_graph", data=tmp_path / "code.pt", out="b").failed()


def test_predictions_on_a_test_table_give_the_logged_accuracy(example, predictions, tmp_path):
    x = torch.randn(300, 2, generator=torch.Generator().manual_seed(0)).tolist()
    rows = [(a * 1000, b, "up" if a + b > 0 else "down") for a, b in x]
    (tmp_path / "train.csv").write_text("a;b;way\n" + "".join(f"{a};{b};{way}\n" for a, b, way in rows[:200]))
    (tmp_path / "test.csv").write_text("way,b,a\n" + "".join(f"{way},{b},{a}\n" for a, b, way in rows[200:]))
    (tmp_path / "new.csv").write_text("".join(f"{a},{b}\n" for a, b, _ in rows[200:]))
    example("tensor", data=tmp_path / "train.csv", test_data=tmp_path / "test.csv", epochs=3).succeeded()
    (tmp_path / "train.csv").unlink()
    hits = sum(guess == row[2] for guess, row in zip(predictions(tmp_path / "new.csv"), rows[200:], strict=True))
    assert hits / 100 == log_rows(tmp_path / "run")[-1]["test/accuracy"] > 0.8


def test_node_sampling_is_the_same_on_any_world_size_and_reaches_a_rare_relation(example, predictions, tmp_path):
    graph = citation_graph(300)
    graph["prize"].x = torch.ones(1, 3)
    graph["prize", "for", "paper"].edge_index = torch.tensor([[0], [int(graph["paper"].test_mask.nonzero()[-1])]])
    torch.save(graph, tmp_path / "graph.pt")
    settings = {
        "data": tmp_path / "graph.pt",
        "optimizer": "sgd",
        "batch_size": 25,
        "micro_batch_size": 9,
        "epochs": 2,
        "fanouts": [2, 2],
    }
    assert "frozen" not in example("hetero_node", 3, workers=1, **settings).succeeded()
    example("hetero_node", 1, out="one", **settings).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "one")
    assert len(predictions(tmp_path / "graph.pt")) == 300


@given(
    st.integers(0, 10**6),
    st.lists(st.integers(0, 11), min_size=1, max_size=5),
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
)
def test_a_neighbourhood_has_the_right_number_of_distinct_real_edges(seed, seeds, fanouts):
    torch.manual_seed(seed)
    graph = HeteroData(a={"x": torch.randn(12, 1)}, b={"num_nodes": 5}, c={"num_nodes": 1})
    for relation in [("a", "r", "a"), ("b", "s", "a"), ("a", "t", "b"), ("a", "u", "c")]:
        graph[relation].edge_index = (
            (torch.rand(graph[relation[0]].num_nodes, graph[relation[2]].num_nodes) < 0.3).nonzero().T
        )
    batch = NeighbourSampler(graph, "a", fanouts)(seeds)
    assert batch["a"].n_id[: len(seeds)].tolist() == seeds and batch["a"].x.equal(graph["a"].x[batch["a"].n_id])
    frontier, reached = {("a", n) for n in range(len(seeds))}, set()
    for fanout in [*fanouts, 0]:
        reached |= frontier
        found = set()
        for (source, verb, kind), edges in batch.edge_index_dict.items():
            for _, node in (entry for entry in frontier if entry[0] == kind):
                local, whole = edges[0, edges[1] == node].tolist(), graph[verb].edge_index
                true, picked = (
                    set(whole[0, whole[1] == batch[kind].n_id[node]].tolist()),
                    batch[source].n_id[local].tolist(),
                )
                assert set(picked) <= true and len(set(picked)) == len(picked) == min(fanout, len(true))
                found |= {(source, n) for n in local}
        frontier = found - reached
    assert len(reached) == sum(len(ids) for ids in batch.n_id_dict.values())


def test_every_subset_of_neighbours_is_equally_likely():
    torch.manual_seed(0)
    graph = HeteroData(
        a={"num_nodes": 1}, b={"num_nodes": 5}, b__r__a={"edge_index": torch.tensor([[0, 1, 2, 3, 4], [0] * 5])}
    )
    batch = NeighbourSampler(graph, "a", [2])([0] * 10_000)
    counts = Counter(map(tuple, batch["b"].n_id[batch["r"].edge_index[0]].view(-1, 2).sort(1).values.tolist()))
    assert len(counts) == 10 and all(abs(count - 1000) < 4 * 30 for count in counts.values())


def test_a_row_of_only_separators_cannot_shift_predictions_and_a_blank_line_is_no_row(
    example, start, predictions, tmp_path
):
    lines = ["a,b,kind", *(f"{n},{n % 7},{'xy'[n % 2]}" for n in range(40))]
    (tmp_path / "train.csv").write_text("\n".join([*lines[:9], ",,", *lines[9:]]))
    example("tensor", data=tmp_path / "train.csv", epochs=1).succeeded()
    refused = start(1, EXAMPLES / "tensor.py", None, "predict.py", [tmp_path / "run"]).failed()
    assert "data row 9 has only separators" in refused
    (tmp_path / "new.csv").write_text("\n".join([*lines[:9], "", *lines[9:], ",,"]))
    assert len(predictions(tmp_path / "new.csv")) == 40


def test_labels_that_differ_only_in_capitals_are_named(example, tmp_path):
    (tmp_path / "t.csv").write_text(
        "a,kind\n" + "".join(f"{n},{['Setosa', 'other', 'setosa'][n % 3]}\n" for n in range(60))
    )
    assert "Are 'Setosa' and 'setosa' one class?" in example("tensor", 1, data=tmp_path / "t.csv").failed()
    assert "Done" in example("tensor", 1, data=tmp_path / "t.csv", epochs=1, cased_labels=True).succeeded()
