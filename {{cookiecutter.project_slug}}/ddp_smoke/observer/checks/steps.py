"""Loops in which the ranks take unequal numbers of steps."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ddp_smoke.observer import source
from ddp_smoke.observer.events import Event, Process
from ddp_smoke.observer.findings import Finding


@dataclass
class Pass:
    """One rank's pass over a loader."""

    start: Event
    is_first: bool
    end: Event | None = None
    calls: list[Event] = field(default_factory=list)  # the collectives within it
    reductions: int = 0  # of gradients, until the next pass at this line starts
    is_followed: bool = False  # by such a pass

    @property
    def length(self) -> int | None:
        return self.end.length if self.end else self.start.length

    @property
    def batches(self) -> int | None:
        return self.end.batches if self.end else self.start.short

    @property
    def has_a_call_in_every_batch(self) -> bool:
        lines = Counter((call.name, call.at) for call in self.calls)
        return max(lines.values(), default=0) >= max(1, self.batches or 0)


Epoch = dict[int, Pass]  # every rank's n-th pass at one line


def passes_of(process: Process) -> dict[str, list[Pass]]:
    passes: dict[str, list[Pass]] = defaultdict(list)
    for event in process.of("loop", "loop_end", "collective"):
        if event.kind == "loop":
            for earlier in passes[event.at][-1:]:
                earlier.is_followed = True
            passes[event.at].append(Pass(event, is_first=not passes[event.at]))
        elif event.kind == "loop_end":
            passes[event.at][-1].end = event
        else:
            for own in passes.values():
                own[-1].reductions += event.name == "gradients"
                if not own[-1].end:
                    own[-1].calls.append(event)
    # One function often serves training, and validation on one rank.
    return defaultdict(list, {line: [each for each in own if each.calls] for line, own in passes.items()})


def epochs_with_collectives(ranks: dict[int, Process]) -> list[Epoch]:
    passes = {rank: passes_of(process) for rank, process in ranks.items()}
    lines = dict.fromkeys(line for own in passes.values() for line in own)
    rows = [row for line in lines for row in zip(*(own[line] for own in passes.values()), strict=False)]
    return [dict(zip(passes, row, strict=True)) for row in rows]


def has_unequal_lengths(epoch: Epoch) -> bool:
    """A stream may not have been counted to its end."""
    counted = [each for each in epoch.values() if each.length is not None]
    exact = [each.length or 0 for each in counted if not each.end or each.end.is_exact]
    return bool(exact) and any((each.length or 0) > min(exact) for each in counted)


def is_as_in_a_real_run(epoch: Epoch) -> bool:
    """Whether what the loop did with short lengths is what it does with the true ones."""
    if all(each.batches == each.length for each in epoch.values()):
        return True
    is_in_every_batch = any(each.has_a_call_in_every_batch for each in epoch.values())
    return is_in_every_batch and source.takes_every_batch(line_of(epoch))


def has_drifted(epoch: Epoch) -> bool:
    """Each step then pairs with one of another epoch, and the hang comes only at the end of training."""
    passes = epoch.values()
    trains = any(call.name == "gradients" for each in passes for call in each.calls)
    return trains and all(each.is_followed for each in passes) and len({each.reductions for each in passes}) > 1


def is_cut_alike(epoch: Epoch) -> bool:
    return len({each.batches for each in epoch.values()}) == 1


def is_under_join(epoch: Epoch) -> bool:
    return any(getattr(call, "is_under_join", False) for each in epoch.values() for call in each.calls)


def hides_unequal_lengths(epoch: Epoch) -> bool:
    """Streams are all cut at the same batch."""
    has_ended = all(each.end for each in epoch.values())
    return has_ended and is_cut_alike(epoch) and has_unequal_lengths(epoch) and not is_under_join(epoch)


def is_unfinished(epoch: Epoch) -> bool:
    """Smoke ended the command within the first epoch, and its lengths are unequal."""
    has_ended = any(each.end or each.is_followed or not each.is_first for each in epoch.values())
    is_a_loop = bool(source.loop_at(line_of(epoch)))  # and not next(iter(loader))
    return is_a_loop and not has_ended and has_unequal_lengths(epoch) and not is_under_join(epoch)


def is_cut_apart(epoch: Epoch) -> bool:
    """A rank has run out of batches before the others, as it may not in a real run."""
    has_run_out = any(each.end for each in epoch.values())
    return has_run_out and has_unequal_lengths(epoch) and not is_cut_alike(epoch) and not is_as_in_a_real_run(epoch)


def line_of(epoch: Epoch) -> str:
    return next(iter(epoch.values())).start.at


def lengths_in(epoch: Epoch) -> str:
    counted = {rank: each for rank, each in epoch.items() if each.length is not None}
    more = {rank: "more than " if each.end and not each.end.is_exact else "" for rank, each in counted.items()}
    return ", ".join(f"{more[rank]}{each.length} on rank {rank}" for rank, each in counted.items())


def fix_for(epoch: Epoch) -> str:
    calls = [call for each in epoch.values() for call in each.calls]
    wrapper = source.name_assigned_at(next((call.made_at for call in calls if hasattr(call, "made_at")), ""), "model")
    loop = source.loop_at(line_of(epoch))
    target, batches = (ast.unparse(loop.target), ast.unparse(loop.iter)) if loop else ("batch", "loader")
    if not any(call.name == "gradients" for call in calls):
        if all(call.name == "buffers" for call in calls):
            return f"{wrapper}.module(...)  # evaluate without the wrapper, which broadcasts its buffers"
        return "dist.all_reduce(total)  # once, after the loop; inside it, only add to this rank's total"
    if any(each.start.length is None for each in epoch.values()):
        return f"with {wrapper}.join():  # keep your own collectives outside it\n    for {target} in {batches}:"
    loader = ast.unparse(source.loader_of(loop)) if loop else "loader"
    return (
        f'fewest = torch.tensor(len({loader}), device="cuda")\n'
        "torch.distributed.all_reduce(fewest, op=torch.distributed.ReduceOp.MIN)\n"
        f"for _, {target} in zip(range(int(fewest)), {batches}):"
    )


def unequal_steps(epoch: Epoch, is_certain: bool) -> Finding:
    if has_unequal_lengths(epoch):
        seen, fix = f"The batches of this loop number {lengths_in(epoch)}.", fix_for(epoch)
    else:
        counts = ", ".join(f"{each.reductions} on rank {rank}" for rank, each in epoch.items())
        seen, fix = f"The backward passes of one epoch number {counts}.", SKIP_TOGETHER
    if is_certain:
        effect = (
            "On GPUs, the rank with more waits for the others until NCCL's time-out, at the latest when training ends."
        )
        return Finding("FAIL", f"The ranks take unequal numbers of steps. {seen}\n{effect}", (line_of(epoch),), fix)
    effect = "On GPUs that hangs, unless all ranks stop after the same number of steps, which smoke could not see."
    return Finding("note", f"The ranks may take unequal numbers of steps. {seen}\n{effect}", (line_of(epoch),), fix)


SKIP_TOGETHER = """\
skip = torch.tensor(int(skip), device="cuda")  # your condition for leaving out a batch, or for stopping
torch.distributed.all_reduce(skip, op=torch.distributed.ReduceOp.MAX)
if skip:  # now all ranks agree"""
