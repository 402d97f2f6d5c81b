"""Any launcher works, and every failure ends soon, non-zero, with its cause."""

import os
import re
import signal
import socket
import sys
from types import SimpleNamespace

import pytest
from oracle import SGD
from processes import TASKS, TORCHRUN, assert_same_run, command, flags, free_port, rank_envs, wait_until

from ddp_extras.lifeline import Lifeline
from train import read_launcher

BASE = {**SGD, "batch_size": 12, "micro_batch_size": 4, "epochs": 2, "dropout": 0.2}
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = SBATCH | {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "gpu-[007-009,012],x"}
TORCH = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "head", "MASTER_PORT": "1"}
MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    "env, expected",
    [
        ({}, (0, 1, "127.0.0.1")),
        (SBATCH, (0, 1, "127.0.0.1")),
        (SRUN, (3, 4, "gpu-007")),
        (SRUN | {"SLURM_STEP_NODELIST": "solo"}, (3, 4, "127.0.0.1")),
        (SRUN | {"MASTER_ADDR": "chosen", "WORLD_SIZE": "4"}, (3, 4, "chosen")),
        (SRUN | TORCH, (5, 8, "head")),
        (SRUN | MPI, (1, 2, "127.0.0.1")),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MASTER_ADDR": "head"}, (1, 2, "head")),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}, (0, 1, "127.0.0.1")),
        (TORCH | {"MASTER_ADDR": "localhost"}, (5, 8, "127.0.0.1")),
    ],
)
def test_each_launchers_variables_give_the_rank_size_and_address(env, expected):
    assert read_launcher(env)[:3] == expected


def test_mpirun_in_an_allocation_derives_one_port_though_only_remote_ranks_have_a_step():
    shared = MPI | {
        "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
        "MASTER_ADDR": "head",
        "SLURM_JOB_ID": "7",
        "PMIX_NAMESPACE": "job",
    }
    assert read_launcher(shared | {"OMPI_COMM_WORLD_RANK": "0"})[3] == read_launcher(shared | {"SLURM_STEP_ID": "0"})[3]


def test_a_thousand_ranks_ask_the_store_no_more_often_than_twenty():
    lifelines = [Lifeline(SimpleNamespace(size=size, timeout=300), "", 0, None) for size in (20, 1000)]
    assert [lifeline.job.size / lifeline.period for lifeline in lifelines] == [100, 100]


def test_only_rank_zero_reads_the_roll_while_it_waits(start, variant):
    task = variant("""
        loads, reads = __import__("json").loads, []
        __import__("json").loads = lambda text, **more: reads.append(b"127.0.0.1" in text if type(text) is bytes else 0) or loads(text, **more)
        time.sleep(2 * (RANK == 2))
        def before_step(model, context):
            assert RANK == 0 or sum(reads) == 3, reads
    """)
    assert "Done" in start(3, task, epochs=1).succeeded()


@pytest.mark.parametrize(
    "env, message",
    [
        ({"WORLD_SIZE": 2}, "RANK is not set"),
        ({"RANK": 0}, "WORLD_SIZE is not set"),
        ({"RANK": "zero", "WORLD_SIZE": 2}, "RANK='zero'"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "Rank 2 of 2 cannot start"),
        ({"RANK": 0, "WORLD_SIZE": 2}, "Set MASTER_ADDR"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "tcp://x"}, "MASTER_PORT='tcp://x'"),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 1}, "Set MASTER_ADDR"),
    ],
)
def test_bad_variables_are_named_with_their_values(start, env, message):
    output = start(envs=[env]).failed()
    assert message in output and len(output.splitlines()) == 1


def test_torchrun_and_variables_set_by_hand_give_one_result(start, project, tmp_path):
    script = [project / "train.py", *flags(task=TASKS / "toy.py", out_dir=tmp_path / "torchrun", device="cpu", **BASE)]
    command(*TORCHRUN, "--nproc-per-node=2", *script)
    start(2, env={"MASTER_ADDR": "localhost"}, **BASE).succeeded()
    assert_same_run(tmp_path / "torchrun", tmp_path / "run")


