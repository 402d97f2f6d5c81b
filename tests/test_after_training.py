"""The examples as people use them after training: outside test sets, IDs, embeddings, and their own objects."""

import csv
import json
import runpy
import sys
from collections import deque

import numpy as np
import pandas as pd
import pytest
import torch
from processes import EXAMPLES, ROOT, Job, assert_close, flags, log_rows, rank_envs
from test_examples import write_tu
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader, DenseDataLoader

import predict
from example.features import Standardise, offset_and_scale
from example.graph_data import read_graphs, read_new_graphs
from example.node_data import read_graph
from train import UserError

pytestmark = pytest.mark.xdist_group("after training")


class Trained:
    """A short run of an example, and the ways to use it."""

    def __init__(self, project, folder, name, **settings):
        self.project, self.folder, self.task = project, folder, EXAMPLES / f"{name}.py"
        words = flags(task=self.task, out_dir="run", device="cpu", **settings)
        self.output = Job(project / "train.py", words, [{}], folder).succeeded()

    def job(self, ranks=1, **settings):
        words = ["run", *flags(task=self.task, device="cpu", **settings)]
        return Job(self.project / "predict.py", words, rank_envs(ranks), self.folder)

    def scores(self, ranks=1, **settings):
        return json.loads(self.job(ranks, **{"score": True} | settings).succeeded().splitlines()[-1])

    def written(self, **settings):
        self.job(output="out.pt", **settings).succeeded()
        columns = torch.load(self.folder / "out.pt", weights_only=True)
        (self.folder / "out.pt").unlink()
        return columns

    def load(self, **settings):
        return predict.load(self.folder / "run", task=self.task, **settings)

    def predictor(self, **settings):
        return predict.predictor(self.folder / "run", task=self.task, **settings)


def recipe(name, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(ROOT / "docs" / "recipes" / f"{name}.py"), run_name="__main__")


def assert_same_columns(ours, written):
    assert list(written) == ["input", *ours]
    for name, values in ours.items():
        if torch.is_tensor(values):
            torch.testing.assert_close(values, written[name], rtol=1e-5, atol=1e-5)
        else:
            assert values == written[name]


# ---- Many graphs


def molecules(lengths):
    """Chains of carbon with one oxygen, and a number that is far from standardised."""
    return [(f"{n:03}", "C" * (n % 9) + "O", 1000 + 14.5 * (n % 9)) for n in lengths]


