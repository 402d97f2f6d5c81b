"""The observed command changes no file, reaches no tracker, and leaves no process."""

import fcntl
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path

import pytest
from processes import EXAMPLES, ROOT, wait_until

from ddp_smoke.observer import events, landlock
from ddp_smoke.observer.checks import files
from ddp_smoke.observer.command import environment
from ddp_smoke.observer.processes import started

SCRIPTS = ROOT / "tests" / "harmless"
PYTHON = os.environ.get("OBSERVED_PYTHON", sys.executable)  # for the cases that need no library
CASES = "writing deleting renaming links attributes working_folders other_processes standard_library imports_and_caches"
needs_landlock = pytest.mark.skipif(landlock.version() < 3, reason="needs Landlock, as in Linux 6.2")


def snapshot(folder):
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path] = (contents, status.st_mode, status.st_mtime_ns, status.st_ctime_ns)
    return found


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A user's folder, which is also the home folder. Every test that uses it ends by showing that it is the same."""
    folder = tmp_path / "work"
    (folder / "runs" / "old").mkdir(parents=True)
    (folder / "empty").mkdir()
    texts = {"log.txt": "log", "helper.py": "VALUE = 3", "runs/last.pt": "last", "runs/best.pt": "best"}
    for name, text in (texts | {"runs/old/1.pt": "one", "runs/old/2.pt": "two"}).items():
        (folder / name).write_text(text)
    (folder / "latest").symlink_to("runs/last.pt")
    (folder / "shortcut").symlink_to(folder / "runs")
    with closing(sqlite3.connect(folder / "study.db")) as database:
        database.executescript("create table trials (number); insert into trials values (1)")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before


@pytest.fixture
def no_landlock(monkeypatch):
    """So only the layer stands between the script and the files."""
    monkeypatch.setenv("DDP_SMOKE_LANDLOCK", "0")


def observed(*command, status=0):
    """Run it to its end. Return its output and the findings about files."""
    with tempfile.TemporaryDirectory() as name:
        run = events.Run([*map(str, command)], 2, Path(name))
        (run.folder / "events").mkdir()
        with started(run.command, environment(run, 0, False), run.folder) as process:
            process.wait(200)
        output = (run.folder / "output").read_text()
        assert process.returncode == status, output
        return output, "\n".join(map(str, files.check(run)))


@pytest.mark.parametrize("version", [0, 99], ids=["no Landlock", "Landlock"])
@pytest.mark.parametrize("case", CASES.split())
def test_a_folder_is_the_same_after_a_script_that_changes_it_and_reads_back(work, monkeypatch, case, version):
    monkeypatch.setenv("DDP_SMOKE_LANDLOCK", str(version))
    observed(PYTHON, SCRIPTS / "plain.py", case)


def test_a_file_moves_between_folders_under_the_first_version_of_landlock(work, monkeypatch):
    monkeypatch.setenv("DDP_SMOKE_LANDLOCK", "1")
    script = "import os; os.replace('log.txt', 'runs/last.pt'); print(open('latest').read(), os.path.exists('log.txt'))"
    assert observed(PYTHON, "-c", script)[0] == "log False\n"


@pytest.mark.parametrize("case", CASES.split())
def test_those_scripts_expect_what_a_real_file_system_does(work, tmp_path, case):
    subprocess.run(["cp", "-a", work, tmp_path / "copy"], check=True)
    (tmp_path / "copy" / "shortcut").unlink()
    (tmp_path / "copy" / "shortcut").symlink_to("runs")
    env = os.environ | {"HOME": str(tmp_path / "copy")}
    subprocess.run([PYTHON, "-B", SCRIPTS / "plain.py", case], cwd=tmp_path / "copy", env=env, check=True)


def test_a_folder_is_the_same_after_torch_numpy_and_others_save_in_it(work):
    observed(sys.executable, SCRIPTS / "with_torch.py")


@pytest.mark.parametrize(
    "line",
    [
        "io.FileIO('log.txt', 'w')",
        "posix.unlink('log.txt')",
        "posix.rename('runs', 'other')",
        "posix.chmod(os.open('log.txt', os.O_RDONLY), 0o600)",
    ],
)
def test_python_that_goes_around_the_layer_is_refused(work, no_landlock, line):
    output, _ = observed(PYTHON, "-c", f"import io, os, posix; {line}", status=1)
    assert "smoke cannot redirect this write" in output


@needs_landlock
def test_a_shell_and_a_c_library_are_refused_and_a_note_says_why(work):
    in_c = "import ctypes; c = ctypes.CDLL(None); assert c.unlink(b'log.txt') == c.truncate(b'log.txt', 0) == -1"
    script = "/bin/rm -rf runs; echo x > log.txt; echo x >> new.txt; mv empty full; touch log.txt; chmod 600 log.txt"
    _, found = observed("bash", "-c", f'{script}; echo x > "$(mktemp)" && {PYTHON} -I -c "{in_c}"')
    assert "because of smoke" in found and "rm: cannot remove" in found and "no Landlock" not in found