def test_main_can_be_called_twice_and_after_an_error_as_from_a_notebook(start, project, tmp_path):
    (tmp_path / "notebook.py").write_text(f"""
import signal, sys, threading, time
sys.path.insert(0, {str(project)!r})
import train
before = signal.getsignal(signal.SIGINT)
try:
    train.main([*sys.argv[1:], "--out-dir", "bad", "--samples", "0"])
except Exception as error:
    print("caught", error)
for name in ("first", "second"):
    train.main([*sys.argv[1:], "--out-dir", name])
assert signal.getsignal(signal.SIGINT) is before
time.sleep(3)  # longer than --timeout: no watchdog may be left
print("alive")
""")
    output = start(script=tmp_path / "notebook.py", out=None, timeout=2, **BASE).succeeded()
    assert "caught The train data is empty" in output and "alive" in output
    assert_same_run(tmp_path / "first", tmp_path / "second")


def test_mp_spawn_inside_torchrun_says_which_launcher_to_drop(project, tmp_path):
    (tmp_path / "double.py").write_text(f"""
import os, sys
sys.path.insert(0, {str(project)!r})
import torch.multiprocessing as mp, train
def worker(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT="{free_port()}")
    train.main([])
if __name__ == "__main__":
    mp.start_processes(worker, nprocs=2, start_method="fork")
""")
    done = command(*TORCHRUN, "--nproc-per-node=1", "double.py", cwd=tmp_path, check=False, timeout=60)
    assert done.returncode and "mp.spawn ran inside torchrun" in done.stdout and "Remove it" in done.stdout


def test_two_processes_with_one_rank_are_named(start):
    first, second, _ = rank_envs(3)
    job = start(envs=[first, second, dict(second)])
    pids = [process.pid for process in job.processes[1:]]
    assert "Two processes are rank 1" in job.failed() and all(f"pid {pid}" in job.output for pid in pids)


def test_a_missing_rank_is_named_while_waiting_and_at_the_time_out(start):
    job = start(envs=rank_envs(3)[::2], timeout=3)
    host = socket.gethostname()
    roster = f"2 of 3 ranks joined (rank 0 from {host}, rank 2 from {host}); missing ranks: [1]"
    assert f"s): {roster}" in job.failed() and f"Gave up after 3 s (--timeout): {roster}" in job.output
    assert "never started, crashed" in job.output and job.seconds < 20


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "not..a..name"])
def test_a_rank_that_cannot_reach_rank_zero_gives_the_address(start, address):
    env = rank_envs(2, MASTER_ADDR=address)[1]
    output = start(envs=[dict(env)], timeout=1).failed()
    assert f"cannot reach rank 0 at MASTER_ADDR={address} MASTER_PORT={env['MASTER_PORT']}" in output
    assert "Check that rank 0 started" in output and "Traceback" not in output


def test_a_port_in_use_is_named_on_both_sides(start):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        jobs = [start(envs=[env], timeout=2) for env in rank_envs(2, MASTER_PORT=port)]
        assert f"cannot listen at MASTER_ADDR=127.0.0.1 MASTER_PORT={port}" in jobs[0].failed()
        assert f"MASTER_PORT={port}" in jobs[1].failed()


def test_ranks_that_disagree_on_the_world_size_see_both_values(start):
    first, second = rank_envs(2)
    output = start(envs=[first, second | {"WORLD_SIZE": 3}]).failed()
    assert "WORLD_SIZE=2 for rank 0" in output and "WORLD_SIZE=3 for rank 1" in output


STUCK = {
    "task": "def step(model, batch):\n    if RANK == 1: time.sleep(600)  # here\n    return toy.step(model, batch)",
    "collective": "def step(model, batch):\n    if RANK: torch.distributed.recv(torch.ones(1), 0)  # here\n    return toy.step(model, batch)",
    "loader": (
        "class Slow(Samples):\n    def __getitem__(self, index):\n"
        "        if RANK == 1 and os.path.exists('run/last.pt'): time.sleep(600)  # here\n"
        "        return super().__getitem__(index)\n"
        "def load_data(options): return {'train': Slow(0, 53, False)}"
    ),
}


