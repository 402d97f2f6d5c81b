"""No state is without an end, and slow work is told from a frozen rank."""

import os
import re
import signal
import subprocess
import time

import pytest
from oracle import IN_ORDER, plain_in_order
from processes import TORCHRUN, assert_close, flags, log_rows, wait_until
from torchmetrics.functional import r2_score

from ddp_extras.lifeline import process_state


def test_torchmetrics_in_metrics_sees_one_process(rows, tmp_path):
    task = rows("""
        from torchmetrics import R2Score, SumMetric
        def step(model, batch): return rows.step(model, batch) | {"_out": model(batch[0])[:, 0], "_y": batch[1]}
        def metrics(outputs):
            score, total = R2Score(), SumMetric()
            score.update(outputs["_out"], outputs["_y"])
            total.update(torch.ones_like(outputs["_y"]))
            return {"r2": score.compute(), "total": total.compute()}
    """)
    task.run(timeout=10).succeeded()
    x, y = task.table(7, 1)
    row = log_rows(tmp_path / "run")[-1]
    assert_close([row["val/r2"], row["val/total"]], [r2_score(plain_in_order(task)(x)[:, 0], y).item(), 7.0])


def test_a_pool_in_metrics_can_be_ended_by_its_owner(rows):
    task = rows("""
        import multiprocessing
        def metrics(outputs):
            with multiprocessing.get_context("fork").Pool(3) as pool:
                pool.apply_async(time.sleep, [600])
                return {"total": sum(pool.map(abs, [-1, -2]))}
    """)
    assert "val/total 3" in task.run().succeeded()


@pytest.mark.parametrize("output", ["full", "closed", "unread"])
def test_a_stuck_job_ends_although_it_cannot_print(project, rows, tmp_path, output):
    task = rows(f"""
        def before_step(model, context):
            if context.step == 2:
                unread, pipe = os.pipe()
                target = os.open("/dev/full", os.O_WRONLY) if {output == "full"} else pipe
                if {output == "closed"}:
                    os.close(unread)
                if {output == "unread"}:
                    os.write(pipe, bytes(65536))
                os.dup2(target, 1), os.dup2(target, 2)
        def step(model, batch, context):
            time.sleep(600 if (RANK, context.step) == (0, 2) else 0)
            return rows.step(model, batch)
    """)
    assert task.run(timeout=1).wait(30).codes == [1, 1]


@pytest.mark.parametrize("where", ["os.fsync = freeze", "def metrics(outputs): freeze()"], ids=["saving", "metrics"])
def test_rank_zero_frozen_in_slow_work_is_named_within_the_time_out(variant, start, where):
    task = variant(f"def freeze(*_): time.sleep(0.5), os.kill(os.getpid(), signal.SIGSTOP)\n{where}")
    job = start(2, task, timeout=3)
    job.processes[1].join(25)  # ten time-outs, for which a rank may be silent, are longer
    assert (
        not job.processes[1].is_alive()
        and "No progress for 3 s" in job.output
        and "rank 0's host: no answer" in job.output
    )


def test_a_rank_frozen_in_slow_work_is_named_though_the_store_answers(variant, start):
    task = variant(
        "def build_model(options, spec):\n    if RANK: time.sleep(0.5), os.kill(os.getpid(), signal.SIGSTOP)\n    return Model(options)"
    )
    job = start(2, task, timeout=3)
    job.processes[0].join(25)
    assert not job.processes[0].is_alive() and "rank 1: no answer" in job.output


def test_loading_and_metrics_have_no_deadline_and_say_where_they_stand(rows):
    """Reading from a slow disk takes no processor time, and lasts longer here than a silent rank may."""
    task = rows("""
        def load_data(options):
            for _ in range(110 * (RANK == 0)):
                with open("/dev/zero", "rb") as file: file.read(1000), time.sleep(0.1)
            return tensors()
        def metrics(outputs): return time.sleep(2) or {}
    """)
    output = task.run(timeout=1, epochs=1).succeeded()
    assert "Done" in output and 1 < len(re.findall(r"rank 0 is still at .*variant.py:\d+ in load_data", output)) < 6
    assert re.search(r"rank 0 is still at .*variant.py:11 in metrics", output)


