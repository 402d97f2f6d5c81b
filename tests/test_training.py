"""Each training feature, against a plain loop or a value worked out by hand."""

import json
import math
import os
import pty
import subprocess
import sys
import termios

import pytest
import torch
import toy
from oracle import IN_ORDER, SGD, plain_in_order, plain_loop, plain_loss, plain_scores, plain_sgd, recorded_batches
from processes import TASKS, assert_close, checkpoint, log_rows
from torch.optim import lr_scheduler

BASE = {**SGD, "batch_size": 12, "epochs": 3}  # five steps an epoch


def warm_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 11)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize(
    "settings, plain",
    [
        ({"schedule": "cosine"}, {"scheduler": lambda o: lr_scheduler.CosineAnnealingLR(o, 15)}),
        ({"schedule": "cosine", "warmup_steps": 4}, {"scheduler": warm_then_cosine}),
        ({"schedule": "cosine", "max_steps": 7}, {"scheduler": lambda o: lr_scheduler.CosineAnnealingLR(o, 7)}),
        (
            {"schedule": "step", "decay_every": 1, "decay_factor": 0.5},
            {"scheduler": lambda o: lr_scheduler.StepLR(o, 5, 0.5)},
        ),
        ({"clip_norm": 0.5}, {"clip": 0.5}),
        (
            {"optimizer": "adamw", "lr": 0.01, "momentum": 0},
            {"optimizer": lambda m: torch.optim.AdamW(m.parameters(), 0.01)},
        ),
        (
            {"optimizer": "adam", "lr": 0.01, "momentum": 0},
            {"optimizer": lambda m: torch.optim.Adam(m.parameters(), 0.01, weight_decay=0.01)},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*scheduler.step")
def test_optimizers_schedules_and_clipping_match_torchs(start, tmp_path, settings, plain):
    model = plain_loop(recorded_batches(start, tmp_path, **BASE | settings), **{"optimizer": plain_sgd, **plain})
    start(2, **BASE | settings).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_the_schedule_scales_each_rate_of_the_tasks_own_optimizer(start, variant, tmp_path):
    task = variant("""
        def build_optimizer(model, config):
            groups = [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": config.hidden / 100}]
            return torch.optim.SGD(groups, config.lr)
    """)

    def optimizer(model):
        return torch.optim.SGD(
            [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": 0.08}], 0.1
        )

    settings = BASE | {"schedule": "cosine"}
    batches = recorded_batches(start, tmp_path, **settings)
    model = plain_loop(batches, optimizer, scheduler=lambda o: lr_scheduler.CosineAnnealingLR(o, 15))
    start(2, task, **settings).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_the_log_has_the_loss_gradient_norm_rate_and_speed(start, tmp_path):
    start(2, **BASE | {"batch_size": 53, "epochs": 1}).succeeded()
    model = toy.Model(toy.Options())
    loss = plain_loss(model, torch.utils.data.default_collate(list(toy.load_data(toy.Options())["train"])))
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    row = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert_close([row["train/loss"], row["train/grad_norm"], row["train/lr"]], [loss.item(), norm.item(), 0.1])
    assert row["time/samples_per_second"] > 0 and 0 < row["time/data_wait"] < 1


@pytest.mark.parametrize("precision, dtype", [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_matches_torchs_autocast_and_scaler(start, variant, tmp_path, precision, dtype):
    """With 16,000 items a step, a summed loss would overflow fp16 at every scale that the plain mean survives."""
    task = variant("""
        def load_data(options):
            x = torch.randn(8, 2000, 4, generator=torch.Generator().manual_seed(0))
            return {"train": torch.utils.data.TensorDataset(x)}
        def build_model(options, spec):
            return Model(options).rare
        def step(model, batch):
            return {"loss": 20 * (model(batch[0]).float() - 1).square().mean(2)}
    """)
    start(1, task, precision=precision, **BASE | {"batch_size": 8, "epochs": 12, "lr": 0.001}).succeeded()
    start(2, task, out="two", precision=precision, **BASE | {"batch_size": 8, "epochs": 12, "lr": 0.001}).succeeded()
    model, x = toy.Model(toy.Options()).rare, torch.randn(8, 2000, 4, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, weight_decay=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for _ in range(12):
        with torch.autocast("cpu", dtype):
            loss = 20 * (model(x).float() - 1).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    # The samples come in another order, and half-precision sums round differently.
    torch.testing.assert_close(
        checkpoint(tmp_path / "run")["model"], model.state_dict(), rtol=0, atol=torch.finfo(dtype).eps
    )
    if precision == "fp16":
        skipped = 16 - math.log2(scaler.get_scale())
        assert 0 < skipped < 12
        assert sum(row["train/skipped"] for row in log_rows(tmp_path / "run")) == skipped
        assert sum(row["train/skipped"] for row in log_rows(tmp_path / "two")) <= skipped


def test_a_compiled_step_matches_the_plain_loop_and_compiling_is_no_stall(start, variant, tmp_path):
    task = variant("""
        import functools
        def slow_backend(graph, inputs):
            if not os.path.exists("compiled") and RANK == 1:
                Path("compiled").touch()
                time.sleep(6)
            return graph
        torch.compile = functools.partial(torch.compile, backend=slow_backend)
    """)
    model = plain_loop(recorded_batches(start, tmp_path, **BASE), plain_sgd)
    start(2, task, compile=True, timeout=3, **BASE).succeeded()
    assert (tmp_path / "compiled").exists()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


@pytest.mark.parametrize(
    "settings, validated, logged",
    [
        ({"validate_every": 2}, [10, 15], [5, 10, 15]),
        ({"validate_every_steps": 4}, [4, 8, 12, 15], [4, 5, 8, 10, 12, 15]),
        ({"max_steps": 7}, [5, 7], [5, 7]),
    ],
)
def test_validation_happens_when_asked_and_at_the_end(start, tmp_path, settings, validated, logged):
    start(2, **BASE | settings).succeeded()
    rows = log_rows(tmp_path / "run")[:-1]
    assert [row["step"] for row in rows] == logged
    assert [row["step"] for row in rows if "val/loss" in row] == validated


@pytest.mark.parametrize(
    "best_by, mode, pick", [("val/accuracy", None, max), ("val/loss", "max", max), ("train/loss", None, min)]
)
def test_the_best_weights_follow_any_score_and_are_the_ones_tested(start, tmp_path, best_by, mode, pick):
    start(2, best_by=best_by, best_mode=mode, keep=99, **BASE).succeeded()
    *rows, test = log_rows(tmp_path / "run")
    best = pick(rows, key=lambda row: row[best_by])["step"]
    model = toy.Model(toy.Options())
    model.load_state_dict(checkpoint(tmp_path / "run", f"step-{best}.pt")["model"])
    assert_close(checkpoint(tmp_path / "run", "best.pt")["model"], model.state_dict())
    assert_close(test, {"step": best, **plain_scores(model, "test")})
    assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path / "run", "step-15.pt")["model"])


def test_without_validation_the_best_weights_are_the_last(start, tmp_path):
    start(2, val_samples=0, **BASE).succeeded()
    assert checkpoint(tmp_path / "run", "best.pt")["progress"]["step"] == 15


def test_metrics_see_the_whole_split_and_scores_that_are_not_finite_stay_json(start, variant, tmp_path):
    task = variant("""
        def step(model, batch):
            return toy.step(model, batch) | {"_id": batch["id"]}
        def metrics(outputs):
            return {"median": outputs["_id"].median(), "undefined": float("nan")}
    """)
    start(3, task, micro_batch_size=2, **BASE).succeeded()
    rows = log_rows(tmp_path / "run")
    assert (rows[0]["val/median"], rows[0]["val/undefined"], rows[-1]["test/median"]) == (1006, None, 2004)


def test_sample_weights_set_how_often_each_sample_is_drawn(start, variant, tmp_path):
    task = variant("def sample_weights(data): return [0] * 100 + [9] * 100 + [1] * 900")
    start(2, task, env={"RECORD": tmp_path}, samples=1100, batch_size=500, epochs=2).succeeded()
    drawn = torch.tensor([int(i) for r in (0, 1) for i in (tmp_path / f"seen-{r}.txt").read_text().split()])
    assert len(drawn) == 2200 and drawn.min() >= 100
    assert abs((drawn < 200).sum() - 1100) < 4 * math.sqrt(2200 / 4)  # half, within four standard deviations


def test_a_terminal_gets_one_bar_and_a_file_gets_plain_lines(start, project, tmp_path):
    assert "\r" not in (output := start(2, **BASE).log.read_bytes().decode() + start(2, out="b", **BASE).succeeded())
    assert output.count("epoch 3  step 15") == 1 and "it/s" not in output
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120)) if sys.version_info >= (3, 11) else subprocess.run(
        ["stty", "cols", "120", "rows", "24"], stdin=theirs
    )
    words = [sys.executable, project / "train.py", "--task", TASKS / "toy.py", "--epochs", "3"]
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, cwd=tmp_path):
        shown = b""
        while b"Done." not in shown and b"rror" not in shown:
            shown += os.read(ours, 4096)
    assert all(part in shown.decode() for part in ("0/1 [", "<", "it/s", "train/loss ", "val/loss "))


def test_one_process_needs_no_collective_since_its_device_may_have_none(rows, start, variant, tmp_path):
    model = "def build_model(options, spec): return network(nn.BatchNorm1d(6))\n"
    without = "torch.distributed.all_reduce = torch.distributed.broadcast = torch.distributed.all_gather = None\n"
    start(1, variant(model + without, base="rows", name="lone"), **IN_ORDER).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(rows(model)).state_dict())
