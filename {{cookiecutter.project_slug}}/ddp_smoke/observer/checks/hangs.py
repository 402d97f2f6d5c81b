"""Hangs: collectives that do not pair, unequal numbers of steps, and unused parameters."""

from __future__ import annotations

from collections import defaultdict

from ddp_smoke.observer import source
from ddp_smoke.observer.checks import steps
from ddp_smoke.observer.checks.pairing import Hang, calls_by_group, current_ranks, first_hang, row
from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding, short_place

OF_DDP = {
    "DistributedDataParallel": "DDP's constructor",
    "buffers": "DDP's broadcast of buffers in forward",
    "buckets": "DDP's broadcast of its gradient buckets in forward",
    "gradients": "DDP's all-reduce of gradients in backward",
}
ON_GPUS = "On GPUs, NCCL hangs until its time-out, or pairs the wrong calls and gives wrong values."
ALLOWS_UNUSED = "find_unused_parameters=True"
IN_FRAMEWORKS = {
    ".fit(": 'Trainer(..., strategy="ddp_find_unused_parameters_true")',
    ".train(": "TrainingArguments(..., ddp_find_unused_parameters=True)",
    ".prepare": f"Accelerator(kwargs_handlers=[accelerate.DistributedDataParallelKwargs({ALLOWS_UNUSED})])",
}


def named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def unused_parameters(ranks: dict[int, Process]) -> Finding | None:
    seen = {rank: event for rank, process in ranks.items() for event in process.of("unused")[:1]}
    if not seen:
        return None
    first = min(seen.values(), key=lambda event: event.time)
    where = named([rank for rank, event in seen.items() if event.names == first.names])
    names = ", ".join(first.names[:6]) + (f" and {len(first.names) - 6} more" if len(first.names) > 6 else "")
    text = (
        f"Parameters are unused on {where}: {names} got no gradient in this backward pass.\n"
        'On GPUs, DDP waits for them: it hangs, or raises "Expected to have finished reduction" in the next step.\n'
        "If they are never used, remove or freeze them before wrapping the model. If only in some steps:"
    )
    others = [fix for call, fix in IN_FRAMEWORKS.items() if call in source.text_at(first.made_at)]
    fix = source.with_keyword(first.made_at, ALLOWS_UNUSED) or next(iter(others), f"DDP(model, {ALLOWS_UNUSED})")
    return Finding("FAIL", text, tuple(dict.fromkeys([first.at, first.made_at])), fix)


def each_ranks_side(hang: Hang) -> str:
    ranks = defaultdict(list)
    calls = [call for call in hang.calls.values() if call]
    has_several_groups = len({call.group for call in calls}) > 1
    for rank, call in sorted(hang.calls.items()):
        side = "ended without it"
        if call:
            side = OF_DDP.get(call.name, call.name) + (f" ({call.shown})" if differ_in_size(hang) else "")
            side += f" in the group of {named(call.members)}" if has_several_groups else ""
            side += f", at {short_place(call.at)}" if call.at else ""
        ranks[side].append(rank)
    return "\n".join(f"    {named(own)}: {side}" for side, own in ranks.items())


def differ_in_size(hang: Hang) -> bool:
    return len({call and (call.name, call.group) for call in hang.calls.values()}) == 1


def under_a_rank_test(hang: Hang) -> list[tuple[Event, str]]:
    """The calls that stand under `if rank == 0` or the like, with that line. Those with no counterpart come first."""
    rows = [[call for call in hang.calls.values() if call], *(list(pair.values()) for pair in hang.earlier)]
    shared = [set.intersection(*(set(call.stack) for call in calls)) if len(calls) > 1 else set() for calls in rows]
    return [
        (call, place)
        for calls, common in zip(rows, shared, strict=True)
        for call in calls
        for place in call.stack
        if place not in common and source.rank_test_around(place)
    ]


def is_evaluation(call: Event | None) -> bool:
    return bool(call and call.name in ("buffers", "buckets") and not call.is_training)


def without_the_wrapper(call: Event) -> str:
    wrapper = source.name_assigned_at(call.made_at, "model")
    return f"{wrapper}.module(...)  # in place of {wrapper}(...); or pass {wrapper}.module to your validation"


def cause_of(hang: Hang) -> tuple[str, list[str], str]:
    """The first sentence, more of the user's lines, and the fix."""
    calls = [call for call in hang.calls.values() if call]
    guarded = under_a_rank_test(hang)
    places = [place for call, own in guarded[:1] for place in (call.at, own)]
    if evaluating := next(filter(is_evaluation, calls), None):
        return "Only some ranks evaluate through the DDP wrapper.", places, without_the_wrapper(evaluating)
    if differ_in_size(hang) and not (guarded and len({call.at for call in calls}) > 1):
        text, fix = size_mismatch(calls)
        return text, [], fix
    if len({call.group for call in calls}) > 1 or (len({place for _, place in guarded}) > 1 and are_branches(guarded)):
        return "The ranks call collectives in a different order.", places, "# Make the same calls in the same order."
    if guarded:
        test, line = source.rank_test_around(places[1]), source.code_at(places[1]).splitlines()[0]
        return (
            "Some ranks skip a collective.",
            places,
            f"{line}  # on every rank, outside the `if`\nif {test}:\n    ...",
        )
    if any(call.name in OF_DDP and getattr(call, "is_training", False) for call in calls):
        text = "The ranks take unequal numbers of steps, or only some of them call a collective."
        return text, [], steps.SKIP_TOGETHER
    return "Some ranks skip a collective, or call it in another order.", [], steps.SKIP_TOGETHER


