"""An epoch is not saved if last.pt is recent. No way of ending a run may suffer from that."""

import pytest
from processes import assert_same_run, checkpoint, log_rows

CLOCK = """
    import signal
    hours, real_clock = [0], time.monotonic
    time.monotonic = lambda: real_clock() / 1000 + 3600 * hours[0]  # however busy the machine is
    def build_model(options, spec): return network(nn.Dropout(0.2))
    def before_step(model, context):
        hours[0] += 0.02 * (os.environ.get("SLOW") == str(context.step) and RANK == 1)  # the clocks need not agree
        assert os.environ.get("CRASH") != str(context.step), "planned"
    def step(model, batch, context):
        if (context.split, str(context.step)) == ("val", os.environ.get("STOP")):
            os.kill(os.getpid(), signal.SIGTERM)
        return rows.step(model, batch)
"""
SETTINGS = {"epochs": 6, "micro_batch_size": 2, "lr": 0.02}  # of four steps each


def saved_steps(folder):
    return [checkpoint(folder, name)["progress"]["step"] for name in ("last.pt", "best.pt")]


@pytest.mark.parametrize(
    ("env", "settings", "last"),
    [({}, {}, 4), ({"SLOW": 9}, {}, 12), ({}, {"keep": 1}, 16), ({}, {"checkpoint_every": 5}, 15)],
    ids=["only the first", "after 30 seconds", "each with --keep", "by steps"],
)
def test_a_crash_resumes_from_the_epochs_that_were_saved_as_if_unbroken(rows, tmp_path, env, settings, last):
    task = rows(CLOCK)
    assert "planned" in task.run(env=env | {"CRASH": 18}, **SETTINGS, **settings).failed()
    assert saved_steps(tmp_path / "run") == [last, 16]  # the best weights are never left out
    task.run(1, **SETTINGS).succeeded()
    task.run(1, out="unbroken", **SETTINGS).succeeded()
    assert saved_steps(tmp_path / "run")[0] == 24
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_stop_in_the_validation_of_an_unsaved_epoch_saves_it_in_training_mode(rows, tmp_path):
    task = rows(CLOCK)
    assert "Stopped and saved at step 12" in task.run(env={"STOP": 12}, **SETTINGS).failed()
    assert checkpoint(tmp_path / "run")["in_evaluation_mode"] == [] and log_rows(tmp_path / "run")[-1]["step"] == 8
    task.run(1, **SETTINGS).succeeded()
    task.run(1, out="unbroken", **SETTINGS).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_with_no_validation_data_best_pt_follows_last_pt(rows, tmp_path):
    task = rows(CLOCK + '    def load_data(options): return {"train": Rows("train", 26, 0)}')
    assert "planned" in task.run(env={"CRASH": 19}, checkpoint_every=10, **SETTINGS).failed()
    assert saved_steps(tmp_path / "run") == [10, 12]
    task.run(**SETTINGS).succeeded()
    assert saved_steps(tmp_path / "run") == [24, 24]


def test_a_stream_that_ends_just_after_a_validation_ends_with_its_last_weights_as_the_best(rows, tmp_path):
    task = rows("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return zip(*table(48, 0))
        def load_data(options): return {"train": Stream()}
    """)
    task.run(1, epochs=1, max_steps=100, validate_every_steps=2).succeeded()
    assert saved_steps(tmp_path / "run") == [6, 6]
