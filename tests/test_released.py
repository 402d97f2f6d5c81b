"""What users have from earlier releases still works: their run folders, with their old task.py.

tests/released has a folder for each checkpoint format. It holds each example's files as that release generated them, with
small settings. On two ranks it wrote `finished`, and `stopped`, which got SIGTERM in its second epoch. predictions.csv
begins what its predict.py wrote.
"""

import csv
import json
import shutil

import pytest
import torch
from processes import ROOT, Job, assert_close, assert_same_run, checkpoint, log_rows, rank_envs

RELEASED = ROOT / "tests" / "released"


@pytest.fixture(
    params=[f"format_{number}/{task}" for number in (1, 2) for task in ("hetero_graph", "hetero_node", "tensor")]
)
def old(request, project, tmp_path):
    folder = shutil.copytree(project, tmp_path / "project")
    return shutil.copytree(RELEASED / request.param, folder, dirs_exist_ok=True)


def run(folder, script, *words, ranks=1):
    return Job(folder / script, [*words, "--device", "cpu"], rank_envs(ranks), folder).succeeded()


def table(path):
    with path.open(newline="") as file:
        return [(row["prediction"], float(row["confidence"])) for row in csv.DictReader(file)][:20]


def draws_as_the_release_did():
    torch.manual_seed(0)
    return torch.nn.functional.dropout(torch.ones(12), 0.5).tolist() == [0, 0, 2, 0, 0, 0, 2, 2, 0, 2, 2, 2]


def test_a_stopped_run_resumes_to_the_released_result_and_both_predict_as_they_did(old):
    assert checkpoint(old / "stopped")["format"] < 3
    refusal = Job(old / "train.py", ["--out-dir", "stopped", "--lr", "0.1"], rank_envs(1), old).failed()
    assert "lr: 0.1 now, 0.003 in the checkpoint" in refusal
    assert "from step 5" in run(old, "train.py", "--out-dir", "stopped", ranks=2)
    assert checkpoint(old / "stopped")["format"] == 3
    if not draws_as_the_release_did():
        pytest.skip("this build of torch draws other random numbers than the one that wrote these runs")
    assert_same_run(old / "stopped", old / "finished")
    expected = table(old / "predictions.csv")
    for name in ("stopped", "finished"):
        run(old, "predict.py", name, "--output", f"{name}.csv")
        assert [row[0] for row in table(old / f"{name}.csv")] == [row[0] for row in expected]
        assert_close([row[1] for row in table(old / f"{name}.csv")], [row[1] for row in expected])


def test_a_finished_run_is_finished_scores_as_it_logged_and_can_be_extended(old):
    *rows, test = log_rows(old / "finished")
    assert "is finished" in run(old, "train.py", "--out-dir", "finished")
    scores = json.loads(run(old, "predict.py", "finished", "--score").splitlines()[-1])
    assert_close(scores["test/loss"], test["test/loss"])
    assert "from step 9" in run(old, "train.py", "--out-dir", "finished", "--epochs", "4", ranks=2)
    assert log_rows(old / "finished")[:3] == rows and len(log_rows(old / "finished")) == 5


def test_a_released_optimizer_that_left_out_frozen_parameters_keeps_its_state(start, variant, tmp_path):
    """Format 1 is made here from today's, since no example has a frozen parameter."""
    task = variant(
        "def build_model(options, spec):\n    model = Model(options)\n    model.body.requires_grad_(False)\n    return model"
    )
    settings = {"batch_size": 12, "epochs": 2}
    start(1, task, "unbroken", **settings).succeeded()
    start(1, task, env={"FAULT": "0 train 3 SIGTERM"}, **settings).failed()
    new, template = checkpoint(tmp_path / "run"), checkpoint(RELEASED / "format_1" / "tensor" / "stopped")
    group = {key: value for key, value in new["optimizer"]["param_groups"][0].items() if key != "initial_lr"}
    old = {key: new.get(key, template[key]) for key in template} | {"format": 1, "schema": {}}
    old["optimizer"] = {
        "state": {number - 2: state for number, state in new["optimizer"]["state"].items()},
        "param_groups": [group | {"params": [0, 1, 2, 3]}],
    }
    old["progress"] = template["progress"] | {"step": 3, "rows": [], "best": None, "unit": 50.0}
    old["progress"]["sums"] = new["progress"]["sums"]
    tensors = {f"model {name}": fact for name, fact in new["facts"].items() if name.startswith("tensor")}
    old["facts"] = {"settings": {}, "data": {"train data length": 53}, "model": tensors}
    torch.save(old, tmp_path / "run" / "last.pt")
    start(1, task, **settings).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