def convert_molecules(folder, name, rows):
    (folder / "m.csv").write_text("\ufeffcode,SMILES,mass\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    recipe("from_smiles", folder / "m.csv", folder / name, *flags(smiles="SMILES", targets="mass", ids="code"))
    return torch.load(folder / name, weights_only=False)


@pytest.fixture(scope="module")
def graph_run(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("molecules")
    convert_molecules(folder, "train.pt", molecules(range(90)))
    return Trained(project, folder, "hetero_graph", data="train.pt", epochs=25, layers=1, hidden=16, lr=0.02)


def test_molecules_from_smiles_are_scored_whole_and_predicted_in_their_units_with_their_ids(graph_run):
    rows = molecules(range(7))
    graphs, masses = convert_molecules(graph_run.folder, "new.pt", rows), torch.tensor([row[2] for row in rows])
    written = graph_run.written(data="new.pt", embeddings=True, micro_batch_size=3)
    assert (written["code"], written["smiles"]) == ([row[0] for row in rows], [row[1] for row in rows])
    error = (written["prediction"] - masses).abs().mean().item()
    assert error < 10  # the spread is 37
    scores = graph_run.scores(3, data="new.pt")
    assert scores.keys() == {"test/loss", "test/mae"} and scores["test/mae"] == pytest.approx(error, abs=1e-3)
    assert_same_columns(graph_run.predictor(embeddings=True, micro_batch_size=2)(graphs), written)

    model, make_batch = graph_run.load()
    model.head.register_forward_pre_hook(lambda _, inputs: assert_close(inputs[0][0], written["embedding"][0]))
    torch.testing.assert_close(model(make_batch(graphs))[:, 0], written["prediction"])
    torch.testing.assert_close(model(make_batch(graphs[0]))[0, 0], written["prediction"][0])
    assert graphs[0].x.dtype == torch.bool and "y" in graphs[0]  # the caller's graphs are as they were


def test_training_data_that_has_moved_scores_as_it_was_logged(graph_run):
    (graph_run.folder / "moved.pt").write_bytes((graph_run.folder / "train.pt").read_bytes())
    scores = graph_run.scores(data="moved.pt", score="splits")
    assert_close(scores["test/loss"], log_rows(graph_run.folder / "run")[-1]["test/loss"])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"edge_attr": None}, "edge_attr of .* is missing"),
        ({"x": None, "num_nodes": 3}, "x of 'node' is missing"),
        ({"edge_index": None, "edge_attr": None}, r"lack \[\('node', 'to', 'node'\)\]"),
        ({"edge_index": None, "adj_t": torch.eye(3)}, "Give them as edge_index"),
        ({"x": torch.ones(3, 2)}, "has 2 column"),
        ({"edge_attr": torch.full((4, 30), torch.nan)}, "nan in row 0, column 0"),
    ],
)
def test_graphs_that_lack_what_training_had_are_refused_by_name(graph_run, change, message):
    graph = torch.load(graph_run.folder / "train.pt", weights_only=False)[2]
    with pytest.raises(SystemExit, match=message):
        graph_run.predictor()([Data(**graph.to_dict() | change)])


@pytest.mark.parametrize("row, message", [("C(C,1", "cannot read the SMILES 'C.C'"), ("CC,1,5", "more or fewer cells")])
def test_a_line_that_is_no_molecule_is_named(tmp_path, row, message):
    (tmp_path / "m.csv").write_text(f"smiles,y\nCC,1\n{row}\n")
    with pytest.raises(SystemExit, match=f"Line 3: .*{message}"):
        recipe("from_smiles", tmp_path / "m.csv", tmp_path / "m.pt", "--targets", "y")


def test_numpys_values_in_a_saved_graph_are_read(tmp_path):
    x = np.asfortranarray(np.arange(6.0).reshape(3, 2).astype(">f4"))
    unused = {"none": np.zeros(0), "objects": np.array([{}, None]), "flag": np.True_, "folder": tmp_path}
    graphs = [
        Data(x=x, edge_index=np.array([[0], [2]]), y=n, mol_id=n, name=np.str_("é"), **unused) for n in np.arange(2)
    ]
    torch.save(graphs, tmp_path / "graphs.pt")
    for read in (read_graphs(tmp_path / "graphs.pt"), read_graphs(graphs)):
        assert read[1]["node"].x.tolist() == x.tolist() and read[1]["to"].edge_index.tolist() == [[0], [2]]
        assert [graph.y for graph in read] == [0, 1] and read.ids[1] == {"mol_id": "1", "name": "é"}
    torch.save([Data(x=torch.ones(1, 1), counts=deque([1]))], tmp_path / "graphs.pt")
    with pytest.raises(SystemExit, match="also holds .*deque"):
        read_graphs(tmp_path / "graphs.pt")


def test_the_root_folder_of_a_dataset_is_read_or_its_files_are_named(tmp_path):
    processed = tmp_path / "Name" / "processed"
    processed.mkdir(parents=True)
    graph = Data(x=torch.tensor([[1.0], [2]]), edge_index=torch.tensor([[0], [1]]))
    InMemoryDataset.save([graph], processed / "data.pt")
    torch.save("None", processed / "pre_transform.pt")
    for root in (tmp_path, tmp_path / "Name"):
        assert read_graphs(root)[0]["node"].x.tolist() == read_graph(root)["node"].x.tolist() == [[1], [2]]
    InMemoryDataset.save([graph], processed / "test.pt")
    with pytest.raises(SystemExit, match=r"data.pt.*test.pt.*Give --data one file"):
        read_graphs(tmp_path)


