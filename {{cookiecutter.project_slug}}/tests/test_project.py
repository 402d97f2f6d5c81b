"""Quick checks of this project's own task, in one process. `make smoke` covers several."""

import csv
import json
import math

import pytest
import torch

import predict
import train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train.main(["--out-dir", str(folder), "--max-steps", "3"])
    return folder


def test_a_short_run_logs_a_finite_loss_and_saves_finite_weights(run):
    first_row = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    assert math.isfinite(first_row["train/loss"])
    assert all(weights.isfinite().all() for weights in torch.load(run / "last.pt", weights_only=True)["model"].values())


def test_predictions_are_repeatable_and_one_for_each_input(run, tmp_path):
    trained = predict.with_its_task(*predict.read_checkpoint(run))
    if not (trained.task.load_inputs and trained.task.predict):
        pytest.skip("the task does not predict")
    for name in ("a.csv", "b.csv"):
        predict.main([str(run / "best.pt"), "--output", str(tmp_path / name)])
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert len(list(csv.DictReader(file))) == len(trained.inputs())