@pytest.mark.parametrize("where, workers", [("task", 0), ("collective", 0), ("loader", 0), ("loader", 1)])
def test_a_stuck_rank_is_shown_with_its_file_and_line(start, variant, where, workers):
    task = variant(STUCK[where])
    line = 1 + next(n for n, text in enumerate(task.read_text().splitlines()) if text.endswith("# here"))
    job = start(2, task, timeout=2, workers=workers, **BASE)
    assert job.failed().count("No progress for 2 s") == 1 and job.seconds < 20
    assert re.search(r"rank 0: .*train.py:\d+", job.output) and "  rank 1: " in job.output
    assert re.search(rf"variant.py(:|\", line ){line}\b", job.output)


def test_a_stuck_lone_process_ends_too(start, variant):
    output = start(1, variant("def step(model, batch): time.sleep(600)"), timeout=1, val_samples=0).failed()
    assert re.search(r"rank 0: at .*variant.py:\d+ in step", output)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_is_named_by_the_others(start, frozen):
    job = start(2, env={"FAULT": f"{frozen} train 3 SIGSTOP"}, timeout=2, **BASE)
    job.processes[1 - frozen].join(30)
    job.signal(signal.SIGKILL, frozen)
    assert re.search(f"rank {frozen}('s host)?: no answer", job.failed())


@pytest.mark.parametrize("rank", [0, 2])
def test_one_ranks_exception_is_the_only_traceback(start, variant, rank):
    task = variant(f"""
        def step(model, batch):
            if RANK == {rank} and CALLS[True] == 2:
                raise KeyError("my own bug")
            return toy.step(model, batch)
    """)
    output = start(3, task, **BASE).failed()
    assert output.count("Traceback") == 1 and f"error on rank {rank}" in output and "KeyError: 'my own bug'" in output
    assert "Connection" not in output and "frame #" not in output


@pytest.mark.parametrize("rank, message", [(1, "rank 1: no answer"), (0, "Lost rank 0")])
def test_a_killed_rank_is_named_without_a_traceback(start, rank, message):
    output = start(3, env={"FAULT": f"{rank} train 3 SIGKILL"}, **BASE).failed()
    assert message in output and "Traceback" not in output


def test_a_killed_rank_ends_one_that_is_blocked_as_under_nccl(start, variant):
    task = variant("""
        def before_step(model, context):
            if context.step == 2:
                os.kill(os.getpid(), 9) if RANK else time.sleep(600)
    """)
    output = start(2, task, **BASE).failed()
    assert "Lost contact with another rank" in output and "rank 1: no answer" in output


def test_under_torchrun_a_settings_error_is_printed_once(project):
    done = command(*TORCHRUN, "--nproc-per-node=2", project / "train.py", "--epochs", "three", check=False)
    assert done.returncode and done.stdout.count("--epochs takes one int, but got 'three'") == 1


@pytest.mark.parametrize(
    "source, cure",
    [
        ("def step(model, batch): raise torch.OutOfMemoryError('CUDA out of memory.')", "smaller --micro-batch-size"),
        (
            "def build_collate(options, data, split):\n    stack = torch.utils.data.default_collate\n"
            "    return lambda samples: os.kill(os.getpid(), 7) if torch.utils.data.get_worker_info() else stack(samples)",
            "Pass --workers 0",
        ),
    ],
    ids=["device memory", "shared memory"],
)
def test_running_out_of_memory_names_the_setting(start, variant, source, cure):
    assert start(2, variant(source), workers=1).failed().count(cure) == 1


