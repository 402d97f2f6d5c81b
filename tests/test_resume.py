"""A stopped run continues as if it had never stopped."""

import shutil
import signal
import zipfile

import pytest
import torch
import toy
from oracle import SGD, plain_in_order, plain_val_loss
from processes import (
    TORCHRUN,
    assert_close,
    assert_same_run,
    checkpoint,
    command,
    flags,
    log_rows,
    rank_envs,
    wait_until,
)
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from ddp_extras.weights import checksum

# Five steps an epoch, with three micro-batches each but two in the last.
NOISY = {
    **SGD,
    "schedule": "cosine",
    "batch_size": 12,
    "micro_batch_size": 4,
    "epochs": 3,
    "dropout": 0.3,
    "augment": True,
}


@pytest.fixture(scope="module")
def kept_run(tmp_path_factory):
    return tmp_path_factory.mktemp("kept") / "run"


@pytest.fixture
def unbroken(start, kept_run, tmp_path):
    """A copy of one run, which only the first test trains."""
    if not kept_run.exists():
        start(1, out=kept_run, **NOISY).succeeded()
    return shutil.copytree(kept_run, tmp_path / "unbroken")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_one_rank_saves_and_resuming_on_other_world_sizes_matches(start, unbroken, tmp_path, name):
    job = start(2, env={"FAULT": f"1 train 7 {name}"}, workers=1, **NOISY)
    assert job.failed().count("To resume") == 1 and job.codes == [75, 75]
    assert checkpoint(tmp_path / "run")["progress"]["step"] == 7  # the middle of the second epoch
    start(3, env={"FAULT": f"2 train 3 {name}"}, **NOISY).failed()
    assert checkpoint(tmp_path / "run")["progress"]["step"] == 11
    start(1, **NOISY).succeeded()
    assert_same_run(tmp_path / "run", unbroken)


def test_a_killed_run_resumes_on_other_world_sizes_with_no_doubled_points(start, unbroken, tmp_path):
    start(2, env={"FAULT": "1 train 8 SIGKILL"}, checkpoint_every=3, **NOISY).failed()
    assert checkpoint(tmp_path / "run")["progress"]["step"] == 6
    start(3, env={"FAULT": "0 train 5 SIGKILL"}, checkpoint_every=3, **NOISY).failed()
    assert checkpoint(tmp_path / "run")["progress"]["step"] == 10
    start(1, **NOISY).succeeded()
    assert_same_run(tmp_path / "run", unbroken)
    events = [
        event for file in (tmp_path / "run" / "tensorboard").iterdir() for event in EventFileLoader(str(file)).Load()
    ]
    points = [(e.step, v.tensor.float_val[0]) for e in events for v in e.summary.value if v.tag == "val/loss"]
    assert_close(points, [(row["step"], row["val/loss"]) for row in log_rows(unbroken)[:-1]])


@pytest.mark.parametrize(
    "fault, rows",
    [
        ("1 train 5 SIGTERM", 0),
        ("1 eval 2 SIGTERM", 1),
        ("0 eval 3 SIGKILL", 1),
        ("1 eval 4 SIGTERM", 3),
        ("1 eval 4 SIGKILL", 3),
    ],
    ids=["before validation", "in validation", "killed in validation", "in the test", "killed in the test"],
)
def test_stopping_around_validation_repeats_and_loses_no_row(start, unbroken, tmp_path, fault, rows):
    start(2, env={"FAULT": fault}, **NOISY).failed()
    assert len(log_rows(tmp_path / "run")) == rows if rows else not (tmp_path / "run" / "metrics.jsonl").exists()
    start(3, **NOISY).succeeded()
    assert_same_run(tmp_path / "run", unbroken)


def test_the_time_budget_saves_and_stops(start, unbroken, tmp_path):
    assert "Stopped and saved" in start(2, max_hours=1e-9, **NOISY).failed()
    assert checkpoint(tmp_path / "run")["progress"]["step"] < 15
    start(2, max_hours=1, **NOISY).succeeded()
    assert_same_run(tmp_path / "run", unbroken)


