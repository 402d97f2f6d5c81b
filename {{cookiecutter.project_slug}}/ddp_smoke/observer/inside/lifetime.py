"""Records that a process started, where it stands now and then, and how it ended."""

from __future__ import annotations

import atexit
import functools
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddp_smoke.observer.events import is_the_users, record, user_lines
from ddp_smoke.observer.inside.patching import after_import, wrap

OBSERVER = str(Path(__file__).parent.parent)
SECONDS_BETWEEN_REPORTS = 5
WAITS_FOR_RANKS = re.compile(r"/torch/(distributed/|nn/parallel/distributed)")


def install() -> None:
    record("started")
    atexit.register(record, "ended")
    after_import("torch", lambda _: report_position(os.getpid()))
    after_import("multiprocessing.process", watch_children)
    after_import("torch.multiprocessing.spawn", watch_spawn)

    @wrap(sys, "excepthook")
    def _(hook: Callable[..., None], kind: Any, error: BaseException, frames: Any) -> None:
        record_error(error)
        hook(kind, error, frames)

    @wrap(sys, "exit")
    def _(leave: Callable[..., None], status: Any = None) -> None:
        if status:
            record("gave_up")
        leave(status)


def record_error(error: BaseException) -> None:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(OBSERVER)]
    lines = [f"{frame.filename}:{frame.lineno}" for frame in summary.stack if is_the_users(frame.filename)]
    text = f"{type(error).__name__}: {error}"
    record("error", at=next(reversed(lines), ""), text=text, traceback="".join(summary.format()))


def watched(function: Callable[..., Any], *arguments: Any) -> None:
    """A child of multiprocessing calls neither sys.excepthook nor, if it was forked, the exit functions."""
    try:
        function(*arguments)
    except Exception as error:
        record_error(error)
        raise
    record("ended")


def watch_children(module: Any) -> None:
    wrap(module.BaseProcess, "run")(watched)


def watch_spawn(module: Any) -> None:
    @wrap(module, "_wrap")  # it catches the rank's exception
    def _(start: Callable[..., None], function: Callable[..., Any], *arguments: Any) -> None:
        start(lambda *own: watched(function, *own), *arguments)


@functools.cache
def report_position(pid: int) -> None:
    """Once for each process. A forked one does not inherit the thread."""

    def report() -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_REPORTS)
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
            innermost = next((file for file in files if not file.startswith(OBSERVER)), "")
            is_waiting = bool(WAITS_FOR_RANKS.search(innermost))
            at = next(iter(user_lines(frame)), "")
            record("position", at=at, is_waiting=is_waiting, cpu_seconds=time.process_time())

    threading.Thread(target=report, name="smoke", daemon=True).start()
