"""Changing, extending and comparing runs, and moving weights into and out of them."""

import argparse
import json
import shutil
from collections import Counter
from fractions import Fraction

import compare
import numpy as np
import pytest
import torch
from oracle import plain_in_order, plain_val_loss
from processes import EXAMPLES, assert_close, checkpoint, log_rows
from rows import network
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, ExponentialLR

from ddp_extras import UserError
from ddp_extras.checkpoints import read_weights
from ddp_extras.history import loadable
from ddp_extras.weights import load_weights


# ---- What is saved loads
def test_numpys_numbers_are_saved_as_pythons_wherever_they_are():
    state = {"milestones": Counter(np.arange(2)), "nested": [{"betas": (np.float32(0.5), np.float64(0.25))}]}
    assert repr(loadable(state, "")) == repr({"milestones": Counter([0, 1]), "nested": [{"betas": (0.5, 0.25)}]})


def test_a_state_that_would_not_load_never_replaces_a_checkpoint(rows, tmp_path):
    source = """
        import numpy as np
        class Remembering(torch.optim.lr_scheduler.LRScheduler):
            def get_lr(self):
                self.history = np.ones(2){} if self.last_epoch > 5 else None
                return self.base_lrs
        def build_scheduler(optimizer, config): return Remembering(optimizer)
    """
    output = rows(source.format("")).run(1, checkpoint_every=1).failed()
    assert "the scheduler's state" in output and ".tolist()" in output
    assert checkpoint(tmp_path / "run")["progress"]["step"] == 5
    task = rows(source.format(".tolist()"))
    task.run(1).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())


# ---- Other trainers' weights
def prefixed(prefix):
    return {prefix + name: 2 * value for name, value in network().state_dict().items()}


