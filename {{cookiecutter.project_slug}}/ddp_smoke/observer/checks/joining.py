"""Ranks that wait in init_process_group for processes that will never come."""

from __future__ import annotations

import os
import re
import shlex
import time
from contextlib import suppress
from pathlib import Path

from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding

THIS_MACHINE = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0")
SEVERAL_NODES = re.compile(r"--\S*(nodes|machines)[= ](?!1\b)\d")
BYSTANDERS = re.compile(r"multiprocessing\.resource_tracker|^tee\0")


def is_last(process: Process | None, kind: str, later: str) -> bool:
    return process is not None and [event.kind for event in process.of(kind, later)[-1:]] == [kind]


def waiting(run: Run) -> dict[int, Event]:
    return {pid: each.of("joining")[-1] for pid, each in run.processes.items() if is_last(each, "joining", "joined")}


def living() -> dict[int, int]:
    """Each process's parent. Without /proc this is empty, and nothing is certain."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            status, parent = path.read_text().rpartition(")")[2].split()[:2]
            if status != "Z":
                parents[int(path.parent.name)] = int(parent)
    return parents


def cannot_meet(joiners: list[Event]) -> bool:
    first = joiners[0]
    ranks = {each.rank for each in joiners if each.port == first.port}
    return not ranks >= set(range(first.world_size)) or misses_torchrun(first)


def misses_torchrun(event: Event) -> bool:
    """Under torchrun no rank opens the port, since torchrun serves its own."""
    return bool(event.agent_port and event.port and event.port != event.agent_port)


def stuck_now(run: Run) -> list[Event]:
    """The waiting ranks, if they cannot meet and no process of the command can start another."""
    joiners = waiting(run)
    if not joiners or not cannot_meet([*joiners.values()]) or any(each.of("error") for each in run.processes.values()):
        return []
    parents = living()
    top = next(iter(joiners))
    while top in parents and parents[top] != os.getpid():
        top = parents[top]
    family = [top]
    for pid in family:
        children = [child for child, parent in parents.items() if parent == pid]
        family += children
        try:
            words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
        except OSError:
            return []
        is_shell = "python" not in words.partition("\0")[0] or "observer.guard" in words
        is_launcher = is_shell or is_last(run.processes.get(pid), "waits_for_children", "waited_for_children")
        if not (pid in joiners or (children and is_launcher) or BYSTANDERS.search(words)):
            return []
    return sorted(joiners.values(), key=lambda each: each.rank) if joiners.keys() <= set(family) else []


def is_stuck(run: Run) -> bool:
    """It looks twice, since a launcher needs a moment to start a rank, or to see that one has died."""
    if not (first := stuck_now(run)):
        return False
    time.sleep(1)
    run.read_events()
    if stuck_now(run) != first:
        return False
    for pid, event in waiting(run).items():  # noted now, since they are gone when the checks run
        run.processes[pid].events.append(Event(kind="never_joins", time=time.time(), at=event.at))
    return True


def command_for(event: Event, launcher: str) -> str:
    script = os.path.relpath(event.argv[0]) if os.path.isabs(event.argv[0]) else event.argv[0]
    words = [word for word in event.argv[1:] if not re.match("--local[-_]rank=", word)]
    return f"{launcher} {shlex.join([script, *words])}"


def spawn_under_torchrun(run: Run) -> Finding | None:
    for event in (event for process in run.processes.values() for event in process.of("joining")):
        if event.torchrun and event.spawn:
            total = event.torchrun * event.spawn["count"]
            if total > event.world_size > 1 or misses_torchrun(event):
                text = (
                    f"mp.spawn runs under torchrun. torchrun starts {event.torchrun} process(es) and each starts "
                    f"{event.spawn['count']} more, for a world_size of {event.world_size}.\n"
                    "On GPUs they claim the same ranks, or wait on a port that nobody opens, so the run hangs or fails."
                )
                fix = f"# The script starts its own ranks, so run it without torchrun:\n{command_for(event, 'python')}"
                if event.port == event.agent_port:
                    fix = fix.replace("\npython", f"\nMASTER_ADDR=127.0.0.1 MASTER_PORT={event.port} python")
                return Finding("FAIL", text, (event.spawn["at"],), fix)
    return None


def with_torchrun(event: Event) -> str:
    return (
        "# Remove any lines that set MASTER_ADDR, MASTER_PORT, RANK or WORLD_SIZE, and join with:\n"
        'torch.distributed.init_process_group("nccl")\n'
        "rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()\n"
        f"# Start it with: {command_for(event, f'torchrun --nproc_per_node={event.world_size}')}"
    )


def too_few(run: Run, first: Event, count: int) -> Finding:
    size, at = first.world_size, (first.at,)
    text = f"world_size is {size}, but only {count} process(es) call init_process_group."
    is_one_machine = first.torchrun or THIS_MACHINE.fullmatch(first.host or "")
    if SEVERAL_NODES.search(" ".join(run.command)) or not is_one_machine:
        advice = (
            "The others may be on other machines.\nGive smoke a command for one machine, with 127.0.0.1 as address."
        )
        return Finding("skip", f"{text} {advice}", at)
    text += f'\nOn GPUs they wait until the time-out, with a message such as "{count}/{size} clients joined".'
    started = first.spawn["count"] if first.spawn else first.torchrun
    if started >= size:
        return Finding("FAIL", text, at, "# Call init_process_group in every process, outside any `if` on the rank.")
    if first.is_child:
        fix = f"world_size = {count}  # wherever the script sets it. Or start {size} processes"
        return Finding("FAIL", text, (*at, first.spawn["at"]) if first.spawn else at, fix)
    return Finding("FAIL", text, at, with_torchrun(first))


def never_joins(run: Run) -> Finding | None:
    joiners = [each.of("joining")[-1] for each in run.processes.values() if each.of("never_joins")]
    if not joiners:
        return None
    first, size = joiners[0], joiners[0].world_size
    ranks, ports = sorted(each.rank for each in joiners), sorted({str(each.port) for each in joiners})
    if misses_torchrun(first):
        text = f"The ranks wait on port {first.port}, which nobody opens: under torchrun they must use torchrun's port."
        fix = with_torchrun(first)
    elif len(ports) > 1:
        text = f"The ranks look for each other on different ports: {', '.join(ports)}."
        fix = 'os.environ["MASTER_PORT"] = "29500"  # one port, the same in every rank'
    elif len(joiners) >= size:
        text = f"The processes join as ranks {ranks}, but each rank from 0 to {size - 1} is needed once."
        own = f'torch.distributed.init_process_group("nccl", rank=rank, world_size={size})  # each with its own rank'
        fix = with_torchrun(first) if first.torchrun else own
    else:
        return too_few(run, first, len(joiners))
    return Finding("FAIL", f"{text}\nOn GPUs they wait until the time-out.", (first.at,), fix)