def test_without_landlock_the_usual_programs_are_refused_and_a_note_says_what_is_not(work, no_landlock):
    script = "rm -rf runs; echo x > log.txt; mv empty full; cp log.txt latest; mkdir new; echo shown | tee log.txt"
    output, found = observed("bash", "-c", script)
    assert output.endswith("shown\n") and "not protected from other programs" in found


def test_a_shell_script_that_sets_pythonpath_anew_keeps_the_layer(work, no_landlock, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    script = "import helper, os, sys; os.remove('log.txt'); print(sys.executable)"
    output, _ = observed("bash", "-c", f'export PYTHONPATH=$PWD; python -c "{script}"')
    assert Path(output.strip()).parent == Path(sys.executable).parent


def test_a_launcher_that_would_run_the_script_on_another_machine_is_refused(tmp_path, monkeypatch):
    (tmp_path / "srun").write_text("#!/bin/sh\necho submitted")
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for command in ([tmp_path / "srun", "python"], ["sh", "-c", "srun python"]):
        output, found = observed(*command, status=1)
        assert "submitted" not in output and "srun: Permission denied" in found


def test_a_script_finds_the_data_in_its_jobs_tmpdir_and_leaves_nothing_there(work, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(work.parent))
    monkeypatch.setenv("TMPDIR", str(work))
    script = """
import ctypes, os, tempfile
assert open(os.environ["TMPDIR"] + "/log.txt").read() == "log"
assert ctypes.CDLL(None).mkdir(tempfile.mkdtemp().encode() + b"/in_c", 0o700) == 0
"""
    observed(PYTHON, "-c", script)


def test_mlflow_and_the_hub_do_not_call_the_server_that_the_script_names(work):
    script = """
import os, sys
os.environ.update(HF_ENDPOINT=sys.argv[1], HF_HUB_OFFLINE="0")
import huggingface_hub, mlflow
mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment("mine")
with mlflow.start_run() as run:
    mlflow.log_metric("loss", 2)
    mlflow.log_artifact("log.txt")
assert mlflow.MlflowClient(sys.argv[1]).get_run(run.info.run_id).data.metrics == {"loss": 2}
try:
    huggingface_hub.create_repo("mine", token="none")
except huggingface_hub.errors.OfflineModeIsEnabled:
    print("offline")
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        output, _ = observed(sys.executable, "-c", script, f"http://127.0.0.1:{server.getsockname()[1]}")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert output.endswith("offline\n")


def test_wandb_is_disabled_though_the_script_asks_for_online(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("import os\ndef init(mode): print(mode, os.environ['WANDB_MODE'])")
    monkeypatch.chdir(tmp_path)
    script = "import os; os.environ['WANDB_MODE'] = 'online'; import wandb; wandb.init(mode='online')"
    assert observed(PYTHON, "-c", script)[0] == "disabled disabled\n"


# Each process holds a shared lock on one file, so the lock is free only when all have ended.
DAEMONS = """
import fcntl, os, signal, subprocess, sys, time
lock = open(sys.argv[1])
fcntl.flock(lock, fcntl.LOCK_SH)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
subprocess.Popen(["sh", "-c", "sleep 100 &"], env={"PATH": os.defpath}, start_new_session=True, stdin=lock, stderr=lock)
if not os.fork():
    os.setsid()
    time.sleep(100)
print("ready", flush=True)
time.sleep(float(sys.argv[2]))
"""


def is_free(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_no_daemon_outlives_a_command_that_ends(tmp_path):
    (tmp_path / "lock").touch()
    observed(PYTHON, "-c", DAEMONS, tmp_path / "lock", 0)
    assert is_free(tmp_path / "lock")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_no_process_and_no_folder_outlives_an_observer_that_gets_a_signal(tmp_path, number):
    lock, scratch = tmp_path / "lock", tmp_path / "scratch"
    lock.touch()
    scratch.mkdir()
    main = "import signal; signal.signal(2, signal.default_int_handler); import ddp_smoke.observer.__main__"
    env = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": str(EXAMPLES.parent)}
    words = [sys.executable, "-c", main, "--", PYTHON, "-c", DAEMONS, lock, "100"]
    with subprocess.Popen(words, env=env, start_new_session=True) as observer:
        wait_until(lambda: any("ready" in path.read_text() for path in scratch.glob("*/output")))
        assert not is_free(lock)
        os.killpg(observer.pid, number)  # as a terminal does
    wait_until(lambda: is_free(lock) and not any(scratch.iterdir()), timeout=30)


def test_where_orphans_are_not_adopted_a_process_ends_itself_after_the_guard(tmp_path):
    script = """
        import time
        from ddp_smoke.observer.inside import lifeline
        lifeline.watch()
        print(flush=True)
        time.sleep(100)
    """
    guard = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(guard, fcntl.LOCK_EX)
    env = os.environ | {events.FOLDER: str(tmp_path), "PYTHONPATH": str(EXAMPLES.parent)}
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], env=env, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() and process.poll() is None
        os.close(guard)
        assert process.wait(30) == -signal.SIGKILL
