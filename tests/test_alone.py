"""train.py copied by itself, without ddp_extras/."""

import shutil
import signal

import pytest
import torch
from oracle import IN_ORDER, SGD, module_of, plain_in_order, plain_loop, plain_sgd, plain_val_loss, recorded_batches
from processes import EXAMPLES, TASKS, assert_close, assert_same_run, checkpoint, free_port, log_rows

BASE = {**SGD, "batch_size": 12, "micro_batch_size": 3, "epochs": 2}
COPY = "copy ddp_extras/ beside train.py"


@pytest.fixture
def alone(start, tmp_path):
    """Start a lone copy of train.py. `edit` changes its text first."""
    script = tmp_path / "alone" / "train.py"
    script.parent.mkdir()

    def alone(*arguments, edit=str, **settings):
        script.write_text(edit((EXAMPLES.parent / "train.py").read_text()))
        return start(*arguments, script=script, **settings)

    return alone


def test_three_ranks_match_the_plain_loop_across_a_stop_and_a_kill(alone, start, tmp_path):
    model = plain_loop(recorded_batches(start, tmp_path, **BASE), plain_sgd)
    stopped = alone(3, env={"FAULT": "1 train 2 SIGTERM"}, **BASE).wait()
    assert stopped.codes == [75] * 3, stopped.output
    assert alone(1, env={"FAULT": "0 train 15 SIGKILL"}, checkpoint_every=5, **BASE).wait().codes == [-signal.SIGKILL]
    assert "from step 5" in alone(2, **BASE).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    assert_close(log_rows(tmp_path / "run"), log_rows(tmp_path / "recorded"))


def test_lazy_hetero_graphs_train_as_with_the_extras(alone, start, tmp_path):
    settings = {"task": "lazy_graphs", "oddities": True, **BASE}
    assert "dead.weight" in alone(2, **settings).succeeded()
    start(1, out="with", **settings).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "with")


def test_a_run_that_began_alone_resumes_with_the_extras(alone, start, tmp_path):
    settings = {"task": "lazy_graphs", **BASE}
    alone(1, out="whole", **settings).succeeded()
    alone(1, **settings | {"epochs": 1}).succeeded()
    start(2, **settings).succeeded()
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_dataloader_a_scheduler_an_unfreezing_and_metrics_give_the_plain_loops_result(alone, variant, tmp_path):
    source = """
        from torch.utils.data import DataLoader
        def load_data(options):
            return {name: DataLoader(rows, 5, shuffle=True) for name, rows in tensors().items()}
        def build_model(options, spec):
            model = network()
            model[0].requires_grad_(False)
            return model
        def before_step(model, context):
            model[0].requires_grad_(context.step >= 5)
        def build_scheduler(optimizer, config):
            return torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
        def metrics(outputs):
            return {"rows": len(outputs["loss"])}
    """
    path = variant(source, base="rows")
    assert "--scheduler-every" in alone(1, path, **IN_ORDER).failed()
    alone(3, path, scheduler_every="step", **IN_ORDER).succeeded()
    task = module_of(TASKS / "rows.py")
    model = task.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def before(model, step):
        model[0].requires_grad_(step >= 5)
        optimizer.param_groups[0]["lr"] = 0.1 * 0.5 ** (step // 4)

    plain_in_order(task, model, [optimizer], before=before)
    assert_close(checkpoint(tmp_path / "run")["model"], model.state_dict())
    last = log_rows(tmp_path / "run")[-1]
    assert_close([last["val/loss"], last["val/rows"]], [plain_val_loss(task, model), 7.0])


@pytest.mark.parametrize(
    "source, settings",
    [
        ("", {"ema_decay": 0.9}),
        ("", {"deterministic": True}),
        ("", {"schedule": "plateau"}),
        ("def batch_loss(outputs): return outputs['loss'].mean()", {}),
        ("def sample_weights(data): return torch.ones(26)", {}),
        ("def load_data(options): return {'train': (row for row in tensors()['train'])}", {}),
        ("def load_data(options): return {'train': lambda lane, lanes, epoch: iter([])}", {}),
    ],
)
def test_what_needs_an_extra_is_refused_at_the_start(alone, variant, tmp_path, source, settings):
    output = alone(1, variant(source, base="rows"), **settings).failed()
    assert COPY in output and "Traceback" not in output
    assert not list(tmp_path.glob("run/*.pt"))


def test_a_missing_rank_and_a_stuck_one_are_named(alone, variant):
    place = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert "missing ranks: [1]" in alone(envs=[place], timeout=2).failed()
    task = variant("""
        def step(model, batch):
            time.sleep(1000 * RANK)
            return toy.step(model, batch)
    """)
    output = alone(2, task, timeout=3).failed()
    assert "error on rank 1: No progress for 3 s" in output and "time.sleep(1000 * RANK)" in output


def test_with_no_task_the_built_in_one_learns(alone, tmp_path):
    assert "--task FILE" in alone(2, task=None, lr=0.02, epochs=3).succeeded()
    assert log_rows(tmp_path / "run")[-1]["test/accuracy"] > 0.9


PLACES = ["# ---- The task", "# ---- The settings", 'if __name__ == "__main__"']


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("how", ["pasted", "imported"])
def test_a_task_inside_train_py_is_used_wherever_it_stands(alone, tmp_path, place, how):
    shutil.copy(TASKS / "rows.py", tmp_path / "alone")
    text = (TASKS / "rows.py").read_text() if how == "pasted" else "from rows import build_model, load_data, step\n"
    alone(1, task=None, edit=lambda source: source.replace(place, f"{text}\n{place}"), **IN_ORDER).succeeded()
    assert_close(checkpoint(tmp_path / "run")["model"], plain_in_order(module_of(TASKS / "rows.py")).state_dict())
