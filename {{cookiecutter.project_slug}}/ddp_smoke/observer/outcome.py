"""When the command has been observed long enough, and what to say of how it ended."""

from __future__ import annotations

import itertools
import re
import time

from ddp_smoke.observer.checks.joining import is_last
from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding, shown

EPOCHS, STEPS = 3, 200  # either is enough
SECONDS_TO_END_BY_ITSELF = 5
SECONDS_OF_TRAINING = {30: 3, 45: 1, 180: 0}  # after so many seconds, so many steps are enough
SECONDS_OF_SILENCE = 20
IDLE_CPU_SHARE = 0.05
FROM_SHORT_EPOCHS = re.compile("ZeroDivisionError|StopIteration|IndexError|AssertionError|ValueError|UnboundLocalError")
FROM_ANOTHER_PROCESS = re.compile(
    "ChildFailedError|ProcessRaisedException|ProcessExitedException|(closed|reset) by peer"
)


def trainers(run: Run) -> list[Process]:
    return [process for process in run.processes.values() if process.of("training", "step")]


def epochs_of(process: Process) -> int:
    """Its passes over a loader in which an optimizer stepped, without the current one."""
    kinds = [event.kind for event in process.of("loop", "step")]
    return sum(pair == ("step", "loop") for pair in itertools.pairwise(kinds))


def is_far(process: Process) -> bool:
    if not process.of("step"):  # its short epochs may all end before a step
        start = process.of("training")[0].time
        return sum(end.time > start for end in process.of("loop_end")) > 2 * EPOCHS
    return epochs_of(process) > EPOCHS or len(process.of("step")) > STEPS


def has_seen_enough(run: Run) -> bool:
    """The observer ends all processes at once, since a rank that ended by itself would look like a hang."""
    if not trainers(run):
        return False
    seconds = time.time() - run.of("training", "step")[0].time
    steps = [len(process.of("step")) for process in trainers(run)]
    if any(seconds > limit and max(steps) >= least for limit, least in SECONDS_OF_TRAINING.items()):
        return True
    return all(map(is_far, trainers(run))) and seconds > SECONDS_TO_END_BY_ITSELF


def first_error(run: Run) -> Event | None:
    return min(run.of("error"), key=lambda error: bool(FROM_ANOTHER_PROCESS.search(error.text)), default=None)


def has_failed(run: Run, status: int | None) -> bool:
    return bool(status) or any(rank.of("error") for rank in run.ranks)


def was_shortened(run: Run) -> bool:
    was_cut = any(end.batches < end.length for end in run.of("loop_end"))
    return was_cut or any(loop.short != loop.length for loop in run.of("loop"))


def may_need_whole_epochs(run: Run, status: int | None) -> bool:
    """As for `i % (len(loader) // 100)`, or for accumulation over more batches than a short epoch has."""
    if has_failed(run, status):
        error = first_error(run)
        return was_shortened(run) and bool(error and FROM_SHORT_EPOCHS.search(error.text))
    return was_shortened(run) and not run.of("step") and bool(trainers(run))


def stood_still(run: Run) -> bool:
    """Whether, for long before smoke ended it, no process took a batch or a step, or called a collective."""
    last = [events[-1].time for events in (run.of("loop", "batch", "step", "collective"), run.of("enough")) if events]
    return len(last) == 2 and last[1] - last[0] > SECONDS_OF_SILENCE


def has_long_waited(process: Process) -> bool:
    """For other ranks, without computing or doing anything else."""
    waits = list(itertools.takewhile(lambda event: getattr(event, "is_waiting", False), reversed(process.events)))
    earlier = next((event for event in waits if waits[0].time - event.time > SECONDS_OF_SILENCE), None)
    if not earlier:
        return False
    return waits[0].cpu_seconds - earlier.cpu_seconds < IDLE_CPU_SHARE * SECONDS_OF_SILENCE


def all_wait(run: Run) -> bool:
    """A process that still loads its data, or sleeps, may yet come."""
    processes = [
        each
        for each in run.processes.values()
        if each.of("joining", "position")
        and each.events[-1].kind != "ended"
        and (each.of("joining") or not is_last(each, "waits_for_children", "waited_for_children"))
    ]
    return bool(processes) and all(map(has_long_waited, processes))


def positions(run: Run) -> tuple[str, ...]:
    """The lines at which the ranks were last seen, or before there are any, the newest process."""
    processes = run.ranks or [run.processes[pid] for pid in sorted(run.processes)[::-1]]
    places = [event.at for process in processes for event in process.of("position")[-1:] if event.at]
    return tuple(dict.fromkeys(places if run.ranks else places[:1]))


def why_it_could_not_run(run: Run, status: int | None) -> str:
    if not run.processes:
        return f"`{run.command[0]}` started no Python that smoke could observe. Python's -I and -E shut smoke out."
    if has_failed(run, status):
        if error := first_error(run):
            return f"The script stopped with an error, here on the CPU:\n\n{error.traceback}"
        output = (run.folder / "output").read_text(errors="replace").splitlines()
        return "\n".join([f"The command ended with status {status}. Its last output:\n", *output[-60:]])
    return why_it_did_not_train(run)


def why_it_did_not_train(run: Run) -> str:
    if all_wait(run):
        text = f"Every rank waited for the others for {SECONDS_OF_SILENCE} s, and none computed. It seems to hang at:"
        return "\n    ".join([text, *map(shown, positions(run))])
    if not run.of("step"):
        return "No optimizer stepped, so the training was not examined. Give the command that trains."
    if stood_still(run):
        text = "Training made no progress. Smoke cannot tell whether it hangs or is only slow on the CPU. It was at:"
        return "\n    ".join([text, *map(shown, positions(run))])
    return ""


def check(run: Run) -> list[Finding]:
    found = []
    if run.of("step") and len(run.ranks) < 2:
        text = (
            "The command ran as one process, so nothing was compared between ranks. Give the command for several GPUs."
        )
        found.append(Finding("note", text))
    if run.of("enough") and run.of("step"):
        steps = max(len(process.of("step")) for process in trainers(run))
        found.append(Finding("skip", f"What the script does after step {steps}: smoke ended it there."))
    return found
