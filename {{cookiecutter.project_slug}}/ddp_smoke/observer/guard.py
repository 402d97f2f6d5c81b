"""The command's parent. It ends every process of the command when that ends, or the observer does, in whatever way.

Its standard input is a pipe from the observer, which the system closes even after SIGKILL. It signals only its own
children, whose ids cannot be reused before it has waited for them. On Linux every orphan becomes its child.
"""

from __future__ import annotations

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ddp_smoke.observer import landlock

ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")  # they free shared memory, then end
SECONDS_TO_CLEAN = 2


def children(spare_cleaners: bool) -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
            if parent == os.getpid() and not (spare_cleaners and is_cleaner(process)):
                found.append(int(process.name))
    return found


def is_cleaner(process: Path) -> bool:
    return any(name in (process / "cmdline").read_bytes() for name in CLEANERS)


def end_descendants() -> None:
    deadline = time.monotonic() + SECONDS_TO_CLEAN
    with suppress(ChildProcessError):  # none is left
        while True:
            for child in children(spare_cleaners=time.monotonic() < deadline):
                os.kill(child, signal.SIGKILL)
            time.sleep(0.01)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def wait(first: int, signals: list[int]) -> int:
    """Return the command's exit status, as a shell gives it."""
    while not signals and not select.select([sys.stdin], [], [], 0.02)[0]:
        child, status = os.waitpid(-1, os.WNOHANG)
        if child == first:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
    os.killpg(first, signal.SIGKILL)
    return 128 + signal.SIGKILL


def main(folder: str, landlock_version: str, observer: str, *command: str) -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    if sys.platform == "linux":
        landlock.call("prctl", ADOPT_ORPHANS, 1, 0, 0, 0)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)  # see inside/lifeline.py
    version = int(landlock_version)
    restrict = (lambda: landlock.restrict_writes_to(folder, version)) if version else None
    try:
        first = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=restrict)
        status = wait(first.pid, signals)
    except OSError as error:
        print(error, file=sys.stderr)
        status = 127
    finally:
        end_descendants()
    if os.getppid() != int(observer):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)
