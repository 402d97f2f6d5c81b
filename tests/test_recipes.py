"""The recipes in the docs run, learn, and compute what they say."""

import runpy
import sys

import pytest
import torch
from processes import ROOT, assert_close, checkpoint, command, free_port, log_rows

RECIPES = ROOT / "docs" / "recipes"


@pytest.mark.parametrize(
    "name, score, low, high",
    [
        ("multi_label", "val/auroc", 0.98, 1),
        ("sequences", "val/accuracy", 0.85, 1),  # chance is 0.1, and the first token cannot be known
        ("link_prediction", "val/accuracy", 0.85, 1),
        ("regression", "val/rmse", 0, 30),  # the target's spread is 100
    ],
)
def test_a_recipe_learns_on_two_ranks(start, tmp_path, name, score, low, high):
    start(2, RECIPES / f"{name}.py", lr=0.02, epochs=6, batch_size=256 if name == "link_prediction" else 64).succeeded()
    assert low <= log_rows(tmp_path / "run")[-1][score] <= high


def test_the_recipes_auroc_counts_pairs_and_ties():
    metrics = runpy.run_path(str(RECIPES / "multi_label.py"))["metrics"]
    outputs = {"_logits": torch.tensor([[0.1], [0.4], [0.4], [0.8]]), "_y": torch.tensor([[0], [0], [1], [1]])}
    assert metrics(outputs) == {"auroc": 3.5 / 4}


def test_the_ported_spawn_script_gives_the_originals_weights(start, tmp_path):
    command(sys.executable, RECIPES / "spawn_before.py", cwd=tmp_path, env={"MASTER_PORT": free_port()})
    after = RECIPES / "spawn_after.py"
    start(3, after, args=after.read_text().split("Run with")[1].splitlines()[0].split()).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path, "weights.pt"))
