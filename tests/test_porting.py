"""The porting guide's tasks compute what its scripts do, and the README's piece prints what the README shows."""

import re
import shlex
import shutil

import pytest
from processes import ROOT, Job, assert_close, checkpoint, log_rows, rank_envs

FOLDER = ROOT / "docs" / "recipes" / "porting"


@pytest.mark.parametrize(("name", "metric"), [("plain", "accuracy"), ("lightning", "mae")])
def test_a_ported_task_on_three_ranks_ends_with_its_scripts_weights_and_score(start, tmp_path, name, metric):
    if name == "lightning":
        pytest.importorskip("lightning")
    output = Job(FOLDER / f"{name}_before.py", [], [{}], tmp_path).wait(120).succeeded()
    guide = (ROOT / "docs" / "porting.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(rf"^python train.py --task {name}_after.py (.*)", guide, re.MULTILINE)[1])
    start(3, FOLDER / f"{name}_after.py", args=[*words, "--init-from", "start.pt", "--no-shuffle"]).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path, "weights.pt"))
    assert_close(log_rows(tmp_path / "run")[-1][f"val/{metric}"], float(re.findall(rf"{metric} (0\.\d+)", output)[-1]))


def test_the_readmes_piece_needs_only_train_py_and_prints_what_the_readme_shows(project, tmp_path):
    shutil.copy(project / "train.py", tmp_path)
    script = shutil.copy(FOLDER / "pieces.py", tmp_path)
    output = Job(script, [], rank_envs(2, CUDA_VISIBLE_DEVICES=""), tmp_path).succeeded()
    shown = re.findall(r"^rank \d on .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(shown) == 2 and [line for line in shown if line not in output] == []
