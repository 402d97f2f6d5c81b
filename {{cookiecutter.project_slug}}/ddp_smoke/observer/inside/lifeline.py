"""Only Linux gives orphans to the guard. Elsewhere each Python process ends itself when the guard has ended."""

from __future__ import annotations

import _thread
import fcntl
import os
import posix
import signal
import sys

from ddp_smoke.observer import events


def end_after_the_guard() -> None:
    fcntl.flock(posix.open(os.environ[events.FOLDER], os.O_RDONLY), fcntl.LOCK_SH)  # the guard holds this lock
    os.kill(os.getpid(), signal.SIGKILL)


def watch() -> None:
    _thread.start_new_thread(end_after_the_guard, ())


def install() -> None:
    if sys.platform != "linux":
        watch()
        os.register_at_fork(after_in_child=watch)
