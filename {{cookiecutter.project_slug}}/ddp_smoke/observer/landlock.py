"""Linux's Landlock, since 5.13: a process gives up the right to write, for itself and all that it starts."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # system calls
ASK_VERSION, PATH_BENEATH, NO_NEW_PRIVILEGES = 1, 1, 38
WRITE_FILE, MAKE_AND_REMOVE, MOVE, TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14
SIGNALS = 1 << 1


def call(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def version() -> int:
    """0 where the system has no Landlock."""
    try:
        return call("syscall", CREATE_RULESET, 0, 0, ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def restrict_writes_to(folder: str, version: int) -> None:
    of_files = WRITE_FILE | (TRUNCATE if version >= 3 else 0)
    everything = of_files | MAKE_AND_REMOVE | (MOVE if version >= 2 else 0)
    scope = SIGNALS if version >= 6 else 0  # so a script's `pkill python` does not reach the user's other jobs
    attributes = struct.pack("=QQQ", everything, 0, scope)
    ruleset = call("syscall", CREATE_RULESET, attributes, len(attributes), 0)
    # Loader workers and locks need shared memory.
    allowed = {folder: everything, "/dev/shm": everything, "/dev": of_files, "/proc": of_files}
    for path in filter(os.path.isdir, allowed):
        rule = struct.pack("=Qi", allowed[path], os.open(path, os.O_RDONLY))
        call("syscall", ADD_RULE, ruleset, PATH_BENEATH, rule, 0)
    call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", RESTRICT_SELF, ruleset, 0)
