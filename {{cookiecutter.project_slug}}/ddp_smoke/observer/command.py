"""Examine a training command: run it briefly on the CPU, with pretend GPUs, and say what is wrong with it."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ddp_smoke.observer import events
from ddp_smoke.observer.checks import files, hangs, launch, results
from ddp_smoke.observer.events import Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.processes import started


def observe(command: list[str], gpus: int) -> tuple[list[Finding], int]:
    """Return the findings, and the exit status: 1 for a FAIL, and 2 if the command could not be examined."""
    with tempfile.TemporaryDirectory(prefix="smoke-") as name:
        run = Run(command, gpus, Path(name))
        (run.folder / "events").mkdir()
        path = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {events.FOLDER: name, events.GPUS: str(gpus), "PYTHONPATH": os.pathsep.join(path)}
        with started(command, env, run.folder) as process:
            deadline = time.monotonic() + 40
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
        run.read_events()
        found = [finding for topic in (launch, hangs, results, files) for finding in topic.check(run)]
        if process.returncode:
            print((run.folder / "output").read_text(errors="replace"))
    return found, int(any(finding.verdict == "FAIL" for finding in found))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args(argv)
    found, status = observe(arguments.command, arguments.gpus)
    print(*found, sep="\n")
    sys.exit(status)
