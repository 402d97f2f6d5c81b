"""Pairs the ranks' collectives, as NCCL does: the n-th call on a group with every other member's n-th."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ddp_smoke.observer.events import Event, Process, Run

Calls = dict[int, list[Event]]  # of each member of one group


@dataclass(frozen=True)
class Hang:
    calls: dict[int, Event | None]  # what each rank does at that point, with None for one that has ended
    earlier: list[dict[int, Event]]  # the pairs just before it that came from different lines, latest first


def current_ranks(run: Run) -> dict[int, Process]:
    """A script may start its ranks several times. There are none while only some have started again."""
    starts: dict[int, int] = defaultdict(int)
    latest = {}
    for process in sorted(run.ranks, key=lambda each: each.of("joined")[0].time):
        starts[process.rank or 0] += len(process.of("joined"))
        latest[process.rank or 0] = process
    return dict(sorted(latest.items())) if len(set(starts.values())) == 1 else {}


def calls_by_group(ranks: dict[int, Process]) -> dict[str, Calls]:
    """Without the groups that threads use, whose order is not known."""
    groups: dict[str, Calls] = {}
    threaded = set()
    for rank, process in ranks.items():
        for call in process.of("collective"):
            if call.group not in groups:
                groups[call.group] = {member: [] for member in call.members if member in ranks}
            groups[call.group].setdefault(rank, []).append(call)
            if not call.is_in_main_thread:
                threaded.add(call.group)
    return {name: calls for name, calls in groups.items() if name not in threaded}


def has_ended(process: Process) -> bool:
    """By its own choice. One that failed leaves the others waiting too, but that is not their fault."""
    last = process.of("joined", "collective", "ended")[-1]
    return last.kind == "ended" and not process.of("error", "gave_up")


def row(calls: Calls, index: int) -> dict[int, Event]:
    return {rank: own[index] for rank, own in calls.items() if index < len(own)}


def parted_before(calls: Calls, index: int) -> list[dict[int, Event]]:
    rows = []
    for earlier in reversed(range(index)):
        if len({tuple(call.stack) for call in row(calls, earlier).values()}) == 1:
            break
        rows.append(row(calls, earlier))
    return rows


def first_hang_in(calls: Calls, ended: set[int]) -> Hang | None:
    for index in range(max(map(len, calls.values()))):
        made = row(calls, index)
        gone = ended & (calls.keys() - made.keys())
        if gone or len({(call.name, call.agreed) for call in made.values()}) > 1:
            return Hang({**made, **dict.fromkeys(gone)}, parted_before(calls, index))
    return None


def deadlock(ranks: dict[int, Process], groups: dict[str, Calls]) -> Hang | None:
    """Ranks that wait for each other in different groups."""
    last = {rank: call for rank, process in ranks.items() for call in process.of("collective")[-1:]}
    waits_for = {}
    for rank, call in last.items():
        if call.group in groups and not call.is_async:
            calls = groups[call.group]
            waits_for[rank] = {other for other in calls if len(calls[other]) < len(calls[rank])}
    while free := [rank for rank, others in waits_for.items() if not others & waits_for.keys()]:
        del waits_for[free[0]]
    return Hang({rank: last[rank] for rank in waits_for}, []) if waits_for else None


def first_hang(ranks: dict[int, Process]) -> Hang | None:
    groups = calls_by_group(ranks)
    ended = {rank for rank, process in ranks.items() if has_ended(process)}
    hangs = filter(None, (first_hang_in(calls, ended) for calls in groups.values()))
    earliest = min(hangs, key=lambda hang: max(call.time for call in hang.calls.values() if call), default=None)
    return earliest or deadlock(ranks, groups)