TU = {"A": "1, 2;2, 1", "graph_indicator": "1;1;2", "node_labels": "0;1;1", "edge_labels": "0;1"}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"A": "1, 2;#DIV/0!, 1;2, 1"}, "T_A.txt must hold only numbers.*#DIV/0!"),
        ({"A": " "}, "T_A.txt is empty"),
        ({"node_labels": "0;0.5;1"}, "whole numbers, but has 0.5"),
        ({"A": "1, 2, 2, 1"}, "must have 2 column"),
        ({"node_attributes": "0,5;1,25;2,0"}, "a decimal mark"),
        ({"node_attributes": "0.5;nan;2"}, "nan in row 1"),
        ({"node_labels": None}, "node_labels is missing"),
        ({"edge_labels": None}, "edge_labels is missing"),
        ({"node_labels": "0;1;2"}, "higher node_labels"),
    ],
)
def test_a_tu_folder_that_would_be_misread_is_refused(tmp_path, change, message):
    trained = read_graphs(write_tu(tmp_path / "trained", **TU))
    width = 0 if "node_attributes" in change else trained[0]["node"].x.shape[1]
    spec = {"widths": {"node": width}, "target": "classes", "given_widths": trained.given_widths}
    folder = write_tu(tmp_path / "new", **{name: rows for name, rows in (TU | change).items() if rows})
    with pytest.raises(SystemExit, match=message):
        read_new_graphs(folder, spec)


def test_in_a_tu_file_a_line_of_spaces_is_no_row_and_a_whole_number_may_have_a_point(tmp_path):
    tables = TU | {"graph_indicator": "1.0;1e0;2.000"}
    spaced = read_graphs(write_tu(tmp_path / "spaced", **{name: f" ;{rows};\t ;" for name, rows in tables.items()}))
    assert_close([g.to_dict() for g in spaced], [g.to_dict() for g in read_graphs(write_tu(tmp_path / "T", **TU))])


# ---- One large graph


def convert_tables(folder, name, papers, split=None):
    """A paper's field is its author's. The paper's own feature is noise, in millions."""
    noise, more = torch.randn(papers, generator=torch.Generator().manual_seed(papers)).tolist(), split and f",{split}"
    rows = [f"p{n},{1e6 * noise[n]},{['bio', 'math'][n % 2]}{more or ''}" for n in range(papers)]
    (folder / "papers.csv").write_text("\n".join(["doi,dollars,field" + ",split" * bool(split), *rows]))
    (folder / "authors.csv").write_text("\n".join(["name,age", *(f"a{n},{30 + 20 * (n % 2)}" for n in range(10))]))
    (folder / "writes.csv").write_text("\n".join(["by,of", *(f"a{n % 10},p{n}" for n in reversed(range(papers)))]))
    words = ["--nodes", "paper", folder / "papers.csv", "--nodes", "author", folder / "authors.csv"]
    words += ["--edges", "author", "writes", "paper", folder / "writes.csv"]
    recipe("from_tables", folder / name, *words, *flags(label="field", classes=["bio", "math"]))
    return torch.load(folder / name, weights_only=False)


