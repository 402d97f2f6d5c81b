"""Every lazy layer warms up, matches one process on two ranks, saves, resumes and predicts. All share five launches."""

import csv

import pytest
import torch
import zoo
from oracle import SGD
from processes import ROOT, TASKS, Job, assert_close, checkpoint, flags, log_rows, rank_envs
from torch_geometric.data import Batch

LAYERS = list(zoo.builders())
SETTINGS = {**SGD, "lr": 0.01, "batch_size": 4, "micro_batch_size": 2, "epochs": 2, "device": "cpu"}
pytestmark = [pytest.mark.xdist_group("zoo"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def runs(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    for ranks, name, more in [(1, "one", {}), (2, "two", {"max_steps": 4, "keep": 9}), (3, "two", {"keep": 9})]:
        words = flags(task=TASKS / "zoo.py", out_dir=folder / name, **SETTINGS, **more)
        Job(project / "train.py", words, rank_envs(ranks), folder).succeeded()
    Job(
        project / "predict.py", [folder / "two" / "last.pt", "--task", TASKS / "zoo.py"], rank_envs(2), folder
    ).succeeded()
    with (folder / "predictions.csv").open(newline="") as file:
        predictions = list(csv.DictReader(file))
    one, two, first = checkpoint(folder / "one"), checkpoint(folder / "two"), checkpoint(folder / "two", "step-1.pt")
    return one, two, first, [log_rows(folder / name)[-1] for name in ("one", "two")], predictions


def padded(graphs):
    for graph in graphs:
        graph["b"].x = graph["b"].get("x", torch.zeros(0, zoo.WIDTH))
        for relation in zoo.RELATIONS:
            graph[relation].edge_index = graph[relation].get("edge_index", torch.zeros(2, 0, dtype=torch.long))
    return Batch.from_data_list(graphs)


def of_layer(saved, name):
    own = {key.removeprefix(f"{name}."): value for key, value in saved["model"].items() if key.startswith(f"{name}.")}
    return own, {key: value for key, value in own.items() if "running_" not in key and "num_batches" not in key}


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in zoo.CANNOT])
def test_a_lazy_layer_trains_resumes_and_predicts(runs, name):
    one, two, first, rows, predictions = runs
    state, weights = of_layer(two, name)
    assert_close(weights, of_layer(one, name)[1])
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert any(not tensor.equal(of_layer(first, name)[1][key]) for key, tensor in weights.items())
    assert_close(rows[1][f"train/{name}"], rows[0][f"train/{name}"])

    plain = zoo.builders()[name]().eval()
    zoo.outputs(plain, padded([zoo.make_graph(4), zoo.make_graph(9)]))
    plain.load_state_dict(state)
    inputs = zoo.load_inputs(None, None)
    expected = torch.cat([zoo.outputs(plain, padded(inputs[start : start + 2])) for start in (0, 2)])
    assert_close(torch.tensor([float(row[name]) for row in predictions]), expected.detach())


@pytest.mark.parametrize("name", [name for name in LAYERS if name in zoo.CANNOT])
def test_a_layer_that_is_left_out_fails_in_plain_pyg_too(name):
    with pytest.raises(Exception, match=zoo.CANNOT[name]):
        zoo.outputs(zoo.builders()[name](), padded([zoo.make_graph(4)]))


def test_the_docs_list_every_layer():
    words = (ROOT / "docs" / "lazy-layers.md").read_text().split("`")
    assert [name for name in LAYERS if name not in words] == []