def test_ranks_that_all_wait_for_another_end_though_there_is_no_deadline(rows):
    task = rows("""
        def build_model(options, spec):
            torch.distributed.recv(torch.ones(1), 1 - RANK, torch.distributed.new_group())
    """)
    output = task.run(timeout=0.5).failed()
    assert output.count("No progress for 5 s") == 1
    assert re.search(r"rank 0, 1: .*waiting for other ranks at .*variant.py:8 in build_model", output)


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_deadline_passes_while_one_rank_compiles_or_sits_in_pdb(rows, ranks):
    task = rows("""
        import pdb
        def slow_backend(graph, inputs): return time.sleep(4) or graph
        compiled = torch.compile(lambda x: x + 1, backend=slow_backend)
        class Keyboard:
            def readline(self): return time.sleep(4) or "continue"
        def before_step(model, context):
            if (RANK, context.step) == (0, 1):
                compiled(torch.ones(1))
            if (RANK, context.step) == (0, 2):
                pdb.Pdb(stdin=Keyboard(), stdout=sys.stdout, nosigint=True).set_trace()
                pass
    """)
    output = task.run(ranks, timeout=2, epochs=1).succeeded()
    assert "(Pdb)" in output and "Done" in output


def test_a_job_with_batch_loss_and_workers_exits_as_soon_as_it_is_done(start, tmp_path):
    (tmp_path / "whole_batch.py").write_text("""
import torch
def load_data(options): return {name: list(torch.randn(128, 4)) for name in ("train", "val", "test")}
def build_model(options, spec): return torch.nn.Linear(4, 1)
def step(model, batch): return {"_out": model(batch)}
def batch_loss(outputs): return outputs["_out"].var()
""")
    job = start(2, tmp_path / "whole_batch.py", epochs=1, workers=2)
    wait_until(lambda: "Done" in job.output or not job.processes[0].is_alive())
    assert job.wait(5).codes == [0, 0], job.output


def test_workers_go_when_their_rank_is_killed(rows, tmp_path):
    task = rows("""
        class Wordy(Rows):
            def __getitem__(self, index):
                open(f"worker-{os.getpid()}", "w").close()
                return (*super().__getitem__(index), "long" * 50_000)
        def load_data(options): return {"train": Wordy("train", 260, 0)}
        def before_step(model, context):
            if context.step == 3:
                time.sleep(0.5), os.kill(os.getpid(), 9)
    """)
    task.run(1, workers=2).failed()
    workers = [path.name.split("-")[1] for path in tmp_path.glob("worker-*")]
    assert len(workers) >= 2
    wait_until(lambda: all(process_state(pid) in ("", "Z") for pid in workers), timeout=10)


def test_batches_of_more_tensors_than_files_may_be_open_train_and_the_limit_is_named(rows, tmp_path):
    task = rows("""
        import resource
        def prepare_data(options): pass
        def build_collate(options, data, split):
            if options: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            return lambda samples: [*torch.utils.data.default_collate(samples), [torch.zeros(1) for _ in range(300)]]
    """)
    assert "open-file limit" in task.run(workers=2, timeout=10).succeeded()
    assert len(log_rows(tmp_path / "run")) == 3


def test_rank_zero_may_hold_over_a_thousand_open_files(rows):
    task = rows("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        FILES = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100 * ("RANK" in os.environ))]
        def before_step(model, context):
            if (RANK, context.step) == (1, 5): raise KeyError("told through the listeners")
    """)
    output = task.run().failed()
    assert "error on rank 1" in output and "Rank 0 stops; the output of rank 1" in output


def test_a_job_goes_on_while_torchrun_is_suspended(project, rows, tmp_path):
    task = rows("def before_step(model, context): time.sleep(0.5)")
    words = flags(task=task.path, out_dir=tmp_path / "run", timeout=2, device="cpu", **IN_ORDER)
    with (tmp_path / "log").open("w") as log:
        agent = subprocess.Popen(
            [*TORCHRUN, "--nproc-per-node=2", project / "train.py", *words], stdout=log, stderr=log
        )
    try:
        wait_until((tmp_path / "run" / "last.pt").exists)
        os.kill(agent.pid, signal.SIGSTOP)  # what Ctrl-Z does: the ranks have sessions of their own
        time.sleep(10)
        os.kill(agent.pid, signal.SIGCONT)
        assert agent.wait(60) == 0, (tmp_path / "log").read_text()
    finally:
        agent.kill()
    assert len(log_rows(tmp_path / "run")) == 3
