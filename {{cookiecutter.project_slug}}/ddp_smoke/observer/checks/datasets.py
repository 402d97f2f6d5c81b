"""Whether the ranks hold the same dataset, in the same order. A sampler that splits it by position needs that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from ddp_smoke.observer.checks.epochs import agree, epochs_of, paired
from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.source import text_at

Relation = Literal["same", "reordered", "overlapping", "relabelled", "different", "unknown"]
USED_UNEVENLY = "In each epoch, some samples are used twice and others never."
SORTING = """\
items = sorted(items)  # after set(), os.listdir() or glob()
random.Random(0).shuffle(items)  # if you shuffle: one seed for all ranks"""


def samples_of(run: Run, rank: Process, start: Event) -> Event | None:
    return next((e for e in run.of("samples") if (e.owner, e.dataset) == (rank.pid, start.dataset)), None)


def relation_of(own: Event | None, other: Event | None) -> Relation:
    if not own or not other:
        return "unknown"
    if not agree(own.samples, other.samples) and own.order != other.order and set(own.names) & set(other.names):
        return "reordered" if own.names == other.names else "overlapping"
    first, second = ([tuple(sample) for sample in each.samples] for each in (own, other))
    if len(set(first)) < 2 or len(set(second)) < 2:  # not read, or the index means nothing
        return "unknown"
    if agree(first, second):
        return "same"
    if is_relabelled(first, second):
        return "relabelled"
    return overlap_of(first, second)


def overlap_of(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> Relation:
    """Only a sample that each rank has once, and at another position, shows that they come from one source."""
    counts = Counter(first + second)
    shared = {sample for sample in set(first) & set(second) if counts[sample] == 2}
    if not shared - {a for a, b in zip(first, second, strict=False) if a == b}:
        return "different"
    return "reordered" if set(first) == set(second) else "overlapping"


def is_relabelled(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> bool:
    """Whether each class has another number throughout. Labels that are drawn at random do not."""
    pairs = Counter((a[1], b[1]) for a, b in zip(first, second, strict=False))
    is_one_to_one = len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
    inputs = [sample[0] for sample in first]
    has_same_inputs = len(set(inputs)) > 1 and agree(inputs, [sample[0] for sample in second])
    return has_same_inputs and is_one_to_one and pairs.total() >= len(pairs) + 8


def check_datasets(run: Run) -> Iterator[Finding]:
    """One finding of each check, since the training and validation sets of one split differ for one reason."""
    of_data: list[Finding] = []
    of_shuffles: list[Finding] = []
    relations: dict[tuple[int, int, int], Relation] = {}
    first = run.ranks[0]
    for rank in run.ranks[1:]:
        for own, other in paired(epochs_of(first), epochs_of(rank)):
            key = (rank.pid, own.start.dataset, other.start.dataset)
            if key not in relations:
                samples = samples_of(run, first, own.start)
                relations[key] = relation_of(samples, samples_of(run, rank, other.start))
                of_data += different_data(own.start, relations[key])
                of_data += unsorted_files(own.start, samples)
            if own.is_training and relations[key] != "different":
                of_shuffles += different_shuffles(own.start, other.start)
    yield from sorted(of_data, key=lambda finding: ["FAIL", "note", "ok"].index(finding.verdict))[:1]
    yield from of_shuffles[:1]


def different_data(start: Event, relation: Relation) -> Iterator[Finding]:
    """Without a sampler that splits it, the data may be meant to differ."""
    verdict: Literal["FAIL", "note"] = "FAIL" if start.is_split else "note"
    if relation == "overlapping" and (start.is_split or start.subset_at):
        text = (
            "The ranks split the data differently.\n"
            "One rank trains on what another validates on, so the scores are too good, and some samples are left out."
        )
        fix = (
            "generator=torch.Generator().manual_seed(0)  # in random_split or randperm; random_state=0 in scikit-learn"
        )
        fix += "" if start.subset_at else f"\n{SORTING}"
        yield Finding(verdict, text, (start.subset_at or start.loader_at,), fix)
    elif relation == "relabelled":
        text = "The ranks give the same samples different labels.\nTheir gradients work against each other."
        fix = "classes = sorted(classes)  # the order of a set differs between processes"
        yield Finding("FAIL", text, (start.loader_at,), fix)
    elif relation == "reordered" and start.is_split:
        text = "The ranks hold the dataset in different orders, but the sampler assigns samples by position.\n"
        yield Finding("FAIL", text + USED_UNEVENLY, (start.loader_at,), SORTING)
    elif relation == "different" and start.is_split:
        text = (
            "The ranks hold different data, and the sampler takes only a part of each rank's.\n"
            "If it is random, seed it. If it is already split by rank, each epoch leaves out much of it."
        )
        yield Finding("note", text, (start.loader_at,), "torch.manual_seed(0)  # before the data is made")
    elif relation == "same" and start.is_split:
        yield Finding("ok", "The ranks hold the same dataset.")


def unsorted_files(start: Event, samples: Event | None) -> Iterator[Finding]:
    if start.is_split and samples and samples.is_in_folder_order:
        text = "The dataset's files are in the order of os.listdir(). On nodes with their own disks, that differs.\n"
        yield Finding("note", text + USED_UNEVENLY, (start.loader_at,), SORTING)


def different_shuffles(own: Event, other: Event) -> Iterator[Finding]:
    if not (own.is_split and other.is_split and own.sampler and own.sampler["is_stock"] and own.sampler["shuffle"]):
        return
    seeding = "seed=0  # in DistributedSampler: one seed for all ranks"
    if ".fit(" in text_at(own.sampler["at"]):
        seeding = "seed_everything(0)  # one seed for all ranks, since Lightning gives it to its sampler"
    for name, fix in [
        ("seed", seeding),
        ("epoch", "sampler.set_epoch(epoch)  # on every rank, with the same number"),
    ]:
        if own.sampler[name] != other.sampler[name] and own.sampler["rank"] != other.sampler["rank"]:
            text = (
                f"The DistributedSampler's {name} differs between ranks ({own.sampler[name]} and "
                f"{other.sampler[name]}), so each takes its part of another shuffle.\n"
            )
            yield Finding("FAIL", text + USED_UNEVENLY, (own.sampler["at"],), fix)
