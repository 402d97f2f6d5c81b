"""Whether each rank trains on batches of its own, and augments them with random numbers of its own."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ddp_smoke.observer.checks.datasets import relation_of, samples_of
from ddp_smoke.observer.checks.epochs import Epoch, agree, dataset_name, name_in, paired, training_epochs
from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.source import files_of, text_at

SEEDING = {"torch": "torch.manual_seed(seed)", "numpy": "np.random.seed(seed)", "random": "random.seed(seed)"}
TAKES_ITS_PART = re.compile(r"[\w)]\[[^]\n'\"]*rank|\.narrow\(.*rank")  # as in x.chunk(n)[rank]


def may_split_batches(process: Process) -> bool:
    code = files_of([event.at for event in process.of("forward", "backward")])
    return any(map(TAKES_ITS_PART.search, code))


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
    found = next(filter(None, (same_batches(*ranks) for ranks in combinations(run.ranks, 2))), None)
    if found := found or whole_dataset_on_each_rank(run):
        yield found
    elif all(map(passes_of, run.ranks)):
        yield Finding("ok", "The ranks train on different batches.")


def whole_dataset_on_each_rank(run: Run) -> Finding | None:
    first, second = run.ranks[:2]
    own, other = next(paired(training_epochs(first), training_epochs(second)), (None, None))
    if not (own and other and own.start.is_plain):
        return None
    if relation_of(samples_of(run, first, own.start), samples_of(run, second, other.start)) != "same":
        return None
    if agree([batch.digest for batch in own.batches], [batch.digest for batch in other.batches]):
        return None  # the model's inputs differ, so the script splits each batch itself
    at, fix = (own.start.loader_at,), sampler_fix(own.start)
    if agree([batch.indices for batch in own.batches], [batch.indices for batch in other.batches]):
        text = "The ranks train on the same batches, apart from their augmentation.\nMore GPUs give no more samples."
        return Finding("note" if may_split_batches(first) else "FAIL", text, at, fix)
    text = (
        "Each rank goes through the whole dataset, since the loader has no DistributedSampler.\n"
        f"An epoch is {len(run.ranks)} passes over the data, and more GPUs do not make it shorter."
    )
    return Finding("note", text, at, fix)


def same_batches(first: Process, second: Process) -> Finding | None:
    own, other = passes_of(first), passes_of(second)
    if not agree([forward.inputs for forward, _ in own], [forward.inputs for forward, _ in other]):
        return None
    forward = own[0][0]
    epochs = training_epochs(first)
    batches, others = ([b.digest for e in training_epochs(rank) for b in e.batches] for rank in (first, second))
    has_same_losses = agree([backward.loss for _, backward in own], [backward.loss for _, backward in other])
    changes = len({str(forward.inputs) for forward, _ in own}) > 1
    # Dropout gives the same batch different losses, but so does a model that takes its own part of the batch.
    differs_by_chance = agree(batches, others) and any(forward.is_random for forward, _ in own)
    is_same_work = has_same_losses or (differs_by_chance and not may_split_batches(first))
    if not (changes and are_replicas(first, second) and is_same_work):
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
        fix = "samples = samples[dist.get_rank() :: dist.get_world_size()]  # where the samples are listed"
        if own[-1][0].generators and not epochs:  # each batch is drawn at random
            fix = reseeding(own[-1][0].generators, forward.at)
        return Finding("FAIL", text, (epochs[0].start.loader_at if epochs else forward.at,), fix)
    start = epochs[0].start
    if start.sampler:
        fix = f"DistributedSampler({dataset_name(start)})  # it finds the rank and the number of ranks itself"
        return Finding("FAIL", text, (start.sampler["at"],), fix)
    return Finding("FAIL", text, (start.loader_at,), sampler_fix(start))


def are_replicas(first: Process, second: Process) -> bool:
    """With tensor parallelism, the ranks rightly have the same batches, and different parts of the model."""
    rows = [row for optimizer in first.of("optimizer") for row in optimizer.parameters]
    has_same_weights = agree(*([step.weights for step in rank.of("step")[:1]] for rank in (first, second)))
    return not any(row["may_differ"] for row in rows) and (has_same_weights or any(row["ddp"] for row in rows))


def sampler_fix(start: Event) -> str:
    loader = name_in(start.loader_at, r"^([\w.]+) = ", "loader")
    return (
        f"sampler=torch.utils.data.DistributedSampler({dataset_name(start)})  # in the DataLoader, without shuffle=\n"
        f"{loader}.sampler.set_epoch(epoch)  # in each epoch, before the loop over the batches"
    )


def check_augmentation(run: Run) -> Iterator[Finding]:
    draws = defaultdict(set)
    for event in run.of("draws"):
        draws[event.owner, event.size, event.indices].add(tuple(event.state))
    first, second = run.ranks[:2]
    has_draws = False
    for own, other in paired(training_epochs(first), training_epochs(second)):
        for a, b in zip(own.batches, other.batches, strict=False):
            states = draws[first.pid, own.start.size, a.indices]
            if states and a.digest != b.digest:
                has_draws = True
                if shared := states & draws[second.pid, other.start.size, b.indices]:
                    yield same_draws(own, shared, samples_of(run, first, own.start))
                    return
    if has_draws:
        yield Finding("ok", "The ranks augment their samples with different random numbers.")
    for (forward, _), (twin, _) in zip(passes_of(first), passes_of(second), strict=False):
        if forward.drawn and forward.drawn == twin.drawn and forward.inputs != twin.inputs:
            text = "The ranks draw the same random numbers before this call. As noise or augmentation, they vary less."
            yield Finding("note", text, (forward.at,), reseeding(["torch"], forward.at))
            return


def same_draws(epoch: Epoch, states: set[tuple[Any, ...]], samples: Event | None) -> Finding:
    """It is certain only if they change the samples. A collate_fn may rightly draw alike, as for an image size."""
    start, names = epoch.start, sorted({state[1] for state in states})
    text = (
        f"The ranks augment different samples with the same random numbers, from {' and '.join(names)}.\n"
        "They all crop, flip, mask and add noise alike, so a batch varies less than on one GPU."
    )
    # Torch seeds the workers' global generators from its own.
    fix = reseeding(["torch" if start.workers and name in SEEDING else name for name in names], start.at)
    if start.workers and start.seeds_workers:
        fix += "\n# Add the rank to the seed of the DataLoader's generator or worker_init_fn too."
    is_certain = samples and samples.is_random and any(state[0] == "dataset" for state in states)
    return Finding("FAIL" if is_certain else "note", text, (start.loader_at,), fix)


def reseeding(names: list[str], at: str) -> str:
    seed = "seed = torch.initial_seed() % 2**31 + torch.distributed.get_rank()"
    calls = [SEEDING.get(name, f"# Make {name} from this seed, and in a worker add its id.") for name in names]
    if ".fit(" in text_at(at):
        return "\n    ".join(["def on_fit_start(self):  # in the LightningModule", seed, *dict.fromkeys(calls)])
    return "\n".join([f"{seed}  # just before training starts", *dict.fromkeys(calls)])
