"""Habits of the loop itself: schedulers, a dataset's set_epoch, a teacher, several validation sets, and sweeps."""

import json
import re
import textwrap

import pytest
import torch
from oracle import plain_in_order
from processes import assert_close, checkpoint, log_rows
from torch.optim import lr_scheduler

STOPS = """
    import signal
    def before_step(model, context):
        if context.step + 1 == int(os.environ.get("STOP", -1)):
            signal.raise_signal(signal.SIGTERM)
"""


def run_with_a_stop(task, stop, **settings):
    """On three ranks that accumulate, then resumed on two."""
    stopped = task.run(3, micro_batch_size=1, env={"STOP": stop}, **settings).wait()
    assert stopped.codes == [75] * 3, stopped.output
    return task.run(2, **settings).succeeded()


@pytest.mark.parametrize("stop", [6, 8], ids=["mid-epoch", "at an epoch's end"])
def test_a_scheduler_for_epochs_steps_once_an_epoch(rows, tmp_path, stop):
    task = rows(f"""{STOPS}
    def build_scheduler(optimizer, config):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.epochs)
    """)
    assert "pass --scheduler-every epoch" in task.run(1).failed()
    assert "CosineAnnealingLR, each epoch" in run_with_a_stop(task, stop, scheduler_every="epoch")
    model = task.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 3)
    plain_in_order(task, model, [optimizer], after=lambda _, step: step % 4 == 3 and scheduler.step())
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


PACES = {  # for 90 epochs of 100 steps: whether the scheduler was written for epochs
    "StepLR(optimizer, 1, 0.7)": True,
    "StepLR(optimizer, 30)": True,
    "MultiStepLR(optimizer, [60])": True,
    "ExponentialLR(optimizer, 0.99)": True,
    "CosineAnnealingLR(optimizer, 90)": True,
    "CosineAnnealingWarmRestarts(optimizer, 10)": True,
    "PolynomialLR(optimizer, 90)": True,
    "StepLR(optimizer, 3000)": False,
    "CosineAnnealingLR(optimizer, 9000)": False,
    "CosineAnnealingWarmRestarts(optimizer, 1000)": False,
    "OneCycleLR(optimizer, 0.1, total_steps=9000)": False,
    "LambdaLR(optimizer, lambda step: min(step / 100, (100 / (step + 1)) ** 0.5))": False,
    "SequentialLR(optimizer, [LinearLR(optimizer, 1e-6, total_iters=50), StepLR(optimizer, 4000)], [50])": False,
}


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*scheduler.step")
@pytest.mark.parametrize("source", PACES)
def test_a_scheduler_for_epochs_is_told_from_one_for_steps_and_the_trial_leaves_no_trace(source):
    from ddp_extras import UserError
    from ddp_extras.schedules import check_pace

    def build():
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9)
        return eval(source, vars(lr_scheduler) | {"optimizer": optimizer})

    def course(scheduler):
        group = scheduler.optimizer.param_groups[0]
        return [(group["lr"], group["momentum"], scheduler.step()) for _ in range(200)]

    tried = build()
    if PACES[source]:
        with pytest.raises(UserError, match="--scheduler-every"):
            check_pace(tried, 90, 9000)
    else:
        check_pace(tried, 90, 9000)
        assert course(tried) == course(build())


def test_a_plateau_scheduler_gets_a_score_that_suits_its_mode(rows, tmp_path):
    source = """
        def step(model, batch):
            loss = rows.step(model, batch)["loss"]
            return {"loss": loss, "accuracy": (-loss).exp()}
        def build_scheduler(optimizer, config):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, %s, patience=0)
    """
    rows(source % '"min"').run(best_by="val/accuracy", lr=0.02).succeeded()
    log = log_rows(tmp_path / "run")
    assert log[0]["val/accuracy"] < log[1]["val/accuracy"] and log[0]["val/loss"] > log[1]["val/loss"]
    assert [row["train/lr"] for row in log] == [0.02] * 3
    assert "mode=config.best_mode" in rows(source % '"max"').run(1, out="max").failed()
    rows(source % "config.best_mode").run(1, out="max", lr=0.02).succeeded()
    assert [row["train/lr"] for row in log_rows(tmp_path / "max")] == [0.02] * 3


def test_the_start_names_the_optimizer_and_learning_rate_that_are_used(rows):
    task = rows("def build_optimizer(model, config): return torch.optim.RMSprop(model.parameters(), 0.0005)")
    output = task.run(1, lr=0.37, schedule="linear", epochs=None, max_steps=45).succeeded()
    assert "Optimizer RMSprop, learning rate 0.0005, schedule linear" in output and "rate 0.37" not in output
    assert "epoch 12  step 45" in output


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_set_epoch_is_called_also_within_other_datasets(rows, tmp_path, workers):
    task = rows(f"""{STOPS}
    from torch.utils.data import ConcatDataset, Subset
    class Window(Rows):
        def set_epoch(self, epoch):
            self.x, self.y = table(26, 10 + epoch)
    WINDOW = Window("train", 26, 0)
    def load_data(options):
        return {{"train": ConcatDataset([Subset(WINDOW, range(20)), Subset(WINDOW, range(20, 26))])}}
    """)
    run_with_a_stop(task, 6, workers=workers)
    model = task.network()
    for epoch in range(3):
        task.WINDOW.set_epoch(epoch)
        plain_in_order(task, model, epochs=1)
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_a_teacher_that_no_optimizer_holds_stays_in_evaluation_mode(rows, tmp_path):
    task = rows("""
        def build_model(options, spec):
            teacher = network(nn.BatchNorm1d(6), nn.Dropout(0.5))
            return nn.ModuleDict({"student": seeded(nn.Linear(4, 1)), "teacher": teacher.eval()})
        def build_optimizer(model, config):
            return torch.optim.SGD(model["student"].parameters(), 0.1)
        def step(model, batch):
            with torch.no_grad():
                target = model["teacher"](batch[0])
            return {"loss": (model["student"](batch[0]) - target).square()}
    """)
    task.run().succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())


