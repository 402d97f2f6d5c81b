"""Recording the script's writes, and refusing one that has gone around the layer."""

from __future__ import annotations

import errno
import fcntl
import os
import posix
import stat
import sys
from contextlib import suppress
from typing import Any

from ddp_smoke.observer import events
from ddp_smoke.observer.inside import layer
from ddp_smoke.observer.inside.patching import wrap

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
ONE_PATH = "chflags chmod chown mkdir remove removexattr rmdir setxattr truncate utime"
# Python's audit events, and which of their arguments are paths that change.
CHANGED = {f"os.{name}": [0] for name in ONE_PATH.split()} | {"os.link": [0, 1], "os.rename": [0, 1], "os.symlink": [1]}
RANK_NAMES = ["rank", "global_rank", "world_rank", "RANK"]
locked: dict[int, int] = {}  # the inode of each descriptor with a file lock


def is_device(path: str) -> bool:
    return path.startswith("/proc/") or (path.startswith("/dev/") and stat.S_ISCHR(layer.mode_of(path)))


def is_of_a_real_file(descriptor: int) -> bool:
    path = layer.path_of(descriptor)
    return path.startswith("/") and not is_in_the_layer(path) and posix.fstat(descriptor).st_nlink > 0


def is_in_the_layer(path: str) -> bool:
    return f"{os.path.normpath(path)}/".startswith(f"{layer.FOLDER}/")


def refuse_real_writes(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. It sees io.FileIO, the module posix, and functions imported before they were replaced."""
    if event == "open":
        path, _, flags = arguments
        is_harmless = isinstance(path, int) or not flags & WRITE_FLAGS or is_device(os.fsdecode(path))
        paths = [] if is_harmless else [path]
    elif event in CHANGED:
        paths = [arguments[index] for index in CHANGED[event]]
    else:
        return
    for path in paths:
        if is_of_a_real_file(path) if isinstance(path, int) else not is_in_the_layer(os.fsdecode(path)):
            raise PermissionError(errno.EACCES, "smoke cannot redirect this write, so it refuses it", path)


def holds_a_lock() -> bool:
    for descriptor, inode in list(locked.items()):
        with suppress(OSError):
            if posix.fstat(descriptor).st_ino == inode:
                return True
    return False


def rank_variables(at: str) -> dict[str, int]:
    """The variables that the user's line could test."""
    frame: Any = sys._getframe()
    while frame and f"{frame.f_code.co_filename}:{frame.f_lineno}" != at:
        frame = frame.f_back
    names = {**frame.f_globals, **frame.f_locals} if frame else {}
    return {name: names[name] for name in RANK_NAMES if type(names.get(name)) is int}


def record(entry: layer.Entry, replaces: bool) -> None:
    if is_in_the_layer(entry.path) or holds_a_lock():
        return
    at = next(iter(events.user_lines()), "")
    dist: Any = sys.modules.get("torch.distributed")
    has_group = hasattr(dist, "is_initialized") and dist.is_initialized()
    events.record("wrote", at=at, path=entry.path, replaces=replaces, has_group=has_group, ranks=rank_variables(at))


def watch_lock(lock: Any, file: Any, operation: int, *rest: Any) -> None:
    lock(file, operation, *rest)
    descriptor = file if isinstance(file, int) else file.fileno()
    locked.pop(descriptor, None)
    if operation & fcntl.LOCK_EX:
        locked[descriptor] = posix.fstat(descriptor).st_ino


def install() -> None:
    sys.addaudithook(refuse_real_writes)
    wrap(fcntl, "flock")(watch_lock)
    wrap(fcntl, "lockf")(watch_lock)