def test_a_second_ctrl_c_quits_at_once(start, variant, tmp_path):
    job = start(1, variant("def step(model, batch): Path('stuck').touch(); time.sleep(600)"))
    wait_until((tmp_path / "stuck").exists)
    job.signal(signal.SIGINT)
    job.processes[0].join(1)
    assert job.processes[0].is_alive()
    job.signal(signal.SIGINT)
    assert job.wait(10).codes == [-signal.SIGINT]


def test_only_rank_zero_needs_to_see_the_folder(start, unbroken, tmp_path):
    def on_separate_disks(**env):
        envs = [{**env, "CWD": tmp_path / f"disk{rank}"} for rank, env in enumerate(rank_envs(2, **env))]
        return start(envs=envs, out=None, args=["--out-dir", "run"], **NOISY)

    for rank in (0, 1):
        (tmp_path / f"disk{rank}").mkdir()
    on_separate_disks(FAULT="1 train 7 SIGTERM").failed()
    on_separate_disks().succeeded()
    assert_same_run(tmp_path / "disk0" / "run", unbroken)
    assert not any((tmp_path / "disk1").iterdir())


def test_torchruns_restart_finds_the_same_folder(project, variant, unbroken, tmp_path):
    task = variant("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.environ["FAULT"] = "0 train 16 SIGKILL"  # in step 9
    """)
    script = [project / "train.py", *flags(task=task, device="cpu", **NOISY)]
    output = command(*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *script, cwd=tmp_path).stdout
    assert "from step 5" in output
    [folder] = (tmp_path / "runs").iterdir()
    assert_same_run(folder, unbroken)


def test_each_launch_without_out_dir_gets_a_new_folder_unless_slurm_requeued_it(start, tmp_path):
    for _ in range(2):
        start(out=None, env={"SLURM_JOB_ID": 7, "FAULT": "0 train 3 SIGTERM"}, **NOISY).failed()
    assert len(list((tmp_path / "runs").iterdir())) == 2
    assert "from step 1" in start(out=None, env={"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}, **NOISY).succeeded()
    assert "from step 0" in start(out=None, env={"SLURM_JOB_ID": 8, "SLURM_RESTART_COUNT": 1}, **NOISY).succeeded()


def test_the_runs_own_config_resumes_it(start, variant, unbroken, tmp_path):
    task = variant("@dataclass\nclass Options(toy.Options):\n    whole_number: float = 1")
    start(2, task, env={"FAULT": "1 train 7 SIGTERM"}, **NOISY).failed()
    start(3, task=None, out=None, config=tmp_path / "run" / "config.yaml").succeeded()
    assert_same_run(tmp_path / "run", unbroken)


def test_a_default_micro_batch_size_is_kept_unless_ranks_would_idle(start, tmp_path):
    def size_after(ranks, step):
        output = start(ranks, env={"FAULT": f"0 train {step} SIGTERM"}, **NOISY | {"micro_batch_size": None}).failed()
        return checkpoint(tmp_path / "run")["settings"]["micro_batch_size"], "micro-batch size goes" in output

    assert [size_after(2, 2), size_after(1, 2), size_after(3, 2), size_after(2, 2)] == [
        (6, False),
        (6, False),
        (4, True),
        (4, False),
    ]


def test_changes_that_alter_the_result_are_refused_and_shown(start, variant, tmp_path):
    start(2, env={"FAULT": "1 train 7 SIGTERM"}, **NOISY).failed()
    before = files(tmp_path / "run")
    other_data = variant(
        """
        def load_data(options):
            data = toy.load_data(options)
            data["val"].x[3, 2, 1] += 0.01
            return data
    """,
        name="other_data",
    )
    other_model = variant("def build_model(options, spec): return Model(Options(hidden=9))", name="other_model")
    for changes, shown in [
        ({"lr": 0.2}, "lr: 0.2 now, 0.1 in the checkpoint"),
        ({"dropout": 0.1}, "dropout: 0.1 now, 0.3 in the checkpoint"),
        ({"epochs": 2}, "is to last 15 steps, not 10"),
        ({"task": other_data}, "val data[0]['x']"),
        ({"task": other_model}, "body.0.weight [9, 4] now, body.0.weight [8, 4] in the checkpoint"),
    ]:
        assert start(2, **NOISY | changes).failed().count(shown) == 1
    assert files(tmp_path / "run") == before


def test_rounding_in_the_data_is_no_change(start, variant):
    start(1, env={"FAULT": "0 train 7 SIGTERM"}, **NOISY).failed()
    task = variant("""
        def load_data(options):
            data = toy.load_data(options)
            data["train"].x = data["train"].x / 3 * 3.0000002
            return data
    """)
    assert "from step 3" in start(1, task, **NOISY).succeeded()


@pytest.mark.parametrize("short", [{"epochs": 2}, {"max_steps": 7}])
def test_a_finished_run_does_nothing_and_an_extended_one_reads_like_a_longer_one(start, tmp_path, short):
    constant = NOISY | {"schedule": "constant"}
    start(2, **constant | short).succeeded()
    before = files(tmp_path / "run")
    assert "is finished" in start(1, **constant | short).succeeded()
    assert files(tmp_path / "run") == before
    assert "jumps" not in start(3, **constant).succeeded()
    start(1, out="long", **constant).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "long")


def test_extending_a_cosine_run_announces_the_jump(start):
    start(**NOISY).succeeded()
    assert "the learning rate jumps from 0 to 0.05" in start(**NOISY | {"epochs": 6}).succeeded()


def test_a_second_job_on_a_live_folder_is_refused(start, variant, tmp_path):
    task = variant("""
        def step(model, batch):
            while os.path.exists("run/last.pt") and not os.path.exists("go"):
                time.sleep(0.05)
            return toy.step(model, batch)
    """)
    first = start(1, task, **NOISY)
    wait_until((tmp_path / "run" / "last.pt").exists)
    assert "Another job is running" in start(2, **NOISY).failed()
    (tmp_path / "go").touch()
    first.succeeded()


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        weights = archive.read(next(name for name in archive.namelist() if name.endswith("data/0")))
    return path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:])


@pytest.mark.parametrize("damage", [lambda path: path.read_bytes()[:3000], lambda path: b"", flip_a_weight])
def test_a_damaged_checkpoint_is_named_and_kept(start, unbroken, damage):
    (unbroken / "last.pt").write_bytes(damage(unbroken / "last.pt"))
    before = files(unbroken)
    assert f"{unbroken / 'last.pt'} is missing, damaged" in start(2, out="unbroken", **NOISY).failed()
    assert files(unbroken) == before


def test_a_checkpoint_with_code_in_it_or_from_the_future_is_refused(start, unbroken):
    saved = checkpoint(unbroken)
    torch.save(saved | {"format": 4}, unbroken / "last.pt")
    assert "has format 4" in start(out="unbroken", **NOISY).failed()
    torch.save(saved | {"extra": toy.Options()}, unbroken / "last.pt")
    assert "not from train.py" in start(out="unbroken", **NOISY).failed()


@pytest.mark.parametrize("name", ["config.yaml", "best.pt", "metrics.jsonl", "step-3.pt"])
def test_a_fresh_start_overwrites_nothing(start, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("mine")
    assert f"would overwrite {name}" in start().failed()
    assert files(tmp_path / "run") == {name: b"mine"}


@pytest.mark.parametrize(
    "trouble, message",
    [("os.kill(os.getpid(), 9)", "rank 0"), ("raise OSError(28, os.strerror(28))", "No space left on device")],
    ids=["killed", "disk full"],
)
def test_trouble_while_saving_leaves_the_previous_checkpoint(start, variant, unbroken, tmp_path, trouble, message):
    task = variant(f"""
        sync = os.fsync
        def fsync(descriptor):
            if CALLS[True] > 11:
                os.ftruncate(descriptor, 100)
                {trouble}
            sync(descriptor)
        os.fsync = fsync
    """)
    output = start(2, task, **NOISY).failed()
    assert message in output and "is saved" not in output
    assert "No space" not in message or not list((tmp_path / "run").glob(".*.draft"))
    assert checkpoint(tmp_path / "run")["progress"]["step"] == 5
    start(2, **NOISY).succeeded()
    assert_same_run(tmp_path / "run", unbroken)


def test_the_newest_checkpoints_by_number_are_kept_each_as_a_file_of_its_own(start, unbroken, tmp_path):
    run = tmp_path / "run"
    start(env={"FAULT": "0 train 29 SIGKILL"}, checkpoint_every=1, keep=2, **NOISY).failed()
    assert sorted(path.name for path in run.glob("step-*")) == ["step-10.pt", "step-9.pt"]
    before = files(run)
    shutil.copyfile(run / "step-9.pt", run / "last.pt")  # as cp does, it writes into the file
    assert files(run) == before | {"last.pt": before["step-9.pt"]}
    assert "from step 9" in start(**NOISY).succeeded()
    assert_same_run(run, unbroken)


def test_early_stopping_is_one_decision_and_its_patience_survives_a_resume(start, tmp_path):
    worsening = NOISY | {"epochs": 20, "patience": 3, "best_mode": "max"}  # the loss falls, so epoch 1 stays best
    start(2, env={"FAULT": "1 train 17 SIGTERM"}, **worsening).failed()
    start(3, **worsening).succeeded()
    assert [row["step"] for row in log_rows(tmp_path / "run")] == [5, 10, 15, 20, 5]
    assert "stopped early" in start(1, **worsening).succeeded()


@pytest.mark.parametrize(
    "poison, named",
    [
        ("* float('nan')", "The loss on rank 1 is not finite in step 7"),
        ("+ (0 * model.head.bias[0]).sqrt()", "The gradient is not finite in step 7"),
    ],
)
def test_a_value_that_is_not_finite_stops_all_ranks_and_leaves_good_weights(start, variant, tmp_path, poison, named):
    task = variant(f"""
        def step(model, batch, context):
            outputs = toy.step(model, batch, context)
            return outputs | {{"loss": outputs["loss"] {poison}}} if (RANK, CALLS[True]) == (1, 7) else outputs
    """)
    assert start(2, task, checkpoint_every=1, **NOISY).failed().count(named) == 1
    saved = checkpoint(tmp_path / "run")
    assert saved["progress"]["step"] == 6 and all(weights.isfinite().all() for weights in saved["model"].values())


@pytest.mark.parametrize("task", ["toy", "lazy_graphs"])
def test_init_from_starts_a_new_run_from_trained_weights(start, tmp_path, task):
    start(1, task, out="trained", epochs=1).succeeded()
    output = start(2, task, init_from=tmp_path / "trained" / "last.pt", lr=0, epochs=1, seed=5).succeeded()
    assert "from step 0" in output
    assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path / "trained")["model"])


def test_init_from_a_different_model_names_the_tensor(start, unbroken):
    assert "size mismatch for body.0.weight" in start(init_from=unbroken / "best.pt", hidden=9).failed()


def test_a_compiled_model_is_saved_with_plain_names_and_other_trainers_weights_load(rows, tmp_path):
    task = rows("def build_model(options, spec): return torch.compile(network(), backend='eager')", "compiled")
    task.run(1, epochs=1).succeeded()
    plain = rows()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(plain, epochs=1).state_dict())
    plain.run(1, epochs=2).succeeded()
    task.run(1).succeeded()
    trained = plain_in_order(plain).state_dict()
    assert_close(checkpoint(tmp_path / "run")["model"], trained)
    theirs = {"epoch": 3, "state_dict": {f"module._orig_mod.{name}": value for name, value in trained.items()}}
    torch.save(theirs, tmp_path / "theirs.pt")
    plain.run(1, out="new", init_from=tmp_path / "theirs.pt", lr=0, epochs=1).succeeded()
    assert_close(checkpoint(tmp_path / "new")["model"], trained)


def test_an_optimizer_whose_parameters_come_in_another_order_is_refused(rows):
    task = rows("""
        def build_optimizer(model, config):
            return torch.optim.SGD(list(model.parameters())[:: int(os.environ.get("ORDER", 1))], 0.1, 0.9)
    """)
    task.run(1, epochs=1).succeeded()
    output = task.run(1, env={"ORDER": -1}, accept_changes=True).failed()
    assert "2.bias [1] now, 0.weight [6, 4] in the checkpoint" in output and "not from sets" in output


def test_a_learning_rate_from_numpy_is_saved_as_a_plain_number(rows, tmp_path):
    task = rows("""
        import numpy as np
        def build_scheduler(optimizer, config):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0 if step < 3 else np.float64(1))
    """)
    task.run(1, epochs=2).succeeded()
    task.run(1).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task).state_dict())


def test_extending_a_run_again_and_again_uses_up_no_patience_and_lowers_no_learning_rate(rows, tmp_path):
    task = rows()
    settings = {"epochs": 9, "best_mode": "max", "patience": 3, "schedule": "plateau", "decay_every": 1}
    for steps in (6, 7, 30):
        task.run(1, max_steps=steps, **settings).succeeded()
        assert checkpoint(tmp_path / "run", "best.pt")["progress"]["step"] == (steps if steps < 30 else 4)
    task.run(1, out="unbroken", max_steps=30, **settings).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert files(tmp_path / "run").keys() == files(tmp_path / "unbroken").keys()


def test_with_more_data_the_epochs_and_the_schedule_end_together(rows, tmp_path):
    task = rows("def load_data(options): return {'train': Rows('train', int(os.environ['ROWS']), 0)}")
    task.run(1, env={"ROWS": 26}, schedule="linear", max_steps=8).succeeded()
    task.run(1, env={"ROWS": 50}, schedule="linear", accept_changes=True).succeeded()
    last = log_rows(tmp_path / "run")[-1]
    assert (last["epoch"], last["step"]) == (3, 21)
    assert_close(last["train/lr"], 0.1 / 21)
    assert "has 3 steps, but 21 are done" in task.run(1, env={"ROWS": 8}, accept_changes=True).failed()


def test_an_average_that_begins_on_a_resume_starts_from_the_trained_weights(rows, tmp_path):
    task = rows()
    task.run(1, env={"BROKEN": "val:6"}, epochs=1).failed()
    task.run(1, ema_decay=0.9, accept_changes=True).succeeded()
    assert_close(log_rows(tmp_path / "run")[0]["val/loss"], plain_val_loss(task, plain_in_order(task, epochs=1)))
    task.run(1, epochs=4, accept_changes=True).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(task, epochs=4).state_dict())


def test_weights_that_were_left_out_before_they_were_unfrozen_are_tested_as_they_were(rows, tmp_path):
    task = rows("""
        def load_data(options): return rows.load_data(options) | {"test": Rows("test", 7, 1)}  # the same as val
        def build_model(options, spec):
            model = network()
            model[0].requires_grad_(False)
            return model
        def before_step(model, context): model[0].requires_grad_(context.epoch >= 1)
    """)
    for epochs in (2, 3):
        task.run(epochs=epochs, save_trained_only=True, best_mode="max").succeeded()
        log = log_rows(tmp_path / "run")
        assert list(checkpoint(tmp_path / "run", "best.pt")["model"]) == ["2.weight", "2.bias"]
        assert_close(log[-1]["test/loss"], log[0]["val/loss"])


def test_the_checksum_of_a_frozen_weight_does_not_depend_on_the_order_of_its_sums():
    weight = 0.02 * torch.randn(3072, 768, generator=torch.Generator().manual_seed(0))
    exact = [weight.numpy().astype("float64").sum(), (weight.numpy().astype("float64") ** 2).sum() ** 0.5]
    assert checksum(weight) == pytest.approx(exact, rel=1e-9)


@pytest.mark.parametrize("changed", ["sample_weights", "rows"])
def test_one_changed_weight_or_label_among_many_is_refused_on_resuming(rows, changed):
    task = rows("""
        def load_data(options):
            x, y = table(500, 0)
            y[7] += os.environ.get("CHANGED") == "rows"
            return {"train": TensorDataset(x, y)}
        def sample_weights(data):
            return 1 + (torch.arange(500) == 7) * (os.environ.get("CHANGED") == "sample_weights")
    """)
    task.run(1, shuffle=True, epochs=1).succeeded()
    assert f"data['train']['{changed}']" in task.run(1, shuffle=True, epochs=2, env={"CHANGED": changed}).failed()