@pytest.mark.parametrize("fault, least_scale", [("loss", 2**10), ("gradient", 1)])
def test_under_fp16_bad_samples_do_not_sink_the_loss_scale(rows, tmp_path, fault, least_scale):
    """The third batch of each epoch is bad. The others train as if it were not there."""
    task = rows(f"""
        def step(model, batch, context=None):
            loss = rows.step(model, batch)["loss"].float() / 100  # so that no step overflows, and the scale matters
            if context and context.split == "train" and 16 in context.samples:
                return {{"loss": loss * torch.nan if {fault == "loss"} else (0 * loss).sqrt()}}
            return {{"loss": loss}}
    """)
    task.run(1, precision="fp16", epochs=40, lr=2).succeeded()
    model = task.network()
    plain_in_order(task, model, [torch.optim.SGD(model.parameters(), 2)], epochs=40, skip=[16])
    saved = checkpoint(tmp_path / "run")
    assert saved["scaler"]["scale"] >= least_scale
    torch.testing.assert_close(saved["model"], model.state_dict(), rtol=0, atol=0.002)  # a few of fp16's last places


def test_every_validation_and_test_set_is_scored_and_any_can_pick_the_best(rows, tmp_path):
    task = rows(f"""{STOPS}
    def load_data(options):
        sizes = {{"train": 26, "val_near": 7, "val_far": 2, "test": 5, "test_far": 4}}
        return {{name: TensorDataset(*table(size, size)) for name, size in sizes.items()}}
    def metrics(outputs, context):
        return {{"rows": len(outputs["loss"]), "name": context.split}}
    """)
    assert "val_far/loss" in task.run(1, out="default").failed()
    run_with_a_stop(task, 6, best_by="val_far/loss")
    data, model, expected = task.load_data(None), task.network(), []
    for _ in range(3):
        plain_in_order(task, model, epochs=1)
        expected.append({name: task.step(model, data[name].tensors)["loss"].mean().item() for name in data})
    *epochs, test = log_rows(tmp_path / "run")
    best = min(expected, key=lambda scores: scores["val_far"])
    for name, found, wanted in [(name, epochs, expected) for name in ("val_near", "val_far")] + [
        (name, [test], [best]) for name in ("test", "test_far")
    ]:
        assert_close([row[f"{name}/loss"] for row in found], [scores[name] for scores in wanted])
        assert (found[-1][f"{name}/rows"], found[-1][f"{name}/name"]) == (len(data[name]), name)


SWEEP = """
    import json, random, signal, sys
    import numpy, torch
    sys.path.insert(0, sys.argv[1])
    import train

    def draws():
        return [random.random(), torch.rand(()).item(), numpy.random.rand()]

    def seed():
        random.seed(1), torch.manual_seed(1), numpy.random.seed(1)

    seed()
    found = {"expected": [draws() for _ in range(4)], "draws": [], "results": []}
    seed()
    handler = signal.getsignal(signal.SIGTERM)
    for flags in (["--lr", "0.1"], ["--lr", "1e30"], ["--no-such-flag"], ["--lr", "0.01"]):
        try:
            best = train.main(["--task", sys.argv[2], "--optimizer", "sgd", "--epochs", "2", "--device", "cpu", *flags])
            found["results"].append([best["val/loss"], str(best["out_dir"])])
        except Exception as error:
            found["results"].append(type(error).__name__)
        found["draws"].append(draws())
    assert signal.getsignal(signal.SIGTERM) == handler == signal.SIG_DFL
    json.dump(found, open(f"rank-{train.job.rank}.json", "w"))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sweep_outlives_a_diverging_trial_and_keeps_its_own_random_numbers(start, project, variant, tmp_path, ranks):
    (tmp_path / "sweep.py").write_text(textwrap.dedent(SWEEP))
    task = variant("import random; random.seed(0); torch.manual_seed(0)", base="rows")
    start(ranks, None, None, tmp_path / "sweep.py", args=[project, task], device=None).succeeded()
    found, *others = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(ranks))
    assert found["draws"] == found["expected"] and all(other == found for other in others)
    first, diverged, misspelt, last = found["results"]
    assert (diverged, misspelt) == ("FloatingPointError", "UserError")
    for loss, folder in (first, last):
        assert loss == min(row["val/loss"] for row in log_rows(tmp_path / folder))


def test_a_console_row_has_the_loss_first_and_every_score_within_100_columns(rows, tmp_path):
    task = rows("""
        def step(model, batch): return {"absolute_target": batch[1].abs()} | rows.step(model, batch)
        def metrics(outputs): return {f"score_number_{n}": -1.2345e-7 * n for n in range(9)} | {"text": "a  b " * 90}
    """)
    output = task.run(epochs=1).succeeded()
    lines = output[output.index("epoch 1") : output.index("Done.")].splitlines()
    assert lines[0].startswith("epoch 1  step 4  train/loss ") and max(map(len, lines)) <= 100
    scores = {name: x for name, x in log_rows(tmp_path / "run")[0].items() if re.match("val/(?!text)", name)}
    assert len(scores) == 11 and all(f"{name} {score:.4g}" in output for name, score in scores.items())