def are_branches(guarded: list[tuple[Event, str]]) -> bool:
    """Whether the first two calls stand in the `if` and the `else` of one test."""
    (first, first_place), (second, second_place) = guarded[:2]
    is_one_test = source.rank_test_around(first_place) == source.rank_test_around(second_place)
    return is_one_test and first.name != second.name


def size_mismatch(calls: list[Event]) -> tuple[str, str]:
    if calls[0].name in OF_DDP:
        return "The ranks wrap different models.", "# Take the model's sizes from the whole dataset, not from a shard."
    text = "The ranks give a collective different shapes, types or sources."
    if "gather" not in calls[0].name:
        return text, "# Make the tensor with the same shape and dtype, and name the same src or dst, on every rank."
    parts, tensor = source.arguments_at(calls[0].at, "all_gather") or ["parts", "tensor"]
    return text, (
        f"{parts} = [None] * torch.distributed.get_world_size()\n"
        f"torch.distributed.all_gather_object({parts}, {tensor}.cpu())  # it allows any shape"
    )


def explain(hang: Hang, epochs: list[steps.Epoch]) -> Finding:
    calls = [call for call in hang.calls.values() if call]
    lines = [call.at for call in calls]
    for epoch in filter(steps.has_unequal_lengths, epochs):
        is_within = any(call in each.calls for each in epoch.values() for call in calls)
        if is_within and any(each.end for each in epoch.values()):
            found = steps.unequal_steps(epoch, is_certain=True)
            text = f"{found.text}\n{each_ranks_side(hang)}"
            return Finding("FAIL", text, tuple(dict.fromkeys([*found.at, *lines])), found.fix)
    cause, places, fix = cause_of(hang)
    return Finding("FAIL", f"{cause}\n{each_ranks_side(hang)}\n{ON_GPUS}", tuple(dict.fromkeys(places + lines)), fix)


def doubtful_epoch(ranks: dict[int, Process]) -> steps.Epoch | None:
    if not first_hang(ranks) or unused_parameters(ranks):
        return None
    return next(filter(steps.is_cut_apart, steps.epochs_with_collectives(ranks)), None)


def is_doubtful(run: Run) -> bool:
    """Whether the ranks may hang only because their loaders were cut to different lengths."""
    return bool(doubtful_epoch(current_ranks(run)))


def failure(ranks: dict[int, Process]) -> Finding | None:
    if unused := unused_parameters(ranks):
        return unused
    epochs = steps.epochs_with_collectives(ranks)
    for epoch in epochs:
        is_unequal = steps.has_drifted(epoch) or steps.hides_unequal_lengths(epoch)
        if is_unequal and steps.is_as_in_a_real_run(epoch) and source.takes_every_batch(steps.line_of(epoch)):
            return steps.unequal_steps(epoch, is_certain=True)
    hang = first_hang(ranks)
    return explain(hang, epochs) if hang else None


def is_certain(run: Run) -> bool:
    """That the command need not go on."""
    return bool(failure(current_ranks(run)))


def suspicions(ranks: dict[int, Process]) -> list[Finding]:
    for epoch in steps.epochs_with_collectives(ranks):
        is_unequal = steps.has_drifted(epoch) or steps.hides_unequal_lengths(epoch) or steps.is_unfinished(epoch)
        if is_unequal and not source.is_in_a_generator(steps.line_of(epoch)):
            return [steps.unequal_steps(epoch, is_certain=False)]
    for calls in calls_by_group(ranks).values():
        for index in range(min(map(len, calls.values()))):
            pair = list(row(calls, index).values())
            evaluating = list(filter(is_evaluation, pair))
            if 0 < len(evaluating) < len(pair):
                text = (
                    "Only some ranks evaluate through the DDP wrapper. Its broadcast of buffers pairs with the others'"
                    " next step.\nOn GPUs, that hangs when no step follows, as after the last epoch."
                )
                return [Finding("note", text, (evaluating[0].at,), without_the_wrapper(evaluating[0]))]
    return []


def check(run: Run) -> list[Finding]:
    ranks = current_ranks(run)
    if epoch := doubtful_epoch(ranks):
        return [steps.unequal_steps(epoch, is_certain=False)]
    if found := failure(ranks):
        return [found]
    if len(ranks) < 2:
        return []
    notes = suspicions(ranks) if run.of("enough") else []
    paired = sum(min(map(len, calls.values())) for calls in calls_by_group(ranks).values())
    if not paired:
        return [Finding("skip", "Hangs: the ranks made no collective call together.")]
    return notes or [Finding("ok", f"All ranks made the same {paired} collective calls, in the same order.")]
