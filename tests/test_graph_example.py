"""The graph examples take graphs as PyG users have them, and give the model back."""

import csv
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from conftest import generate
from processes import EXAMPLES, Job, assert_close, command, log_rows
from test_examples import example, write_tu  # noqa: F401
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from example.graph_data import program_graphs, read_graphs
from example.neighbours import NeighbourSampler
from example.node_data import read_graph, with_reverse_relations
from example.targets import describe_targets, stratified_fold
from example.tu_folders import WALKS


def edge_graphs(count, target):
    """The nodes are all alike, and the edges random: what `target` makes of the edges' attributes is the whole answer."""
    generator, graphs = torch.Generator().manual_seed(0), []
    for _ in range(count):
        nodes = int(torch.randint(5, 12, (), generator=generator))
        edges = torch.randint(nodes, (2, 2 * nodes), generator=generator)
        attributes = torch.randn(2 * nodes, 2, generator=generator) + torch.randn(2, generator=generator)
        graphs.append(Data(x=torch.ones(nodes, 1), edge_index=edges, edge_attr=100 * attributes, y=target(attributes)))
    return graphs


@pytest.mark.parametrize(
    "target, kind, score, low, high",
    [
        (lambda a: (a[:, 0].mean() > a[:, 1].mean()).long()[None], "classes", "accuracy", 0.9, 1),
        (lambda a: (a.mean(0) > 0).float()[None], "multi_label", "accuracy", 0.9, 1),
        (lambda a: (500 + 10 * a[:, 0].sum()).round()[None], "regression", "mae", 0.25, 25),  # the spread is 170
    ],
    ids=["a class", "labels", "a whole number"],
)
def test_the_example_learns_what_lies_only_in_edge_attributes(example, tmp_path, target, kind, score, low, high):  # noqa: F811
    torch.save(edge_graphs(500, target), tmp_path / "graphs.pt")
    assert example("hetero_graph", data=tmp_path / "graphs.pt").wait(180).succeeded().count(f"Target: {kind}") == 1
    assert low <= log_rows(tmp_path / "run")[-1][f"test/{score}"] <= high


