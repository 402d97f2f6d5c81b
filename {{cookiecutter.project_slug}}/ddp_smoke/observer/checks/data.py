"""Whether the ranks share out one dataset: each has other batches of the same data, and other random numbers."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ddp_smoke.observer.checks.epochs import Epoch, dataset_name, epochs_of, name_in, training_epochs
from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.source import text_at


def same_loaders(first: list[Epoch], second: list[Epoch]) -> Iterator[tuple[Epoch, Epoch]]:
    """Pairs the epochs of two ranks, as far as they start at the same lines."""
    for line in dict.fromkeys(epoch.start.at for epoch in first):
        own, other = ([epoch for epoch in epochs if epoch.start.at == line] for epochs in (first, second))
        if all(a.start.loader_at == b.start.loader_at for a, b in zip(own, other, strict=False)):
            yield from zip(own, other, strict=False)


def agree(first: list[Any], second: list[Any]) -> bool:
    """One rank may have come further than the other."""
    return bool(first and second) and all(a == b for a, b in zip(first, second, strict=False))


def passes_of(process: Process) -> list[tuple[Event, Event]]:
    """Each backward pass, with the first forward pass that led to it."""
    passes, forward = [], None
    for event in process.of("batch", "forward", "backward"):
        if event.kind == "forward":
            forward = forward or (event if event.has_grad else None)
            continue
        if event.kind == "backward" and forward:
            passes.append((forward, event))
        forward = None
    return passes


def check_batches(run: Run) -> Iterator[Finding]:
    for first, second in combinations(run.ranks, 2):
        if finding := same_batches(first, second):
            yield finding
            return
    epochs = list(same_loaders(*map(training_epochs, run.ranks[:2])))
    if epochs and all(a.start.is_plain and compare_data(run, a.start, b.start) == "same" for a, b in epochs[:1]):
        own, other = ([batch.digest for batch in epoch.batches] for epoch in epochs[0])
        if not agree(own, other):
            text = (
                "Each rank goes through the whole dataset, since the loader has no DistributedSampler.\n"
                f"An epoch is {len(run.ranks)} passes over the data, and more GPUs do not make it shorter."
            )
            yield Finding("note", text, (epochs[0][0].start.loader_at,), sampler_fix(epochs[0][0].start))
            return
    if all(map(passes_of, run.ranks)):
        yield Finding("ok", "The ranks train on different batches.")


def same_batches(first: Process, second: Process) -> Finding | None:
    own, other = passes_of(first), passes_of(second)
    if not agree([forward.inputs for forward, _ in own], [forward.inputs for forward, _ in other]):
        return None
    forward = own[0][0]
    epochs = training_epochs(first)
    batches, others = ([b.digest for e in training_epochs(rank) for b in e.batches] for rank in (first, second))
    has_same_losses = agree([backward.loss for _, backward in own], [backward.loss for _, backward in other])
    changes = len({str(forward.inputs) for forward, _ in own}) > 1
    # With tensor parallelism, the ranks have the same batches and different weights.
    is_replicated = forward.syncs is not None or forward.bypasses or has_same_weights(first, second)
    if not (changes and is_replicated and (has_same_losses or agree(batches, others))):
        text = (
            f"Ranks {first.rank} and {second.rank} give the model the same input in every step, as with a full-batch "
            "graph.\nUnless each computes another part of the loss or of the model, more GPUs make nothing faster."
        )
        fix = "train_idx = train_idx[dist.get_rank() :: dist.get_world_size()]  # or train in one process"
        return Finding("note", text, (forward.at,), fix)
    text = (
        f"Ranks {first.rank} and {second.rank} train on the same batches.\n"
        "They compute the same gradient, so more GPUs give neither speed nor a larger batch."
    )
    if not epochs or epochs[0].start.is_stream:
        fix = "order = order[dist.get_rank() :: dist.get_world_size()]  # where the samples are listed\n"
        fix += "torch.manual_seed(torch.initial_seed() + dist.get_rank())  # or, if they are drawn at random"
        return Finding("FAIL", text, (epochs[0].start.loader_at if epochs else forward.at,), fix)
    start = epochs[0].start
    if start.sampler:
        fix = f"DistributedSampler({dataset_name(start)})  # it finds the rank and the number of ranks itself"
        return Finding("FAIL", text, (start.sampler["at"],), fix)
    return Finding("FAIL", text, (start.loader_at,), sampler_fix(start))


def has_same_weights(first: Process, second: Process) -> bool:
    return agree(*([step.weights for step in rank.of("step")[:1]] for rank in (first, second)))


def sampler_fix(start: Event) -> str:
    loader = name_in(start.loader_at, r"^([\w.]+) = ", "loader")
    return (
        f"sampler=torch.utils.data.DistributedSampler({dataset_name(start)})  # in the DataLoader, without shuffle=\n"
        f"{loader}.sampler.set_epoch(epoch)  # in each epoch, before the loop over the batches"
    )


def compare_data(run: Run, first: Event, second: Event, ranks: list[Process] | None = None) -> str:
    """One of: same, mixed (some samples are on both, at other places), relabelled, apart, and unknown."""
    found = {(event.owner, event.dataset): event for event in run.of("samples")}
    pids = [rank.pid for rank in ranks or run.ranks]
    own, other = found.get((pids[0], first.dataset)), found.get((pids[1], second.dataset))
    if not own or not other:
        return "unknown"
    if own.order != other.order and set(own.names) & set(other.names) and (first.subset_at or own.names == other.names):
        is_same_base = not (first.subset_at and agree(own.samples, other.samples))
        return "mixed" if is_same_base else "same"
    if not own.samples or not other.samples:
        return "unknown"
    if agree(own.samples, other.samples):
        return "same"
    inputs, other_inputs = ([sample[0] for sample in each.samples] for each in (own, other))
    if agree(inputs, other_inputs):
        return "relabelled" if len(set(inputs)) > 1 else "apart"
    return "mixed" if set(inputs) & set(other_inputs) else "apart"


def check_datasets(run: Run) -> Iterator[Finding]:
    """One finding, since the training and validation sets of one split differ for one reason."""
    found = []
    for rank in run.ranks[1:]:
        for own, other in same_loaders(epochs_of(run.ranks[0]), epochs_of(rank)):
            relation = compare_data(run, own.start, other.start, [run.ranks[0], rank])
            found += filter(None, [different_data(own.start, relation)])
            if relation != "apart":
                found += filter(None, [different_shuffles(own.start, other.start)])
    yield from sorted(found, key=lambda finding: ["FAIL", "note", "ok"].index(finding.verdict))[:1]


def different_data(start: Event, relation: str) -> Finding | None:
    if relation == "mixed" and start.subset_at:
        text = (
            "The ranks split the data differently.\n"
            "One rank trains on what another validates on, so the scores are too good, and some samples are left out."
        )
        fix = "generator=torch.Generator().manual_seed(0)  # in random_split or randperm: one seed for all ranks"
        if "random_split" in text_at(start.subset_at):
            fix = "generator=torch.Generator().manual_seed(0)  # the last argument of random_split"
        return Finding("FAIL" if start.is_split else "note", text, (start.subset_at,), fix)
    if relation == "same" and start.is_split:
        return Finding("ok", "The ranks share out the same dataset.")
    if relation == "relabelled":
        text = "The ranks give the same samples different labels.\nTheir gradients work against each other."
        fix = "classes = sorted(classes)  # the order of a set differs between processes"
        return Finding("FAIL" if start.is_split else "note", text, (start.loader_at,), fix)
    if relation == "mixed" and start.is_split:
        text = (
            "The ranks hold the dataset in different orders, but the sampler assigns samples by position.\n"
            "In each epoch, some samples are used twice and others never."
        )
        fix = "items = sorted(items)  # after set(), os.listdir() or glob()\n"
        fix += "random.Random(0).shuffle(items)  # if you shuffle: one seed for all ranks"
        return Finding("FAIL", text, (start.loader_at,), fix)
    if relation == "apart" and start.is_split:
        text = (
            "The ranks hold different data, and the sampler takes only a part of each rank's.\n"
            "If it is random, seed it. If it is already split by rank, each epoch leaves out much of it."
        )
        fix = "torch.manual_seed(0)  # before the data is made; or drop the sampler"
        return Finding("note", text, (start.loader_at,), fix)
    return None


def different_shuffles(own: Event, other: Event) -> Finding | None:
    if not (own.is_split and other.is_split and own.sampler and own.sampler["is_stock"] and own.sampler["shuffle"]):
        return None
    for name, fix in [
        ("seed", "seed=0  # in DistributedSampler: one seed for all ranks"),
        ("epoch", "sampler.set_epoch(epoch)  # on every rank, with the same number"),
    ]:
        if own.sampler[name] != other.sampler[name] and own.sampler["rank"] != other.sampler["rank"]:
            text = (
                f"The DistributedSampler's {name} differs between ranks ({own.sampler[name]} and "
                f"{other.sampler[name]}), so each takes its part of another shuffle.\n"
                "In each epoch, some samples are used twice and others never."
            )
            return Finding("FAIL", text, (own.sampler["at"],), fix)
    return None


def check_augmentation(run: Run) -> Iterator[Finding]:
    draws = {}
    for event in run.of("draws"):
        draws[event.owner, event.size, event.indices] = [
            *draws.get((event.owner, event.size, event.indices), []),
            event,
        ]
    has_draws = False
    for own, other in same_loaders(*map(training_epochs, run.ranks[:2])):
        for a, b in zip(own.batches, other.batches, strict=False):
            first = states_of(draws.get((run.ranks[0].pid, own.start.size, a.indices), []))
            second = states_of(draws.get((run.ranks[1].pid, other.start.size, b.indices), []))
            has_draws = has_draws or bool(first and second and a.digest != b.digest)
            if first & second and a.digest != b.digest:
                yield same_draws(own.start, sorted({state[0] for state in first & second}))
                return
    if has_draws:
        yield Finding("ok", "The ranks augment their samples with different random numbers.")
    own_passes, other_passes = map(passes_of, run.ranks[:2])
    for (forward, _), (twin, _) in zip(own_passes, other_passes, strict=False):
        if forward.drawn and forward.drawn == twin.drawn and forward.inputs != twin.inputs:
            text = "The ranks draw the same random numbers before this call. As noise or augmentation, they vary less."
            yield Finding("note", text, (forward.at,), reseeding(["torch"]))
            return


def states_of(events: list[Event]) -> set[tuple[Any, ...]]:
    return {(name, *state) for event in events for name, state in event.states.items()}


def same_draws(start: Event, names: list[str]) -> Finding:
    text = (
        f"The ranks augment different samples with the same random numbers, from {' and '.join(names)}.\n"
        "They all crop, flip and add noise alike, so a batch varies less than on one GPU."
    )
    fix = reseeding(["torch"] if start.workers else names)  # torch seeds the workers' generators from its own
    if start.workers and start.seeds_workers:
        fix += "\n# Add the rank to the seed of the DataLoader's generator or worker_init_fn too."
    return Finding("FAIL", text, (start.loader_at,), fix)


def reseeding(names: list[str]) -> str:
    calls = {"torch": "torch.manual_seed", "numpy": "np.random.seed", "random": "random.seed"}
    seed = "seed = torch.initial_seed() % 2**31 + torch.distributed.get_rank()  # once the split and the model are made"
    return "\n".join([seed, *(f"{calls[name]}(seed)" for name in names)])
