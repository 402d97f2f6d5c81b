"""Real processes for the tests. Most are forked from a server that has imported torch, which saves seconds on each."""

import atexit
import gc
import json
import multiprocessing
import os
import runpy
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
TASKS = ROOT / "tests" / "tasks"
EXAMPLES = ROOT / "{{cookiecutter.project_slug}}" / "tasks"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking whether there is a GPU spoils CUDA for forked processes
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch", "torch._dynamo", "torch_geometric", "torch.utils.tensorboard", "pandas"])


def free_port():
    """Below those that the system hands out, and apart from the other workers', since it is bound only later."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = 10_000 + 16 * secrets.randbelow(1000) + worker
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def run_script(script, args, env, cwd, log):
    gc.freeze()  # or each collection visits, and so copies, all that the server has imported
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup, or a shell's `&`, may have set these to be ignored
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method(env.get("START_METHOD", "fork"), force=True)
    torch.seed()
    sys.argv, sys.path[0] = [script, *args], os.path.dirname(script)
    sys.path[1:] = [folder for folder in sys.path[1:] if Path(folder) != EXAMPLES.parent]  # only its own ddp_extras/
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()


class Job:
    """Processes started by hand, one for each environment, with their output in one file."""

    def __init__(self, script, args, envs, cwd):
        self.log = Path(tempfile.mkstemp(suffix=".log", dir=cwd)[1])
        self.processes, self.started = [], time.monotonic()
        for env in envs:
            own = [*map(str, args), *map(str, env.pop("ARGS", []))]
            folder = env.pop("CWD", cwd)
            env = {**os.environ, **{name: str(value) for name, value in env.items()}}
            self.processes.append(SERVER.Process(target=run_script, args=(str(script), own, env, folder, self.log)))
            self.processes[-1].start()

    @property
    def output(self):
        return self.log.read_text()

    def signal(self, number, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def wait(self, timeout=45):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        self.codes, self.seconds = [process.exitcode for process in self.processes], time.monotonic() - self.started
        if None in self.codes:
            self.signal(signal.SIGKILL)
        assert None not in self.codes, f"still running after {timeout} s:\n{self.output}"
        return self

    def succeeded(self):
        assert not any(self.wait().codes), self.output
        return self.output

    def failed(self):
        assert all(self.wait().codes), self.output
        return self.output


def rank_envs(size, **extra):
    if size == 1:
        return [dict(extra)]
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **extra}
    return [{**shared, "RANK": rank} for rank in range(size)]


def flags(**settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, list) else [value])]
    return words


def command(*words, cwd=None, env=None, timeout=300, check=True):
    """Run a real program to its end, and return it with its two output streams as one."""
    with subprocess.Popen(
        [*map(str, words)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # a launcher passes this on to its ranks
            raise AssertionError(f"still running after {timeout} s:\n{process.communicate()[0]}") from None
    assert not check or process.returncode == 0, output
    return subprocess.CompletedProcess(words, process.returncode, output)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def checkpoint(folder, name="last.pt"):
    return torch.load(folder / name, weights_only=True)


def log_rows(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    rows = [json.loads(line, parse_constant=refuse) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in rows]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def assert_same_run(folder, other):
    for name in ("last.pt", "best.pt"):
        assert_close(checkpoint(folder, name)["model"], checkpoint(other, name)["model"])
    assert_close(log_rows(folder), log_rows(other))
