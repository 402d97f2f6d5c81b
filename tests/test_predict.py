"""predict.py: one row per input, in order, from the checkpoint alone."""

import csv
import json
import shutil
from pathlib import Path

import lazy_graphs
import pytest
import torch
from processes import Job, assert_close, checkpoint, log_rows, rank_envs


@pytest.fixture
def predict(start, tmp_path):
    def predict(ranks=1, **settings):
        task = Path(checkpoint(tmp_path / "run")["settings"]["task"])
        return start(ranks, task, None, "predict.py", [tmp_path / "run" / "best.pt"], **settings)

    return predict


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_lazy_model_predicts_unlabelled_graphs_that_lack_its_rare_relation(start, predict, variant, tmp_path):
    start(2, "lazy_graphs", oddities=True, batch_size=4, epochs=2).succeeded()
    no_training_data = variant("def load_data(options): raise AssertionError", base="lazy_graphs")
    for ranks in (1, 3):
        start(
            ranks, no_training_data, None, "predict.py", [tmp_path / "run" / "best.pt"], output=f"{ranks}.csv"
        ).succeeded()
    assert read(tmp_path / "1.csv") == read(tmp_path / "3.csv")
    logits = torch.tensor([json.loads(row["logits"]) for row in read(tmp_path / "3.csv")])
    labels = torch.cat([graph.y for graph in lazy_graphs.load_data(lazy_graphs.Options())["test"]])
    scores = {"test/loss": torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).item()}
    scores["test/accuracy"] = ((logits > 0) == labels).double().mean().item()
    *rows, test = log_rows(tmp_path / "run")
    assert_close(scores, {name: test[name] for name in scores})

    scored = json.loads(predict(2, score=True).succeeded().splitlines()[-1])
    best = next(row for row in rows if row["step"] == test["step"]) | test
    assert_close(scored, {name: best[name] for name in ("val/loss", "val/accuracy", *scores)})


def test_text_stays_text_and_an_existing_file_is_kept(start, predict, variant, tmp_path):
    texts = ["=1+1", "+x", "-2+3", "@SUM(A1)", "\t=1", 'a,"b"\nc', "-1", "é"]
    task = variant(f"""
        def load_inputs(options, spec): return list(range({len(texts)}))
        def predict(model, batch): return {{"=name": [{texts!r}[i] for i in batch], "value": -batch}}
    """)
    start(1, task, epochs=1).succeeded()
    start(2, task, None, "predict.py", [tmp_path / "run" / "best.pt", "--no-augment"], micro_batch_size=3).succeeded()
    rows = read(tmp_path / "predictions.csv")
    assert [row["'=name"] for row in rows] == ["'" + text for text in texts[:5]] + texts[5:]
    assert [int(row["value"]) for row in rows] == [-n for n in range(8)]
    assert "predictions.csv exists" in predict().failed() and read(tmp_path / "predictions.csv") == rows


def test_a_lazy_layer_that_resets_on_its_first_call_keeps_the_loaded_weights(start, predict, variant, tmp_path):
    task = variant("""
        class Forgetful(nn.LazyLinear):
            def initialize_parameters(self, x):
                super().initialize_parameters(x)
                nn.init.normal_(self.weight)
        def build_model(options, spec): return Forgetful(1)
        def step(model, batch): return {"loss": model(batch["x"]).square()}
        def load_inputs(options, spec): return list(torch.eye(4))
        def predict(model, batch): return model(batch)[:, 0]
    """)
    start(1, task, epochs=1).succeeded()
    predict().succeeded()
    weights = checkpoint(tmp_path / "run", "best.pt")["model"]
    assert_close(
        torch.tensor([float(row["prediction"]) for row in read(tmp_path / "predictions.csv")]),
        weights["weight"][0] + weights["bias"],
    )


