"""What this process can see of itself and others: where it stands, whether it works, and its loader workers."""

from __future__ import annotations

import atexit
import faulthandler
import multiprocessing
import os
import signal
import sys
import sysconfig
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


def stack_of(thread: int) -> list[FrameType]:
    """Innermost first."""
    top = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(top)] if top else []


def users_frame(stack: list[FrameType]) -> FrameType:
    """The innermost frame outside Python's and installed libraries."""
    libraries = ("-packages", sysconfig.get_path("stdlib"), "<")
    ours = [frame for frame in stack if not any(part in frame.f_code.co_filename for part in libraries)]
    return (ours or stack)[0]


def is_compiling_or_debugging() -> bool:
    frames = (frame for thread in sys._current_frames() for frame in stack_of(thread))
    return any(frame.f_code.co_filename.endswith(("convert_frame.py", "compile_fx.py", "bdb.py")) for frame in frames)


def process_status(pid: int | str) -> list[str]:
    """Linux's fields after the program's name: the state, the parent, and so on. None elsewhere."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def is_suspended(pid: int) -> bool:
    return process_status(pid)[:1] == ["T"]


def work_done() -> float:
    """The processor seconds of this process and its descendants. A slow download counts too, by what it writes."""
    if sys.platform != "linux":
        return time.process_time()
    statuses = {pid: process_status(pid) for pid in os.listdir("/proc") if pid.isdecimal()}
    family = [str(os.getpid())]
    for parent in family:
        family += [pid for pid, status in statuses.items() if status[1:2] == [parent]]
    ticks = sum(int(field) for pid in family for field in statuses[pid][11:15])
    written = 0
    with suppress(OSError):
        written = int(Path("/proc/self/io").read_text().split()[3])
    return ticks / os.sysconf("SC_CLK_TCK") + written / 1e6


def start_worker(number: int) -> None:
    for stop_signal in STOP_SIGNALS:  # launchers signal loader workers too, but they must live until the step is saved
        signal.signal(stop_signal, signal.SIG_IGN)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR2, all_threads=False)  # so that the watchdog can ask where it stands
    threading.Thread(target=end_with_parent, args=(os.getppid(),), daemon=True).start()


def end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def loader_workers() -> list[Any]:
    return [child for child in multiprocessing.active_children() if child.daemon]


def ask_workers_for_their_stacks() -> None:
    for worker in loader_workers() if sys.platform != "win32" else []:
        with suppress(OSError):
            os.kill(worker.pid, signal.SIGUSR2)


@atexit.register
def end_workers() -> None:
    """Python's own clean-up sends workers SIGTERM, which ours ignore, and then waits for them."""
    if sys.platform != "win32":
        with suppress(ValueError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch reports their death as an error
        for worker in loader_workers():
            worker.kill()


def shareable_tensors() -> float:
    """How many tensors a worker's batch may hold. Each takes an open file, and several batches are on their way."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] / 8