def test_slow_but_healthy_work_is_never_killed(start, variant):
    task = variant("""
        import ctypes
        def prepare_data(options):
            ctypes.PyDLL(None).sleep(3)  # holds the interpreter lock, as a long call into C does
        def build_model(options, spec):
            time.sleep(3 * RANK)
            return Model(options)
        def step(model, batch):
            time.sleep(0.4 if RANK and not model.training and CALLS[False] < 8 else 0)  # one rank's long validation
            return toy.step(model, batch)
        sync, delays = os.fsync, [3]
        os.fsync = lambda descriptor: (time.sleep(delays.pop() if delays else 0), sync(descriptor))
    """)
    output = start(2, task, timeout=2, val_samples=64, **BASE).succeeded()
    assert re.search(r"rank 0 is still at .*variant.py:\d+ in <lambda>", output)
    assert re.search(r"rank 1 is still at .*variant.py:\d+ in build_model", output)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_on_one_machine_nothing_listens_beyond_loopback(start, variant, tmp_path):
    task = variant("""
        def step(model, batch):
            sockets = {os.readlink(fd.path) for fd in os.scandir("/proc/self/fd") if os.path.exists(fd.path)}
            rows = [line.split() for kind in ("tcp", "tcp6") for line in open(f"/proc/net/{kind}")]
            Path(f"listening-{RANK}").write_text(" ".join(r[1] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets))
            return toy.step(model, batch)
    """)
    start(2, task, epochs=1).succeeded()
    addresses = [word.split(":")[0] for rank in (0, 1) for word in (tmp_path / f"listening-{rank}").read_text().split()]
    assert len(addresses) >= 3 and set(addresses) == {"0100007F"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_gloos_threads_are_gone_before_python_exits(project, tmp_path):
    """One that outlives main() can ask for the interpreter lock during shutdown, which aborts the process."""
    (tmp_path / "threads.py").write_text(f"""
import contextlib, glob, sys
sys.path.insert(0, {str(project)!r})
import train
train.main(["--epochs", "1", "--device", "cpu"])
print("threads:")
for name in glob.glob("/proc/self/task/*/comm"):
    with contextlib.suppress(OSError):  # it has just ended
        print(open(name).read())
""")
    output = command(*TORCHRUN, "--nproc-per-node=1", "threads.py", cwd=tmp_path).stdout
    assert "over gloo" in output and "gloo" not in output.split("threads:")[1]


def test_a_signal_from_outside_during_loading_ends_the_job(start, variant, tmp_path):
    job = start(
        2, variant("def load_data(options): Path('loading').touch(); time.sleep(2); return toy.load_data(options)")
    )
    wait_until((tmp_path / "loading").exists)
    job.signal(signal.SIGTERM, 1)
    assert "rank 1: no answer" in job.failed()


def doctor(start, **arguments):
    return start(script="doctor.py", task=None, out=None, **arguments)


def test_the_doctor_reports_launch_variables_and_no_others(start):
    output = doctor(
        start, env={"MASTER_PORT": free_port(), "MY_TOKEN": "hunter2", "NCCL_SECRET": "hunter2"}
    ).succeeded()
    for heading in ("torch ", "build", "back ends", "devices", "MASTER_PORT=", "resolves", "is free", "shared memory"):
        assert heading in output
    assert "hunter2" not in output and output.strip().endswith("ready to train")


def test_the_doctor_times_an_all_reduce_under_a_launcher_and_names_problems(start):
    output = doctor(start, ranks=3).succeeded()
    assert len(re.findall(r"between 3 ranks in [\d.]+ ms", output)) == 2 and output.count("verdict") == 1
    output = doctor(start, env={"WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "absent0"}).failed()
    assert "RANK is not set" in output and "names absent0" in output and "2 problem(s)" in output


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) % 2, reason="needs an even number of cores")
def test_cpu_ranks_prepare_and_fetch_data_on_all_cores_and_train_on_a_share_each(rows, tmp_path):
    rows("""
        def note(name): open(name + os.environ["RANK"], "w").write(" ".join(map(str, os.sched_getaffinity(0))))
        def load_data(options): return note("loading") or tensors()
        def before_step(model, context): note("training")
        def collate(samples): return note("fetching") or torch.utils.data.default_collate(samples)
        def build_collate(options, data, split): return collate
    """).run(2, max_steps=1, workers=1).succeeded()
    names = "loading0", "fetching0", "training0", "training1"
    loading, fetching, first, second = (set(map(int, (tmp_path / name).read_text().split())) for name in names)
    assert loading == fetching == os.sched_getaffinity(0) == first | second
    assert len(first) == len(second) and not first & second
