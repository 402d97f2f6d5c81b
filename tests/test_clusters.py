"""Several nodes in network namespaces, real Open MPI and a real one-node Slurm. Each skips where it cannot run."""

import os
import pty
import re
import shutil
import socket
import subprocess
import sys

import pytest
from oracle import SGD
from processes import TASKS, assert_same_run, checkpoint, command, flags, free_port, wait_until

BASE = {**SGD, "batch_size": 12, "micro_batch_size": 4, "epochs": 3, "dropout": 0.2, "device": "cpu"}
GATED = """
    def prepare_data(options):
        with open("prepared", "a") as file:
            print(RANK, file=file)
    def step(model, batch, context):
        if model.training and CALLS[True] >= 7 and os.path.exists(os.environ["GATE"]):
            Path(os.environ["GATE"]).write_text("reached")
            time.sleep(float(os.environ["PAUSE"]))
        return toy.step(model, batch, context)
"""


def need(*programs, root=False):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{', '.join(missing)} is not installed")
    if root and os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def reference(start, tmp_path):
    start(1, out="reference", **BASE).succeeded()
    return tmp_path / "reference"


@pytest.fixture
def background(tmp_path):
    processes = []

    def background(*words, log, env=None, cwd=None):
        with (tmp_path / log).open("w") as file:
            full = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
            processes.append(subprocess.Popen([*map(str, words)], stdout=file, stderr=file, env=full, cwd=cwd))
        return processes[-1]

    yield background
    for process in reversed(processes):
        process.terminate()
        try:
            process.wait(40)
        except subprocess.TimeoutExpired:
            process.kill()