@pytest.mark.parametrize(
    "source, message",
    [
        ("del predict", "needs load_inputs"),
        ("def predict(model, batch): return {'all': batch['token'].x}", "one 'all' for each"),
        ("def load_inputs(options, spec): return [make_graph(17, Options(oddities=True))]", "never seen the types"),
        ("def load_inputs(options, spec): return [HeteroData(token={'x': torch.ones(1, 2)})]", "in the training data"),
    ],
)
def test_inputs_and_tasks_that_do_not_fit_are_named(start, predict, variant, tmp_path, source, message):
    start(1, variant(source, base="lazy_graphs"), epochs=1).succeeded()
    assert message in predict().failed() and not (tmp_path / "predictions.csv").exists()


def test_a_copied_project_predicts_with_its_own_task(project, variant, tmp_path):
    first, second = shutil.copytree(project, tmp_path / "first"), tmp_path / "second"
    source = "load_inputs = lambda options, spec: [0]\npredict = lambda model, batch: [__file__]"
    variant(source).rename(first / "task.py")
    Job(first / "train.py", ["--out-dir", "runs/a", "--epochs", "1"], [{}], first).succeeded()
    shutil.copytree(first, second)
    Job(second / "predict.py", ["runs/a"], [{}], second).succeeded()
    assert read(second / "predictions.csv") == [{"input": "0", "prediction": str(second / "task.py")}]


def test_a_task_inside_train_py_predicts_even_after_a_task_py_is_added(project, tmp_path):
    folder = shutil.copytree(project, tmp_path / "project")
    pasted = """
def load_inputs(options, spec): return list(torch.tensor([[2.0, 2], [-2, 2], [2, -2], [-2, -2]]))
def predict(model, batch): return model(batch).argmax(1)
"""
    head, settings, rest = (folder / "train.py").read_text().partition("# ---- The settings")
    (folder / "train.py").write_text(head + pasted + settings + rest)
    Job(folder / "train.py", ["--out-dir", "run", "--epochs", "2", "--lr", "0.02"], [{}], folder).succeeded()
    (folder / "task.py").write_text("raise SystemExit('This is not the task of that run.')")
    Job(folder / "predict.py", ["run"], rank_envs(2), folder).succeeded()
    assert [row["prediction"] for row in read(folder / "predictions.csv")] == ["3", "1", "2", "0"]


def test_a_slow_write_is_not_a_stall(start, predict, variant, tmp_path):
    task = variant("""
        import csv
        writer = csv.writer
        csv.writer = lambda file: time.sleep(4) or writer(file)
        def load_inputs(options, spec): return [1, 2, 3]
        def predict(model, batch): return batch
    """)
    start(1, task, epochs=1).succeeded()
    predict(2, timeout=2).succeeded()
    assert len(read(tmp_path / "predictions.csv")) == 3


@pytest.mark.parametrize(
    "stored", ["runs/theirs/task.py", "runs/theirs/tasks/evil.py", "/nowhere/evil.py", "doctor.py"]
)
def test_a_checkpoint_cannot_choose_a_file_that_is_not_the_projects_own_task(project, variant, tmp_path, stored):
    folder = shutil.copytree(project, tmp_path / "project")
    Job(
        folder / "train.py", ["--task", variant(""), "--out-dir", "runs/theirs", "--epochs", "1"], [{}], folder
    ).succeeded()
    (folder / "runs" / "theirs" / "tasks").mkdir()
    for name in ("task.py", "tasks/evil.py"):
        (folder / "runs" / "theirs" / name).write_text("open('ran', 'w')  # load_data")
    (folder / "runs" / "theirs" / "evil.yaml").write_text("task: runs/theirs/task.py")
    saved = checkpoint(folder / "runs" / "theirs", "best.pt")
    saved["settings"] |= {"task": str(folder / stored), "config": "runs/theirs/evil.yaml"}
    torch.save(saved, folder / "runs" / "theirs" / "best.pt")
    assert "name it with --task" in Job(folder / "predict.py", ["runs/theirs"], [{}], folder).failed()
    assert not (folder / "ran").exists()


def test_a_kill_while_writing_leaves_no_plausible_file(start, predict, variant, tmp_path):
    task = variant("""
        def load_inputs(options, spec):
            os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
            return [1, 2, 3]
        def predict(model, batch): return batch
    """)
    start(1, task, epochs=1).succeeded()
    assert predict().wait().codes == [-9] and not (tmp_path / "predictions.csv").exists()