OTHERS = {
    "DDP": prefixed("module."),
    "ImageNet example": {"epoch": 3, "best_acc1": torch.tensor(1.0), "state_dict": prefixed("module.")},
    "timm": {"args": argparse.Namespace(lr=1), "state_dict_ema": prefixed("x."), "state_dict": prefixed("")},
    "Lightning": {"state_dict": prefixed("net._orig_mod."), "optimizer_states": [{}]},
    "nested wrappers": {"model": prefixed("module.model.")},
    "any key": {"net": prefixed(""), "optimizer": {"state": {0: {"step": torch.tensor(1)}}}, "format": "pt"},
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_trainers_files_load(tmp_path, name):
    torch.save(OTHERS[name], tmp_path / "theirs.pt")
    model = network()
    load_weights(model, read_weights(tmp_path / "theirs.pt"))
    assert_close(dict(model.state_dict()), prefixed(""))


@pytest.mark.parametrize(
    "content, cause",
    [
        ({"teacher": prefixed(""), "student": prefixed("")}, "it has 2 state dicts"),
        ({"model": prefixed(""), "share": Fraction(1, 2)}, "it holds Python objects"),
        (network(), "it holds Python objects"),
        (torch.ones(2), "it has 0 state dicts"),
    ],
)
def test_a_file_with_no_plain_weights_is_named_and_not_called_damaged(tmp_path, content, cause):
    torch.save(content, tmp_path / "theirs.pt")
    with pytest.raises(UserError, match=cause) as refusal:
        read_weights(tmp_path / "theirs.pt")
    assert "damaged" not in str(refusal.value) and "torch.save(model.state_dict()" in str(refusal.value)


# ---- --save-trained-only
def test_trained_only_predicts_with_a_lazy_layer_that_no_batch_reached(rows, start, tmp_path):
    task = rows("""
        from torch_geometric.nn import Linear
        def build_model(options, spec):
            model = network()
            model[0].requires_grad_(False)
            model[1].rare = Linear(-1, 3)
            return model
    """)
    task.run(1, epochs=1, save_trained_only=True).succeeded()
    assert list(checkpoint(tmp_path / "run")["omitted"]) == ["0.weight", "0.bias"]
    output = start(1, task.path, None, "predict.py", [tmp_path / "run", "--score"]).succeeded()
    model = network()
    model[0].requires_grad_(False)
    expected = plain_val_loss(task, plain_in_order(task, model, epochs=1))
    assert_close(json.loads(output.splitlines()[-1])["val/loss"], expected)


def test_frozen_weights_that_moved_after_the_best_epoch_are_tested_as_they_were_by_the_advised_rerun(rows, tmp_path):
    task = rows("""
        def load_data(options): return rows.load_data(options) | {"test": Rows("test", 7, 1)}  # the same as val
        def build_model(options, spec):
            model = network()
            model[0].requires_grad_(False)
            return model
        def before_step(model, context): model[0].weight.data *= 0.999 if context.epoch else 1
    """)
    settings = {"save_trained_only": True, "best_mode": "max"}
    assert "run it again" in task.run(1, **settings).failed()
    task.run(1, **settings).succeeded()
    log = log_rows(tmp_path / "run")
    assert_close(log[-1]["test/loss"], log[0]["val/loss"])


# ---- Extending and changing
def test_an_extended_run_that_logs_every_step_keeps_one_row_to_rewrite(rows, tmp_path):
    task = rows()
    task.run(1, max_steps=2).succeeded()
    task.run(1, log_every=1).succeeded()
    assert [row["step"] for row in log_rows(tmp_path / "run")] == list(range(2, 13))
    assert len(checkpoint(tmp_path / "run")["progress"]["rows"]) == 1


def test_an_epoch_scheduler_is_replayed_by_epochs_when_an_older_run_is_changed_and_extended(rows, tmp_path):
    task = rows("""
        from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, ExponentialLR
        def build_scheduler(optimizer, config):
            return ChainedScheduler([ExponentialLR(optimizer, 0.9), CosineAnnealingLR(optimizer, 20)])
    """)
    task.run(1, max_steps=5).succeeded()
    older = checkpoint(tmp_path / "run")
    del older["settings"]["scheduler_every"], older["facts"]["scheduler_every"]
    torch.save(older, tmp_path / "run" / "last.pt")
    assert "scheduler_every: epoch now, step in the checkpoint" in task.run(1, scheduler_every="epoch").failed()
    assert "Accepted" not in task.run(1, max_steps=6, scheduler_every="step").succeeded()
    task.run(1, max_steps=10, scheduler_every="epoch", accept_changes=True).succeeded()
    task.run(2, epochs=4, scheduler_every="epoch").succeeded()

    optimizer, lrs = torch.optim.SGD(network().parameters(), 0.1), []
    scheduler = ChainedScheduler([ExponentialLR(optimizer, 0.9), CosineAnnealingLR(optimizer, 20)])
    for _ in range(6):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def set_lr(model, step):
        optimizer.param_groups[0]["lr"] = lrs[step if step < 6 else step // 4]

    plain_in_order(task, model, [optimizer], before=set_lr, epochs=4)
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())


def test_changed_data_resets_the_best_score_only_if_its_split_picks_the_best_and_is_tested_anew(rows, tmp_path):
    task = rows("""
        def load_data(options):
            seeds = {name: int(os.environ.get(name, 1)) for name in ("val", "val_far", "test_far")}
            return {"train": Rows("train", 26, 0)} | {name: Rows(name, 7, seed) for name, seed in seeds.items()}
    """)

    def best_step_after(epochs, **seeds):
        settings = {"best_by": "val_far/loss", "best_mode": "max", "accept_changes": True}  # the loss falls
        task.run(1, epochs=epochs, env=seeds, **settings).succeeded()
        return checkpoint(tmp_path / "run", "best.pt")["progress"]["step"]

    assert [best_step_after(1), best_step_after(2, val=2), best_step_after(3, val=2, val_far=3)] == [4, 4, 12]
    best_step_after(3, val=2, val_far=3, test_far=2)
    *_, last, test = log_rows(tmp_path / "run")
    assert_close(test["test_far/loss"], last["val/loss"])


def test_after_epochs_of_different_lengths_more_data_leaves_the_epoch_as_it_is(rows, tmp_path):
    task = rows("""
        def load_data(options): return {"train": Rows("train", int(os.environ["ROWS"]), 0)}
        def sample_order(data, epoch): return list(range(8 * (epoch + 1)))
    """)
    task.run(1, env={"ROWS": 32}, epochs=2).succeeded()
    task.run(1, env={"ROWS": 40}, epochs=4, accept_changes=True).succeeded()
    assert [(row["epoch"], row["step"]) for row in log_rows(tmp_path / "run")] == [(1, 1), (2, 3), (3, 6), (4, 10)]


def test_a_plateau_forgets_the_old_score_when_another_picks_the_best(rows, tmp_path):
    task = rows("def metrics(outputs): return {'larger_loss': 100 + outputs['loss'].mean() * 100}")
    settings = {"schedule": "plateau", "decay_every": 1, "lr": 0.01}
    task.run(1, epochs=1, **settings).succeeded()
    task.run(1, epochs=5, best_by="val/larger_loss", accept_changes=True, **settings).succeeded()
    scores = [row["val/larger_loss"] for row in log_rows(tmp_path / "run")]
    assert scores == sorted(scores, reverse=True) and {row["train/lr"] for row in log_rows(tmp_path / "run")} == {0.01}


# ---- compare.py
@pytest.fixture
def table(monkeypatch, capsys):
    assert compare.__file__ == str(EXAMPLES.parent / "compare.py")

    def table(*folders):
        monkeypatch.setattr("sys.argv", ["compare.py", *map(str, folders)])
        compare.main()
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return table


def test_folds_that_crashed_are_marked_and_left_out_of_the_mean(rows, table, tmp_path):
    task = rows("""
        from dataclasses import dataclass
        @dataclass
        class Options:
            fold: int = 0
        def load_data(options): return {"train": Rows("train", 26, 0), "val": Rows("val", 7, 1 + options.fold)}
        def before_step(model, context): assert context.step != int(os.environ.get("CRASH", -1))
    """)
    for fold, crash in enumerate([-1, -1, 7, 1]):  # in the last epoch, and before the first row
        settings = {"fold": fold, "epochs": 2, "log_every": 2, "micro_batch_size": 8 - fold}
        assert any(task.run(1, out=f"runs/{fold}", env={"CRASH": crash}, **settings).wait().codes) == (crash > 0)
    best = [min(row.get("val/loss", 9) for row in log_rows(tmp_path / f"runs/{fold}")) for fold in range(3)]
    assert table(tmp_path / "runs") == [
        ["runs", "val/loss"],
        ["2", f"{np.mean(best[:2]):.4g}", "±", f"{np.std(best[:2], ddof=1):.2g}"],
        ["1", f"{best[2]:.4g}", "unfinished:", str(tmp_path / "runs/2")],
        ["1", "-", "unfinished:", str(tmp_path / "runs/3")],
    ]
    shutil.copytree(tmp_path / "runs/0", tmp_path / "runs/4")
    config = tmp_path / "runs/4/config.yaml"
    config.write_text(config.read_text().replace("micro_batch_size: 8", "micro_batch_size: 2"))
    assert [line[0] for line in table(tmp_path / "runs/0", tmp_path / "runs/4")] == ["micro_batch_size", "8", "2"]


def test_early_stopping_and_max_steps_finish_a_run_and_every_split_is_shown(table, tmp_path):
    for seed, (epochs, losses) in enumerate([(9, [1.0, 2.0, 3.0]), (4, [9.0, 8.0, 7.0, 3.0]), (9, [5.0, 6.0])]):
        settings = {"seed": seed, "epochs": epochs, "max_steps": 40, "patience": 2}
        log = [{"epoch": n, "step": 10 * n, "val_far/loss": loss} for n, loss in enumerate(losses, 1)]
        log += [{"step": 10, "test_far/loss": 0.5}] if seed == 0 else []
        folder = tmp_path / str(seed)
        folder.mkdir()
        (folder / "config.yaml").write_text(json.dumps(settings | {"best_by": "val_far/loss", "best_mode": "min"}))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in log))
    assert table(tmp_path) == [
        ["runs", "val_far/loss", "test_far/loss"],
        ["2", "2", "±", "1.4", "0.5", "(of", "1)"],
        ["1", "5", "-", "unfinished:", str(tmp_path / "2")],
    ]