@pytest.fixture(scope="module")
def node_run(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    convert_tables(folder, "train.pt", 200)
    return Trained(project, folder, "hetero_node", data="train.pt", epochs=10, fanouts=-1, dropout=0, lr=0.01)


def test_a_graph_from_tables_learns_beside_a_feature_in_millions_and_keeps_its_ids(node_run):
    assert log_rows(node_run.folder / "run")[-1]["test/accuracy"] >= 0.98
    graph, fields = convert_tables(node_run.folder, "new.pt", 13, "test"), torch.arange(13) % 2
    written = node_run.written(data="new.pt", embeddings=True)
    assert written["id"] == [f"p{n}" for n in range(13)] and written["prediction"].equal(fields)
    scores = node_run.scores(data="new.pt")
    assert_close(scores, {"test/accuracy": 1.0, "test/loss": -written["confidence"].log().mean().item()})
    assert_same_columns(node_run.predictor(embeddings=True, micro_batch_size=5)(graph), written)
    model, make_batch = node_run.load(data=node_run.folder / "new.pt")
    assert_close(model(make_batch(graph)), model.head(written["embedding"]))
    assert_close(model(make_batch([7, 2])), model.head(written["embedding"][[7, 2]]))


def test_very_large_and_very_small_columns_are_scaled_but_a_bag_of_words_is_not():
    x = torch.tensor([[-1.0], [1]]) * torch.tensor([1e6, 1, 0.01])
    assert_close(Standardise(offset_and_scale([x]))(x), x.sign())
    shares = torch.eye(200).index_fill(1, torch.tensor([0]), 1) / 50  # one word is in every text
    assert Standardise(offset_and_scale([shares]))(shares).equal(shares)


def test_a_graph_that_differs_from_the_training_graph_is_refused_by_name(node_run):
    parts, writes = (
        torch.load(node_run.folder / "train.pt", weights_only=False).to_dict(),
        ("author", "writes", "paper"),
    )
    holed = parts["paper"]["x"].index_fill(0, torch.tensor([4]), torch.nan)
    for change, message in [
        ({writes: {}, ("author", "wrote", "paper"): parts[writes]}, "never seen .*wrote"),
        (
            {writes: {}, ("paper", "writes_reversed", "author"): {"edge_index": torch.zeros(2, 1).long()}},
            "lack .*'writes'",
        ),
        ({"author": {"num_nodes": 10}}, "x of 'author' is missing"),
        ({"paper": {"x": holed}}, "x of 'paper' has nan in row 4, column 0"),
    ]:
        with pytest.raises(SystemExit, match=message):
            node_run.predictor()(HeteroData.from_dict({key: part for key, part in (parts | change).items() if part}))


# ---- A table


def table(numbers):
    x = torch.randn(len(numbers), 2, generator=torch.Generator().manual_seed(len(numbers))).numpy()
    kinds = np.where(x[:, 0] > 0.5, "c", np.where(x[:, 0] > -0.5, "b", "a"))
    return pd.DataFrame({"Sample ID": [f"{n:04}" for n in numbers], "u": x[:, 0], "v": x[:, 1], "kind": kinds})


def test_a_tables_ids_are_no_features_and_an_outside_table_is_scored_whole_by_class_name(project, tmp_path):
    table(range(200)).to_csv(tmp_path / "train.csv", index=False)
    run = Trained(project, tmp_path, "tensor", data="train.csv", epochs=40, hidden=16, lr=0.02)
    assert "ID columns (not features): Sample ID" in run.output
    new = table(range(500, 540)).query("kind != 'a'").assign(site="x")[["site", "kind", "v", "Sample ID", "u"]]
    new.to_csv(tmp_path / "new.csv", index=False)
    written = run.written(data="new.csv", embeddings=True)
    assert (
        written["Sample ID"] == list(new["Sample ID"]) and written["site"] == list(new.site) and "kind" not in written
    )
    assert_same_columns(run.predictor(embeddings=True)(new), written)
    model, make_batch = run.load()
    logits = model(make_batch(new[["u", "v"]].to_numpy()))
    assert_close(logits, model.layers[-1](written["embedding"]))
    labels = torch.tensor(["abc".index(kind) for kind in new.kind])
    accuracy, loss = (logits.argmax(1) == labels).double().mean(), torch.nn.functional.cross_entropy(logits, labels)
    assert accuracy > 0.8
    assert_close(run.scores(2, data="new.csv"), {"test/accuracy": accuracy.item(), "test/loss": loss.item()})
    new.assign(kind="A0").to_csv(tmp_path / "other.csv", index=False)
    assert "has ['A0'] in 'kind'" in run.job(score=True, data="other.csv").failed()
    assert "their numbers differ" in run.job(score=True, test_data="other.csv").failed()


# ---- Any task

GRAPHS = """
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader, DenseDataLoader
    def graphs(**more): return [Data(x=torch.full((3, 2), n / 9), y=torch.ones(3), **more) for n in range(6)]
    EDGES = {"edge_index": torch.tensor([[0, 1], [1, 2]]), "edge_attr": torch.ones(2, 1)}
    def build_model(options, spec): return nn.Linear(2, 1)
    def step(model, batch): return {"loss": (model(batch.x)[..., 0] - batch.y).square()}
"""


@pytest.mark.parametrize("loader, options", [(DenseDataLoader, {}), (DataLoader, {"follow_batch": ["x"]})])
def test_make_batch_batches_as_the_tasks_loader_did(rows, start, tmp_path, loader, options):
    task = rows(f"""{GRAPHS}
    def load_data(options): return {{"train": {loader.__name__}(graphs(), **{options})}}
    def load_inputs(options, spec): return graphs()
    def predict(model, batch): return [batch.x.dim()] * (batch.x.numel() // 6)
    """)
    task.run(1, epochs=1).succeeded()
    ours, theirs = predict.load(tmp_path / "run", task=task.path)[1](task.graphs()), loader(task.graphs(), 6, **options)
    assert_close(ours.to_dict(), next(iter(theirs)).to_dict())
    assert "Return them in a loader" in start(1, task.path, None, "predict.py", [tmp_path / "run"]).failed()


def test_any_tasks_inputs_that_lack_an_attribute_are_refused(rows, start, tmp_path):
    task = rows(f"""{GRAPHS}
    def load_data(options): return {{"train": graphs(**EDGES)}}
    def load_inputs(options, spec): return graphs(edge_index=EDGES["edge_index"])
    def predict(model, batch): return model(batch.x)[::3, 0]
    """)
    task.run(1, epochs=1).succeeded()
    assert "no 'edge_attr'" in start(1, task.path, None, "predict.py", [tmp_path / "run"]).failed()
    with pytest.raises(UserError, match="no 'edge_attr'"):
        predict.load(tmp_path / "run", task=task.path)[1](task.load_inputs(None, None))
    model, make_batch = predict.load(tmp_path / "run", task=task.path, accept_changes=True)
    assert make_batch(task.load_inputs(None, None)).num_graphs == 6


def test_a_full_batch_graph_has_a_row_for_each_node_and_every_named_split_is_scored(rows, start, tmp_path):
    task = rows(f"""{GRAPHS}
    def load_data(options): return dict(zip(["train", "val", "val_other", "test_other"], graphs(**EDGES)))
    def load_inputs(options, spec): return graphs(**EDGES)[4]
    def predict(model, batch): return model(batch.x)[:, 0]
    """)
    task.run(1, epochs=2).succeeded()
    (model, make_batch), graphs = predict.load(tmp_path / "run", task=task.path), task.graphs(**task.EDGES)
    assert make_batch(graphs[4]) is graphs[4]
    start(2, task.path, None, "predict.py", [tmp_path / "run"]).succeeded()
    with (tmp_path / "predictions.csv").open(newline="") as file:
        written = [(int(row["input"]), float(row["prediction"])) for row in csv.DictReader(file)]
    assert_close(written, list(enumerate(model(graphs[4].x)[:, 0].tolist())))
    scored = start(2, task.path, None, "predict.py", [tmp_path / "run", "--score"]).succeeded().splitlines()[-1]
    names = ["val", "val_other", "test_other"]
    losses = {
        f"{name}/loss": task.step(model, g)["loss"].mean().item() for name, g in zip(names, graphs[1:], strict=False)
    }
    assert_close(json.loads(scored), losses)
    with pytest.raises(UserError, match="no 'edge_attr'"):
        make_batch(task.graphs(edge_index=task.EDGES["edge_index"])[0])
