"""Events: each process appends them to a file of its own, and the observer reads them while the command runs."""

from __future__ import annotations

import json
import os
import sys
import sysconfig
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

FOLDER = "DDP_SMOKE_FOLDER"  # this variable names the observer's temporary folder
GPUS = "DDP_SMOKE_GPUS"  # and this one, the number of pretend GPUs
GPUS_GIVEN = "DDP_SMOKE_GPUS_GIVEN"  # this one is "1" if the user gave that number
BATCHES = "DDP_SMOKE_BATCHES"  # and this one, the length of a shortened epoch, or 0 for whole epochs
NOT_THE_USERS = ("-packages", sysconfig.get_path("stdlib"), str(Path(__file__).parent), "<")
Event = SimpleNamespace  # its kind, time, `at`, and the fields given to `record`


def is_the_users(path: str) -> bool:
    return not any(part in path for part in NOT_THE_USERS)


def user_lines(frame: FrameType | None = None) -> list[str]:
    """Where the calling thread stands outside the libraries, innermost first, as file:line."""
    lines = []
    frame = frame or sys._getframe(1)
    while frame:
        if is_the_users(frame.f_code.co_filename):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return lines


def record(kind: str, **fields: Any) -> None:
    """`at` is the user's innermost line, unless it is given. The write is not buffered, so a kill loses nothing."""
    event = {"kind": kind, "time": time.time(), "at": next(iter(user_lines()), "")} | fields
    with open(Path(os.environ[FOLDER], "events", str(os.getpid())), "ab", buffering=0) as file:
        file.write(json.dumps(event, default=str).encode() + b"\n")


@dataclass
class Process:
    pid: int
    events: list[Event] = field(default_factory=list)
    bytes_read: int = 0

    def of(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    @property
    def rank(self) -> int | None:
        """None for a launcher, a loader worker, or a process that has yet to join."""
        return next((event.rank for event in self.events if event.kind == "joined"), None)


@dataclass
class Run:
    """What has been seen of the command so far."""

    command: list[str]
    gpus: int
    folder: Path
    processes: dict[int, Process] = field(default_factory=dict)

    @property
    def ranks(self) -> list[Process]:
        return sorted((each for each in self.processes.values() if each.rank is not None), key=lambda x: x.rank or 0)

    def of(self, *kinds: str) -> list[Event]:
        """The events of all processes, earliest first."""
        return sorted((event for each in self.processes.values() for event in each.of(*kinds)), key=lambda x: x.time)

    def read_events(self) -> None:
        for path in (self.folder / "events").iterdir():
            process = self.processes.setdefault(int(path.name), Process(int(path.name)))
            with path.open("rb") as file:
                file.seek(process.bytes_read)
                lines = [line for line in file if line.endswith(b"\n")]
            process.bytes_read += sum(map(len, lines))
            process.events += [Event(**json.loads(line)) for line in lines]
