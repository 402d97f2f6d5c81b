"""Examine a training command: run it briefly on the CPU, with pretend GPUs, and say what is wrong with it."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ddp_smoke.observer import events, outcome
from ddp_smoke.observer.checks import files, hangs, launch, results
from ddp_smoke.observer.events import Event, Run
from ddp_smoke.observer.findings import Finding, shown
from ddp_smoke.observer.processes import started

CHECKS = [launch, hangs, results, files]
BATCHES = 16
SECONDS_BETWEEN_REPORTS = 20
ASKS_FOR_GPUS = re.compile(
    r"--(?:nproc[-_]per[-_]node|nproc|nprocs|num[-_]processes|num[-_]gpus|n_?gpus?|gpus|(?:trainer\.)?devices|world[-_]size)"
    r"[= ](\d+)(?!\S)"
)
ISOLATES_PYTHON = re.compile(r"\bpython[\d.]*(?: -[WX] ?\S+| -[bBdOPqRsuv]+)* (-[bBdOPqRsuv]*[IES])")
OF_A_LAUNCHER = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)$|ROLE_NAME$|TORCHELASTIC_|PET_|SLURM_|OMPI_COMM_WORLD_|PMIX?_"
)


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    obstacle: str = ""  # why the command could not be examined to the end

    @property
    def status(self) -> int:
        if has_fail(self.findings):
            return 1
        return 2 if self.obstacle else 0


def has_fail(findings: list[Finding]) -> bool:
    return any(finding.verdict == "FAIL" for finding in findings)


def gpus_asked_for(command: list[str]) -> int:
    """One GPU is never assumed, since `--world-size 1` often counts nodes."""
    counts = [int(count) for count in ASKS_FOR_GPUS.findall(" ".join(command))]
    return next((count for count in counts if count > 1), 2)


def without_surrounding_job(env: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if not OF_A_LAUNCHER.match(name)}
    if "MASTER_ADDR" in kept:
        kept["MASTER_ADDR"] = "127.0.0.1"
    if "TORCHELASTIC_RUN_ID" in env:  # that job listens on its port
        kept.pop("MASTER_PORT", None)
    return kept


def environment(run: Run, batches: int, are_gpus_given: bool) -> dict[str, str]:
    path = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // run.gpus))}
    own = {events.FOLDER: str(run.folder), events.GPUS: str(run.gpus), events.BATCHES: str(batches)}
    own |= {events.GPUS_GIVEN: "1"} if are_gpus_given else {}
    return threads | without_surrounding_job(os.environ) | own | {"PYTHONPATH": os.pathsep.join(path)}


def is_certain(run: Run) -> bool:
    return any(topic.is_certain(run) for topic in CHECKS if hasattr(topic, "is_certain"))


def follow(run: Run, process: subprocess.Popen[bytes], shortens: bool) -> int | None:
    """Read events until there is no more to learn. Return the command's exit status, if it has ended."""
    start, reports, was_decided = time.monotonic(), 1, False
    while True:
        time.sleep(0.5 if was_decided else 0.2)  # the other ranks get time to reach their lines
        status = process.poll()
        run.read_events()
        is_decided = is_certain(run) or outcome.has_failed(run, status)
        if status is not None or (is_decided and was_decided):
            return status
        was_decided = is_decided
        if shortens and not is_decided and outcome.all_wait(run):
            return None
        if shortens and not is_decided and outcome.has_seen_enough(run):
            for each in outcome.trainers(run):
                each.events.append(Event(kind="enough", time=time.time(), at=""))
            return None
        if shortens and time.monotonic() - start > reports * SECONDS_BETWEEN_REPORTS:
            places = "".join(f"\n      {shown(place)}" for place in outcome.positions(run))
            print(f"...   still running after {reports * SECONDS_BETWEEN_REPORTS} s{places}", file=sys.stderr)
            reports += 1


def report_on(run: Run, status: int | None) -> Report:
    causes = launch.check(run)
    if not has_fail(causes):  # after a wrong launch, what hangs is only its effect
        causes += hangs.check(run)
    found = causes + [finding for topic in (results, files, outcome) for finding in topic.check(run)]
    if has_fail(causes):
        return Report(found)
    if launch.is_certain(run):
        return Report(found, "The command cannot start here, for the reason above.")
    return Report(found, "" if is_certain(run) and has_fail(found) else outcome.why_it_could_not_run(run, status))


def observe(
    command: list[str], gpus: int | None, batches: int = BATCHES, folder: Path | None = None, shortens: bool = True
) -> Report:
    """Epochs get about `batches` batches, or all for 0. Unless it `shortens`, the command runs to its end."""
    if not shutil.which(command[0]):
        return Report([], f"There is no command `{command[0]}`. Give the whole command, as in `python train.py`.")
    if found := ISOLATES_PYTHON.search(" ".join(command)):
        return Report(
            [], f"With Python's -{found[1][-1]}, smoke cannot observe it or protect your files. Leave it out."
        )
    batches = batches if shortens else 0
    with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="smoke-") as name:
        run = Run(command, gpus or gpus_asked_for(command), Path(name))
        (run.folder / "events").mkdir()
        with started(command, environment(run, batches, bool(gpus)), run.folder) as process:
            status = follow(run, process, shortens)
        report = report_on(run, status)
    needs_whole_epochs = hangs.is_doubtful(run) or (report.obstacle and outcome.may_need_whole_epochs(run, status))
    if folder or not batches or not needs_whole_epochs:
        return report
    print("...   short epochs may not suit this script, so it runs again with whole ones", file=sys.stderr)
    whole = observe(command, gpus, batches=0)
    error = outcome.first_error(run)
    if error and whole.status == 0 and not hangs.is_doubtful(run):
        text = f"With short epochs the script raised {error.text}\nWith whole ones it did not, as far as it ran."
        return replace(whole, findings=[*whole.findings, Finding("note", text, (error.at,))])
    return whole


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage="%(prog)s [--gpus N] [--batches N] -- COMMAND...", description=__doc__)
    parser.add_argument("--gpus", type=int, help="pretend GPUs (default: as many as the command asks for, else 2)")
    parser.add_argument("--batches", type=int, default=BATCHES, help="batches per epoch, roughly; 0 for whole epochs")
    parser.add_argument("command", nargs="+", help="the command that you train with")
    arguments = parser.parse_args(argv)
    if (arguments.gpus is not None and arguments.gpus < 1) or arguments.batches < 0:
        parser.error("--gpus must be 1 or more, and --batches 0 or more")
    start = time.monotonic()
    try:
        report = observe(arguments.command, arguments.gpus, arguments.batches)
    except KeyboardInterrupt:
        print("smoke: interrupted", file=sys.stderr)
        sys.exit(130)
    verdict = ["PASSED in", "FAILED in", "COULD NOT EXAMINE the command, after"][report.status]
    last_line = f"smoke: {verdict} {time.monotonic() - start:.0f} s"
    print(*report.findings, *filter(None, [report.obstacle]), last_line, sep="\n")
    sys.exit(report.status)