class Molecules(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


@pytest.mark.parametrize("hetero", [False, True])
def test_a_saved_dataset_or_its_file_reads_as_the_list_does(tmp_path, hetero):
    graphs = program_graphs(6, 6) if hetero else edge_graphs(6, lambda a: a[:1, 0])
    torch.save(graphs, tmp_path / "list.pt")
    torch.save(Molecules(graphs[::-1])[torch.arange(5, -1, -1)], tmp_path / "dataset.pt")
    Molecules.save(graphs, tmp_path / "processed.pt")
    expected = [graph.to_dict() for graph in read_graphs(tmp_path / "list.pt")]
    for name in ("dataset.pt", "processed.pt"):
        assert_close([graph.to_dict() for graph in read_graphs(tmp_path / name)], expected)
    torch.save(Molecules(graphs, transform=print), tmp_path / "transformed.pt")
    with pytest.raises(SystemExit, match="has a transform"):
        read_graphs(tmp_path / "transformed.pt")


def test_no_code_in_a_file_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    graph = Data(x=torch.ones(1, 1), note=Trap())
    torch.save([graph, Trap()], tmp_path / "trap.pt")
    with pytest.raises(SystemExit, match="must be a saved list"):
        read_graphs(tmp_path / "trap.pt")
    torch.save([graph], tmp_path / "trap.pt")
    assert len(read_graphs(tmp_path / "trap.pt")) == 1 and not (tmp_path / "ran").exists()


def test_a_tu_folder_may_have_label_columns_edge_attributes_numbers_and_nodes_in_any_order(tmp_path):
    tables = {
        "A": "1, 3;3, 1",
        "graph_indicator": "2;1;2",
        "node_labels": "0, 1;1, 0;-1, 0",
        "graph_attributes": "0.5;7",
    }
    lone, pair = read_graphs(write_tu(tmp_path / "T", **tables, edge_attributes="0.25;4", edge_labels="0, 1;0, 2"))
    assert pair["node"].x[:, 1 + WALKS :].tolist() == [[1, 0, 0, 1], [0, 1, -1, 0]] and [lone.y, pair.y] == [0.5, 7]
    assert pair["label0"].edge_index.tolist() == [[0, 1], [1, 0]] and pair["label0"].edge_attr.tolist() == [
        [0.25, 1],
        [4, 2],
    ]
    assert len(read_graphs(write_tu(tmp_path / "bare", A="", graph_indicator="1;2"))) == 2


def test_cuneiform_trains(example, public_data, tmp_path):  # noqa: F811
    example("hetero_graph", data=public_data / "Cuneiform", epochs=15).wait(120).succeeded()
    assert log_rows(tmp_path / "run")[-1]["test/accuracy"] > 0.3  # chance is 1 in 30


def test_folds_are_stratified_and_each_has_its_own_validation_graphs():
    targets = torch.tensor([0] * 150 + [1] * 50 + [2] * 10)[:, None]
    folds = [stratified_fold(targets, fold) for fold in range(5)]
    for fold in folds:
        assert sorted(sum(fold.values(), [])) == list(range(210)) and targets[fold["test"], 0].bincount().tolist() == [
            30,
            10,
            2,
        ]
        assert targets[fold["val"], 0].bincount().tolist()[:2] == [12, 4]
    for split in ("val", "test"):
        held = [index for fold in folds for index in fold[split]]
        assert len(held) == len(set(held))


@pytest.mark.parametrize(
    "y, wanted, kind",
    [
        ([[3], [5]], "auto", "classes"),
        ([[3.0], [5.0]], "auto", "regression"),
        ([[3.0], [5.0]], "classes", "classes"),
        ([[0, 1], [1, torch.nan]], "auto", "multi_label"),
        ([[3], [5]], "regression", "regression"),
    ],
)
def test_the_kind_of_target_follows_y_and_can_be_set(y, wanted, kind):
    assert describe_targets(wanted, torch.tensor(y), torch.tensor(y))["target"] == kind


def test_a_loaded_model_gives_predict_pys_answers_padded_or_not(tmp_path):
    project, graphs = generate(tmp_path), program_graphs(40, 6)
    for graph in graphs[::3]:
        del graph["property"], graph["has"], graph["of"], graph["property", "to", "sink"]
    torch.save(graphs, project / "graphs.pt")
    Job(project / "train.py", ["--data", "graphs.pt", "--epochs", "2", "--out-dir", "run"], [{}], project).succeeded()
    Job(project / "predict.py", ["run"], [{}], project).succeeded()
    script = """
import json, torch, predict
from torch_geometric.data import Batch
model, make_batch = predict.load("run")
graphs = torch.load("graphs.pt", weights_only=False)
ways = [model(make_batch(graphs)), *(torch.cat([model(one([g])) for g in graphs]) for one in (make_batch, Batch.from_data_list))]
print(json.dumps([way.softmax(1).amax(1).tolist() for way in ways]))
"""
    with (project / "predictions.csv").open(newline="") as file:
        written = [(int(row["input"]), float(row["confidence"])) for row in csv.DictReader(file)]
    for way in json.loads(command(sys.executable, "-W", "ignore", "-c", script, cwd=project).stdout):
        assert_close(list(enumerate(way)), written)


@pytest.mark.parametrize("suffix", ["pt", "npz"])
def test_outputs_for_each_node_and_edge_go_to_a_file_of_tensors_in_input_order(rows, start, tmp_path, suffix):
    task = rows("""
        from torch_geometric.data import Data
        def load_inputs(options, spec): return [Data(x=table(n, n)[0], edge_index=torch.zeros(2, 7 - n, dtype=torch.long)) for n in range(1, 8)]
        def predict(model, batch):
            nodes = model[0](batch.x)
            return {"nodes": list(nodes.split(batch.ptr.diff().tolist())), "edges": nodes[batch.edge_index[0], 0], "name": ["g"] * batch.num_graphs}
    """)
    task.run(1, lr=0).succeeded()
    start(3, task.path, None, "predict.py", [tmp_path / "run"], output=f"out.{suffix}", micro_batch_size=2).succeeded()
    stored = (
        torch.load(tmp_path / "out.pt", weights_only=True) if suffix == "pt" else dict(np.load(tmp_path / "out.npz"))
    )
    nodes = [task.network()[0](graph.x).detach() for graph in task.load_inputs(None, None)]
    assert_close(torch.as_tensor(stored["nodes"]), torch.cat(nodes))
    assert_close(torch.as_tensor(stored["edges"]), torch.cat([each[0, 0].expand(7 - len(each)) for each in nodes]))
    assert list(stored["nodes_input"]) == [n for n in range(7) for _ in range(n + 1)] and list(stored["input"]) == [
        *range(7)
    ]


def test_the_node_example_takes_a_plain_graph_and_all_neighbours_with_their_edges_attributes(example, tmp_path):  # noqa: F811
    generator = torch.Generator().manual_seed(0)
    x, edges = torch.randn(200, 3, generator=generator), torch.randint(200, (2, 900), generator=generator)
    masks = {"train_mask": torch.arange(200) < 150, "test_mask": torch.arange(200) >= 150}
    torch.save(Data(x=x, edge_index=edges, edge_attr=edges.T * 1.0, y=x.argmax(1), **masks), tmp_path / "graph.pt")
    example("hetero_node", data=tmp_path / "graph.pt", fanouts=[-1, -1], dropout=0).succeeded()
    assert log_rows(tmp_path / "run")[-1]["test/accuracy"] > 0.6
    batch = NeighbourSampler(with_reverse_relations(read_graph(tmp_path / "graph.pt")), "node", [-1])([5, 9])
    assert isinstance(batch, HeteroData) and batch["to"].num_edges == torch.isin(edges[1], torch.tensor([5, 9])).sum()
    for relation, flip in (("to", []), ("to_reversed", [1])):
        assert batch[relation].edge_attr.flip(flip).long().equal(batch["node"].n_id[batch[relation].edge_index].T)


def test_the_examples_task_can_be_read_in_a_sitting():
    assert (EXAMPLES / "hetero_graph.py").read_text().count("\n") < 160