@pytest.fixture
def nodes():
    need("ip", root=True)
    names = [f"ddp{os.getpid()}-{number}" for number in (0, 1)]
    if (done := command("ip", "netns", "add", names[0], check=False)).returncode:
        pytest.skip(f"cannot make a network namespace: {done.stdout}")
    try:
        command("ip", "netns", "add", names[1])
        command("ip", "link", "add", "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1])
        for number, name in enumerate(names):
            command("ip", "-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                command("ip", "-n", name, "link", "set", link, "up")
        yield names
    finally:
        for name in names:
            command("ip", "netns", "delete", name, check=False)


def test_two_nodes_with_their_own_disks_name_a_cut_link_and_then_resume(
    nodes, background, project, variant, reference, tmp_path
):
    gate, task = tmp_path / "gate", variant(GATED)

    def launch():
        for number, name in enumerate(nodes):
            (tmp_path / name).mkdir(exist_ok=True)
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {number} --nproc-per-node {number + 1} --master-addr 10.77.0.1"
            script = [project / "train.py", *flags(task=task, out_dir="run", timeout=8, **BASE)]
            words = ["ip", "netns", "exec", name, sys.executable, *torchrun.split(), *script]
            yield background(*words, log=f"{number}.log", env={"GATE": gate, "PAUSE": 2}, cwd=tmp_path / name)

    gate.touch()
    agents = list(launch())
    wait_until(gate.read_text, timeout=120)
    command("ip", "-n", nodes[1], "link", "set", "wire", "down")
    wait_until(lambda: all("no answer" in (tmp_path / f"{number}.log").read_text() for number in (0, 1)))
    assert "rank 1, 2: no answer" in (tmp_path / "0.log").read_text()
    assert "rank 0's host: no answer" in (tmp_path / "1.log").read_text()
    assert all(agent.wait(60) for agent in agents)

    gate.unlink()
    command("ip", "-n", nodes[1], "link", "set", "wire", "up")
    assert [agent.wait(120) for agent in list(launch())] == [0, 0], (tmp_path / "0.log").read_text()
    assert re.search(r"from step 5\b", (tmp_path / "0.log").read_text())  # the first epoch's checkpoint
    assert_same_run(tmp_path / nodes[0] / "run", reference)
    assert [(tmp_path / name / "prepared").read_text().split() for name in nodes] == [["0", "0"], ["1", "1"]]
    assert not (tmp_path / nodes[1] / "run").exists()


def test_open_mpi_gives_the_one_process_result(project, reference, tmp_path):
    need("mpirun", "ompi_info")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "2"]
    script = [project / "train.py", *flags(task=TASKS / "toy.py", out_dir=tmp_path / "run", **BASE)]
    assert "2 rank(s)" in command(*mpirun, sys.executable, *script).stdout
    assert_same_run(tmp_path / "run", reference)


@pytest.fixture
def slurm(background, tmp_path):
    """A cluster of this one machine, with its own ports, key and state. Returns the variables that select it."""
    need("slurmctld", "slurmd", "sbatch", "munged", root=True)
    home, host = tmp_path / "slurm", socket.gethostname().split(".")[0]
    (home / "spool").mkdir(parents=True)
    (home / "key").write_bytes(os.urandom(64))
    (home / "key").chmod(0o600)
    munge = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
    background("munged", "-F", "-f", *[f"--{name}={home / file}" for name, file in munge.items()], log="munged.log")
    wait_until((home / "munge").exists)
    (home / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
AuthInfo=socket={home}/munge,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
""")
    env = {"SLURM_CONF": home / "slurm.conf"}
    background("slurmctld", "-D", log="slurmctld.log", env=env)
    background("slurmd", "-D", log="slurmd.log", env=env)
    wait_until(lambda: "idle\n" in command("sinfo", "-ho", "%t", env=env, check=False).stdout)
    yield env
    command("scancel", "--partition=all", env=env, check=False)


def test_slurm_requeues_at_the_time_limit_and_on_pre_emption_and_the_run_matches(
    slurm, project, variant, reference, tmp_path
):
    gate, log = tmp_path / "gate", tmp_path / "job.log"
    for name in ("train.py", "slurm.sbatch"):
        shutil.copy(project / name, tmp_path)
    gate.touch()
    log.touch()
    long = BASE | {"epochs": 8}
    command(sys.executable, "train.py", *flags(task=TASKS / "toy.py", out_dir="long", **long), cwd=tmp_path)
    env = slurm | {"PYTHON": sys.executable, "GATE": gate, "PAUSE": 0.5}
    words = ["--parsable", "--ntasks-per-node=2", "-o", log, "slurm.sbatch", *flags(task=variant(GATED), **long)]
    job = command("sbatch", *words, cwd=tmp_path, env=env).stdout.strip()

    def state():
        return command("squeue", "-h", "--states=all", "-j", job, "-o", "%T", env=env).stdout.strip()

    # What Slurm does two minutes before the time limit, then what it does on pre-emption.
    for stops, interruption in enumerate((["scancel", "--signal=USR1"], ["scontrol", "requeue"]), 1):
        wait_until(gate.read_text, timeout=120)
        command(*interruption, job, env=env)
        wait_until(lambda: state() == "PENDING")
        assert log.read_text().count("Stopped and saved") == stops, log.read_text()
        gate.write_text("") if stops == 1 else gate.unlink()
        command("scontrol", "update", f"JobId={job}", "StartTime=now+3", env=env)
    wait_until(lambda: state() not in ("PENDING", "RUNNING", "COMPLETING"), timeout=120)
    assert state() == "COMPLETED" and log.read_text().count("2 rank(s)") == 3, log.read_text()
    [folder] = (tmp_path / "runs").iterdir()
    assert_same_run(folder, tmp_path / "long")

    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
        "train.py",
    ]
    command(
        "srun",
        "-n1",
        "-c2",
        sys.executable,
        *torchrun,
        *flags(task=TASKS / "toy.py", out_dir="both", **BASE),
        cwd=tmp_path,
        env=slurm,
    )
    assert_same_run(tmp_path / "both", reference)
    assert checkpoint(tmp_path / "both")["progress"]["step"] == 15


def test_in_a_job_array_only_the_stopped_element_is_requeued(slurm, project, rows, tmp_path):
    """The last element to start has the array's own number as its SLURM_JOB_ID."""
    task = rows("""
        import signal
        def before_step(model, context):
            is_last = os.environ["SLURM_JOB_ID"] == os.environ["SLURM_ARRAY_JOB_ID"]
            if is_last and context.step == 2 and "SLURM_RESTART_COUNT" not in os.environ:
                signal.raise_signal(signal.SIGUSR1)
    """)
    for name in ("train.py", "slurm.sbatch"):
        shutil.copy(project / name, tmp_path)
    words = [
        "--parsable",
        "--array=0-1%1",
        "-o",
        tmp_path / "%a.log",
        "slurm.sbatch",
        "--task",
        task.path,
        "--device",
        "cpu",
    ]
    job = command("sbatch", *words, cwd=tmp_path, env=slurm | {"PYTHON": sys.executable}).stdout.strip()

    def states():
        lines = command("squeue", "-hr", "--states=all", "-j", job, "-o", "%K %T", env=slurm).stdout.splitlines()
        return dict(map(str.split, lines))

    wait_until(lambda: (tmp_path / "1.log").exists() and "Stopped" in (tmp_path / "1.log").read_text(), timeout=120)
    wait_until(lambda: states()["1"] == "PENDING")
    assert states() == {"0": "COMPLETED", "1": "PENDING"}


def test_a_program_started_from_an_interactive_step_is_one_process(slurm, project, tmp_path):
    ours, theirs = pty.openpty()
    inner = f"{sys.executable} {project / 'train.py'} --epochs 1 --device cpu --timeout 10 > log 2>&1"
    words = ["srun", "-n2", "--pty", "bash", "-c", f'[ "$SLURM_PROCID" != 0 ] || {inner}']
    env = os.environ | {name: str(value) for name, value in slurm.items()}
    subprocess.run(words, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tmp_path, env=env, timeout=90)
    os.close(ours)
    assert "1 rank(s)" in (tmp_path / "log").read_text() and "Done" in (tmp_path / "log").read_text()
