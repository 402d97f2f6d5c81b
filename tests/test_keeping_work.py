"""A fault shows early, the work up to a checkpoint is kept, and the way on that the message gives is accepted."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from oracle import plain_in_order
from processes import assert_close, assert_same_run, checkpoint, log_rows, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

NORMED = "def build_model(options, spec): return network(nn.BatchNorm1d(6))"


def saved_step(tmp_path, out="run"):
    return checkpoint(tmp_path / out)["progress"]["step"]


def advised(output, flag):
    return re.search(rf"{flag} (\d+)", output)[1]


@pytest.mark.parametrize("fault", ["NAN", "BROKEN"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_training_sample_is_named_and_a_flag_gets_past(rows, tmp_path, fault, workers):
    task, env = rows(), {fault: "train:21"}
    output = task.run(3, env=env, workers=workers).failed()
    assert output.count("train sample 21.") == 1 and saved_step(tmp_path) == 1
    output = task.run(2, env=env, workers=workers, skip_bad_steps=advised(output, "--skip-bad-steps")).succeeded()
    assert output.count("Skipping step") == 3 and log_rows(tmp_path / "run")[1]["train/skipped"] == 1 / 4
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, skip=[16]).state_dict())


def test_skipping_has_a_bound_and_running_statistics_never_see_a_bad_step(rows, tmp_path):
    task = rows(
        NORMED + "\ndef step(model, batch): return rows.step(model, [batch[0] + 0 * batch[1][:, None], batch[1]])"
    )
    assert "not finite in step 7" in task.run(1, env={"NAN": "train:21"}, skip_bad_steps=1, checkpoint_every=1).failed()
    assert_close(checkpoint(tmp_path / "run")["model"]["1.num_batches_tracked"].item(), 5)
    task.run(1, env={"NAN": "train:21"}, skip_bad_steps=3).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, skip=[16]).state_dict())


def test_under_fp16_a_loss_that_is_not_finite_is_skipped_within_a_bound(rows, tmp_path):
    task = rows()
    task.run(env={"NAN": "train:21"}, precision="fp16").succeeded()
    assert all(row["train/skipped"] >= 1 / 4 for row in log_rows(tmp_path / "run"))
    always = rows(
        "def step(model, batch): return {'loss': rows.step(model, batch)['loss'] / (not model.training)}", "always"
    )
    assert "is not finite in step 25" in always.run(out="always", precision="fp16", epochs=20).failed()


@pytest.mark.parametrize("where", ["before_step", "backward", "optimizer", "scheduler", "metrics"])
def test_after_an_error_anywhere_the_timers_checkpoint_resumes_as_if_unbroken(rows, tmp_path, where):
    task = rows("""
        def fail(where, is_due):
            assert not (is_due and os.environ.get("BUG") == f"{RANK} {where}"), "planned"
        def before_step(model, context):
            model[0].bias.data += 0.1  # it must not be repeated
            model.step = context.step  # and not left out: no checkpoint holds this
            fail("before_step", model.step == 6)
        def step(model, batch):
            loss = rows.step(model, batch)["loss"]
            if model.training:
                loss.register_hook(lambda gradient: fail("backward", model.step == 6))
            return {"loss": loss * 0.8**model.step if model.training else loss}
        def build_optimizer(model, config):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer.register_step_pre_hook(lambda *_: fail("optimizer", model.step == 6))
            return optimizer
        def build_scheduler(optimizer, config):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: fail("scheduler", step == 7) or 1.0)
        def metrics(outputs, context): return fail("metrics", context.step == 8) or {}
    """)
    bug = f"{int(where in ('backward', 'before_step'))} {where}"
    assert "planned" in task.run(env={"BUG": bug}, checkpoint_seconds=1e-9).failed()
    assert saved_step(tmp_path) == (8 if where == "metrics" else 6)
    task.run(1).succeeded()
    expected = plain_in_order(task, before=lambda model, step: task.before_step(model, SimpleNamespace(step=step)))
    assert_close(checkpoint(tmp_path / "run")["model"], expected.state_dict())


@pytest.mark.parametrize(
    "fault, named", [("NAN", "The loss of val sample 6 is not finite"), ("BROKEN", "val sample 6.")]
)
def test_a_bad_validation_sample_stops_the_run_and_loses_nothing(rows, tmp_path, fault, named):
    task = rows()
    output = task.run(env={fault: "val:6"}, micro_batch_size=2).failed()
    assert output.count(named) == 1 and "--accept-changes" in output
    assert saved_step(tmp_path) == 4 and not (tmp_path / "run" / "best.pt").exists()
    task.run(accept_changes=True).succeeded()
    task.run(out="unbroken").succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(
    "source, settings, message",
    [
        ("", {"best_by": "val/los", "best_mode": "min"}, "val/los is not logged"),
        ("", {"best_by": "train/accuracy"}, "train/accuracy is not logged"),
        ("def metrics(outputs): return {'top': outputs['_logits'].max()}", {}, "KeyError: '_logits'"),
        ("def metrics(outputs): return {'all': outputs['loss']}", {}, "each value is one number or a text"),
        (
            "def step(model, batch): return rows.step(model, batch) if model.training else 1 / 0",
            {},
            "ZeroDivisionError",
        ),
    ],
)
def test_a_fault_in_validation_is_named_and_loses_no_step(rows, tmp_path, source, settings, message):
    assert message in rows(source).run(**settings).failed() and saved_step(tmp_path) == 4
    rows().run(1, accept_changes=True).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(rows()).state_dict())


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"lr": "inf"}, "--lr must be finite"),
        ({"lr": 3e38}, "is not finite. No checkpoint has this step"),
        ({"out": "variant.py/run"}, "Pass another --out-dir"),
    ],
)
def test_a_fault_in_the_settings_shows_before_any_checkpoint(rows, tmp_path, settings, message):
    assert message in rows().run(**settings).failed() and not list(tmp_path.glob("run/*.pt"))


def test_metrics_sees_only_whole_validations_and_its_own_files_and_events_are_left_alone(rows, tmp_path):
    task = rows("""
        from torch.utils.tensorboard import SummaryWriter
        def metrics(outputs, context):
            with (context.out_dir / "calls.txt").open("a") as file:
                print(context.step, context.epoch, len(outputs["loss"]), file=file)
            with SummaryWriter(context.out_dir / "tensorboard") as writer:
                writer.add_histogram("losses", outputs["loss"], context.step)
            return {}
    """)
    for epochs in (2, 3):
        task.run(micro_batch_size=1, epochs=epochs).succeeded()
    assert (tmp_path / "run" / "calls.txt").read_text().splitlines() == ["4 0 7", "8 1 7", "12 2 7"]
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard"), {"histograms": 0}).Reload()
    assert [event.step for event in board.Histograms("losses")] == [4, 8, 12]
    assert [event.step for event in board.Scalars("val/loss")] == [4, 8, 12]


def test_a_new_or_removed_option_resumes_and_predicts_unless_it_is_set(rows, start, tmp_path):
    def with_options(fields):
        return rows(f"from dataclasses import dataclass\n@dataclass\nclass Options:\n    {fields}\n")

    with_options("old: int = 1").run(max_steps=5).succeeded()
    task = with_options("new: float = 0.5")
    assert "val/loss" in start(1, task.path, None, "predict.py", [tmp_path / "run", "--score"]).succeeded()
    assert "new: 0.7 now, 0.5 in the checkpoint" in task.run(new=0.7).failed()
    assert "from step 5" in task.run().succeeded()


def test_one_flag_accepts_a_deliberate_change_which_takes_effect_and_is_recorded(rows, tmp_path):
    task, changes = rows(), {"lr": 0.02, "weight_decay": 0.3, "patience": 9, "schedule": "linear"}
    task.run(max_steps=5, patience=3, momentum=0.9).succeeded()
    assert "pass --accept-changes" in task.run(momentum=0.9, **changes).failed()
    assert "lr was 0.1, and is 0.02" in task.run(momentum=0.9, accept_changes=True, **changes).succeeded()
    model = task.build_model(None, None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)

    def change(model, step):
        if step >= 5:
            optimizer.param_groups[0].update(lr=0.02 * (12 - step) / 12, weight_decay=0.3)

    saved = checkpoint(tmp_path / "run")
    assert_close(saved["model"], plain_in_order(task, model, [optimizer], before=change).state_dict())
    [record] = saved["changes"]
    assert (record["step"], record["patience"]) == (5, ["3", "9"]) and not saved["settings"]["accept_changes"]
    refusal = task.run(momentum=0.9, accept_changes=True, **changes | {"batch_size": 4}).failed()
    assert "batch_size: 4 now" in refusal and "--accept-changes" not in refusal


def test_a_job_whose_folder_was_deleted_leaves_the_next_job_alone_and_saves_elsewhere(rows, tmp_path):
    task = rows("""
        def before_step(model, context):
            while "WAIT" in os.environ and context.step == 2 and not os.path.exists("go"):
                open("waiting", "w").close()
                time.sleep(0.05)
    """)
    first = task.run(env={"WAIT": 1}, log_every=1)
    wait_until((tmp_path / "waiting").exists)
    shutil.rmtree(tmp_path / "run")
    task.run(1, lr=0.01).succeeded()
    theirs = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    (tmp_path / "go").touch()
    elsewhere = re.search(r"was deleted or moved.* --out-dir (\S+)", first.failed())[1]
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()} == theirs
    task.run(out=elsewhere).succeeded()
    assert_close(checkpoint(tmp_path / elsewhere)["model"], plain_in_order(task).state_dict())


@pytest.mark.parametrize("steps", [9, 12])
def test_a_run_finishes_from_last_pt_alone(rows, tmp_path, steps):
    task = rows("def load_data(options): return rows.load_data(options) | {'test': Rows('test', 5, 3)}")
    task.run(out="whole", max_steps=steps, best_mode="max").succeeded()
    (tmp_path / "run").mkdir()
    shutil.copy(tmp_path / "whole" / "last.pt", tmp_path / "run")
    assert "test/loss" in task.run(best_mode="max").succeeded()
    assert_close(checkpoint(tmp_path / "run", "best.pt")["model"], plain_in_order(task).state_dict())


def test_a_hang_up_saves_unless_it_is_ignored_as_under_nohup(start, variant, tmp_path):
    settings = {"env": {"FAULT": "1 train 3 SIGHUP"}, "batch_size": 12, "epochs": 2}
    assert "Stopped and saved at step 3" in start(2, **settings).failed()
    assert "Done" in start(2, variant("signal.signal(signal.SIGHUP, signal.SIG_IGN)"), "nohup", **settings).succeeded()


def test_a_time_budget_shorter_than_a_validation_still_makes_progress(rows, tmp_path):
    task = rows(
        "def step(model, batch):\n    time.sleep(0 if model.training else 0.1)\n    return rows.step(model, batch)"
    )
    steps = []
    while any(task.run(1, max_hours=1e-9, epochs=2, micro_batch_size=4).wait().codes):
        steps.append(saved_step(tmp_path))
        assert len(steps) < 12, steps
    assert len(log_rows(tmp_path / "run")) == 2 and len(steps) > 1


def test_a_full_disk_stops_the_run_at_that_save_and_no_message_says_more_than_is_on_disk(rows, tmp_path):
    task = rows("""
        import resource, signal
        def build_model(options, spec):
            model = network()
            model.ballast = nn.Parameter(torch.zeros(5_000_000))
            return model
        def before_step(model, context):
            print("Step", context.step + 1, "begins", flush=True)
            if context.step == int(os.environ.get("FULL", -1)):
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    """)
    output = task.run(1, env={"FULL": 5}, keep=1).failed()
    assert f"Cannot write {tmp_path / 'run' / 'last.pt'}: File too large" in output
    assert "Step 9 begins" not in output and "saved" not in output and saved_step(tmp_path) == 4
    task.run(1).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())
    assert not (tmp_path / "run" / "best.pt").samefile(tmp_path / "run" / "last.pt")


def test_only_rank_0_writes_in_the_folder(rows, tmp_path):
    task = rows("""
        import sys
        def refuse_writing(event, arguments):
            assert event != "open" or not str(arguments[0]).endswith(".draft"), "another rank writes"
        def build_model(options, spec):
            if os.environ["RANK"] != "0":
                sys.addaudithook(refuse_writing)
            return network()
        def load_data(options): return {"train": tensors()["train"]}
    """)
    task.run(3, epochs=1).succeeded()
    assert_close(checkpoint(tmp_path / "run", "best.pt")["model"], checkpoint(tmp_path / "run")["model"])


def test_a_checkpoint_does_not_grow_with_the_log(rows, tmp_path):
    task = rows()
    for epochs in (2, 200):
        task.run(1, out=str(epochs), epochs=epochs, batch_size=26).succeeded()
    short, long = ((tmp_path / name / "last.pt").stat().st_size for name in ("2", "200"))
    assert long < short + 200 and len(log_rows(tmp_path / "200")) == 200


def test_rows_between_checkpoints_are_neither_doubled_nor_lost_by_a_kill(rows, tmp_path):
    task = rows(
        "def before_step(model, context):\n    if context.step == int(os.environ.get('KILL', -1)): os.kill(os.getpid(), 9)"
    )
    task.run(1, env={"KILL": 7}, log_every=1).failed()
    assert len(log_rows(tmp_path / "run")) == 7 and saved_step(tmp_path) == 4
    with (tmp_path / "run" / "metrics.jsonl").open("a") as log:
        log.write(json.dumps({"step": 8})[:5])  # as a kill in the middle of a write leaves it
    task.run(3, log_every=1).succeeded()
    task.run(1, out="unbroken", log_every=1).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert [("val/loss" in row) for row in log_rows(tmp_path / "run")] == [False, False, False, True] * 3
