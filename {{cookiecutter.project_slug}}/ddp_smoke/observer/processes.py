"""Starting the command, and ending every process of it."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def started(command: list[str], env: Mapping[str, str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to `folder`/output. On leaving, no process of it lives."""
    with (folder / "output").open("ab") as output:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        for path in (folder / "events").iterdir():
            with suppress(OSError):
                os.kill(int(path.name), signal.SIGKILL)
        process.kill()
        process.wait()
