"""The observer names faults of the launch, and only when they are certain."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from processes import EXAMPLES
from test_corpus import examine

sys.path.append(str(EXAMPLES.parent))
from ddp_smoke.observer.checks import launch, lazy
from ddp_smoke.observer.events import Event, Process, Run

ALONE = {"torchrun": 0, "spawn": None, "argv": ["fit.py", "--fast"]}
has_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def event(kind, **fields):
    return Event(**{"kind": kind, "at": "fit.py:1", "time": 0} | fields)


def joining(rank, **fields):
    usual = {"world_size": 2, "host": "localhost", "port": "29500", "agent_port": None, "is_nccl": True}
    return event("joining", rank=rank, is_child=False, **usual | ALONE | fields)


def run_of(*logs, pids=None, command="python fit.py"):
    processes = {pid: Process(pid, list(log)) for pid, log in zip(pids or range(len(logs)), logs, strict=True)}
    run = Run(command.split(), 2, None, processes)
    run.read_events = lambda: None
    return run


def rank_on(rank, *gpus, model=None, **fields):
    placed = [event("placed", gpu=gpu, count=2, listed=False) for gpu in gpus]
    wrapped = [event("model_placed", gpus={model: "fit.py:9"})] if model else []
    return [joining(rank, **fields), event("joined", rank=rank, size=2), *placed, *wrapped, event("step")]


def verdicts(run):
    return [finding.verdict for finding in launch.check(run)]


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([rank_on(0, "0", model="0"), rank_on(1, "1", model="1")], ["ok"]),
        ([rank_on(0, "0", model="0"), rank_on(1, "0", "1", model="0")], ["FAIL"]),
        ([rank_on(0, "0"), rank_on(1, "0")], ["FAIL"]),
        ([rank_on(0, "0", is_nccl=False), rank_on(1, "0", is_nccl=False)], ["note"]),
        ([rank_on(0, "0", model="0"), rank_on(1, "0", "1", model="1")], ["note"]),
        ([rank_on(0), rank_on(1)], []),
    ],
    ids=["own", "models", "tensors", "gloo", "one stray tensor", "cpu"],
)
def test_ranks_fail_only_if_they_train_on_one_gpu_over_nccl(ranks, expected):
    assert verdicts(run_of(*ranks)) == expected


@pytest.mark.parametrize(("torchrun", "size", "expected"), [(2, 2, ["FAIL"]), (2, 4, []), (1, 2, [])])
def test_spawn_under_torchrun_fails_only_if_ranks_must_collide(torchrun, size, expected):
    spawn = {"count": 2, "at": "fit.py:30"}
    run = run_of([joining(0, world_size=size, torchrun=torchrun, spawn=spawn, agent_port="29500")])
    assert verdicts(run) == expected


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"torchrun": 4}, "torchrun --nproc_per_node=2 fit.py --fast"),
        ({"torchrun": 4, "listed": "0,1"}, "CUDA_VISIBLE_DEVICES"),
        ({"spawn": {"count": 4}}, "torch.cuda.device_count()"),
        ({"torchrun": 2}, "LOCAL_RANK"),
    ],
)
def test_a_missing_gpu_gets_the_fix_for_its_cause(fields, fix):
    missing = event("no_such_gpu", **{"index": 2, "count": 2, "listed": False} | ALONE | fields)
    (finding,) = launch.check(run_of([missing], [missing]))
    assert fix in finding.fix
    assert not launch.check(run_of([missing, event("step")]))  # the script caught the error


@pytest.mark.parametrize(
    ("joiners", "command", "verdict", "words"),
    [
        ([joining(0)], "python fit.py", "FAIL", "only 1 process"),
        ([joining(0, host="node0")], "python fit.py", "skip", "other machines"),
        ([joining(0)], "python fit.py --nodes 2", "skip", "other machines"),
        ([joining(0), joining(0)], "python fit.py", "FAIL", "ranks [0, 0]"),
        ([joining(0), joining(1, port="29501")], "python fit.py", "FAIL", "different ports"),
    ],
)
def test_ranks_that_never_meet_are_told_why(joiners, command, verdict, words):
    (finding,) = launch.check(run_of(*([each, event("never_joins")] for each in joiners), command=command))
    assert finding.verdict == verdict and words in finding.text


@contextmanager
def shell_with(count):
    """The ids of so many idle processes under one shell."""
    lines = "exec 3<&0; " + "cat <&3 & echo $!; " * count + "wait"
    with subprocess.Popen(["sh", "-c", lines], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        yield [int(shell.stdout.readline()) for _ in range(count)]


@has_proc
def test_a_wait_is_certain_only_when_no_other_process_can_still_join():
    with shell_with(2) as pids:
        assert not launch.is_certain(run_of([joining(0)], pids=pids[:1]))
        assert not launch.is_certain(run_of([joining(0)], [joining(1)], pids=pids))
        assert launch.is_certain(run_of([joining(0, world_size=3)], [joining(1, world_size=3)], pids=pids))
    with shell_with(1) as pids:
        assert not launch.is_certain(run_of([joining(0)], [event("error")], pids=[*pids, os.getpid()]))


def test_the_warm_up_is_written_in_the_scripts_own_names(tmp_path):
    script = tmp_path / "fit.py"
    script.write_text(
        "self.net = DDP(\n    Net().to(gpu),\n)\n"
        "for epoch in range(9):\n"
        "    for i, pair in enumerate(self.loader):\n"
        "        seen = seen + 1\n"
        "        x = pair[0].to(gpu)\n"
        "        loss = self.net(x, scale=2).sum()\n"
    )
    fix = lazy.warm_up(f"{script}:1").replace("(i, pair)", "i, pair")  # as Python 3.10 writes it
    assert fix.splitlines()[1:6] == [
        "model = Net().to(gpu)  # and give DDP this `model`",
        "with torch.no_grad():",
        "    for i, pair in enumerate(self.loader):",
        "        x = pair[0].to(gpu)",
        "        model(x, scale=2)",
    ]


def test_the_address_and_port_that_a_script_names_are_never_contacted(tmp_path):
    (tmp_path / "fit.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group('nccl')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())\n"
        "model(torch.ones(2).cuda()).backward()\n"
        "torch.optim.SGD(model.parameters(), lr=0.1).step()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as other_job:
        flags = [
            "--nnodes=2",
            "--node-rank=1",
            "--master-addr=127.0.0.1",
            f"--master-port={other_job.getsockname()[1]}",
        ]
        done = examine("--", "torchrun", *flags, "fit.py", cwd=tmp_path)
        other_job.setblocking(False)
        with pytest.raises(BlockingIOError):
            other_job.accept()
    assert done.returncode == 0 and "for 2 nodes. It ran as one" in done.stdout, done.stdout
