"""Each pass over a DataLoader: whether it was trained on, whether its order changes, and how validation is scored."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ddp_smoke.observer.events import Event, Process, Run
from ddp_smoke.observer.findings import Finding
from ddp_smoke.observer.source import loader_of, loop_at, statements_around, text_at


@dataclass
class Epoch:
    start: Event
    batches: list[Event] = field(default_factory=list)
    trained: int = 0  # batches that led to a backward pass
    is_scored: bool = False  # a batch went through the model without gradients, or in evaluation mode

    @property
    def is_training(self) -> bool:
        return 2 * self.trained >= len(self.batches) > 0


def epochs_of(process: Process) -> list[Epoch]:
    epochs = {event.number: Epoch(event) for event in process.of("epoch")}
    waiting: list[Epoch] = []  # one for each batch that may yet be trained on
    has_run = False
    for event in process.of("epoch", "batch", "forward", "backward"):
        if event.kind == "epoch":  # next(iter(loader)) before the loop is only a look at a batch
            waiting = [epoch for epoch in waiting if epoch.start.dataset != event.dataset or epoch.trained]
        elif event.kind == "batch" and event.epoch in epochs:
            epoch = epochs[event.epoch]
            epoch.batches.append(event)
            waiting = [epoch] if has_run else [*waiting, epoch]
            has_run = False
        elif event.kind == "forward":
            has_run = True
            if waiting and not (event.has_grad and event.is_training):
                waiting[-1].is_scored = True
        elif event.kind == "backward":
            for epoch in waiting:
                epoch.trained += 1
            waiting = []
    return list(epochs.values())


def training_epochs(process: Process) -> list[Epoch]:
    return [epoch for epoch in epochs_of(process) if epoch.is_training]


def paired(first: list[Epoch], second: list[Epoch]) -> Iterator[tuple[Epoch, Epoch]]:
    """The epochs of two ranks that belong together. One rank may run loaders that the other does not."""

    def purpose(epoch: Epoch) -> tuple[str, str, bool]:
        return epoch.start.at, epoch.start.loader_at, epoch.is_training

    for key in dict.fromkeys(map(purpose, first)):
        own, other = ([epoch for epoch in epochs if purpose(epoch) == key] for epochs in (first, second))
        yield from zip(own if own[0].is_training else own[:1], other, strict=False)


def agree(first: list[Any], second: list[Any]) -> bool:
    """One rank may have come further than the other."""
    return bool(first and second) and all(a == b for a, b in zip(first, second, strict=False))


def name_in(place: str, pattern: str, default: str) -> str:
    """The user's own name for something, if the line shows it."""
    found = re.search(pattern, text_at(place))
    return found[1] if found else default


def dataset_name(start: Event) -> str:
    return name_in(start.loader_at, r"Loader\((?:dataset=)?([\w.]+)[,)]", "dataset")


def check_order(run: Run) -> Iterator[Finding]:
    by_dataset: dict[int, list[Epoch]] = {}
    for epoch in training_epochs(run.ranks[0]):
        if epoch.start.shuffler and epoch.start.shuffler["shuffle"] is not False:
            by_dataset.setdefault(epoch.start.dataset, []).append(epoch)
    for epochs in by_dataset.values():
        start, shuffler = epochs[0].start, epochs[0].start.shuffler
        orders = [[batch.indices for batch in epoch.batches] for epoch in epochs]
        is_unchanged = all(epoch.start.shuffler == shuffler for epoch in epochs)
        if len(epochs) == 1:
            yield Finding("skip", "set_epoch was not checked, since only one epoch was seen.")
        elif not all(agree(orders[0], order) for order in orders):
            yield Finding("ok", "Each epoch has a new order.")
        elif is_unchanged and shuffler["shuffle"] == 1 and shuffler["epoch"] is not None:
            yield same_order(start, len(epochs))
        elif not start.sampler:
            text = f"set_epoch was not checked: the {shuffler['name']} kept its order, but it may be meant to."
            yield Finding("skip", text)


def same_order(start: Event, count: int) -> Finding:
    text = (
        f"Every epoch has the same order: the {start.shuffler['name']} stayed at epoch {start.shuffler['epoch']} "
        f"for {count} epochs.\n"
        "Each rank trains on the same batches again and again, which lowers the final accuracy."
    )
    loop = loop_at(start.at)
    loader = ast.unparse(loader_of(loop)) if loop else name_in(start.at, r"iter\(([\w.]+)\)", "loader")
    sampler = "batch_sampler.sampler" if "batch_sampler=" in text_at(start.loader_at) else "sampler"
    sampler = "batch_sampler" if start.shuffler["makes_batches"] else sampler
    outer = [node for node in statements_around(start.at) if isinstance(node, ast.For) and node is not loop]
    epoch = ast.unparse(outer[0].target) if outer else f"{loader}.{sampler}.epoch + 1"
    fix = f"{loader}.{sampler}.set_epoch({epoch})  # in each epoch, before the loop over the batches"
    return Finding("FAIL", text, (start.at,), fix)


def check_validation(run: Run) -> Iterator[Finding]:
    process = run.ranks[0]
    epochs = epochs_of(process)
    trained_on = {epoch.start.dataset for epoch in epochs if epoch.is_training}
    scored = {e.start.at: e for e in reversed(epochs) if e.is_scored and e.start.dataset not in trained_on}
    for epoch in scored.values():
        start, sampler = epoch.start, epoch.start.sampler
        if sampler and start.size and (extra := (sampler["length"] or 0) * sampler["num_replicas"] - start.size) > 0:
            text = (
                f"The validation sampler repeats {extra} of the {start.size} samples, to give the ranks equal parts.\n"
                "Those count twice, so the score changes with the number of GPUs."
            )
            dataset = name_in(sampler["at"], r"Sampler\((?:dataset=)?([\w.]+)[,)]", dataset_name(start))
            fix = (
                f"sampler=range(dist.get_rank(), len({dataset}), dist.get_world_size())"
                "  # in the DataLoader\n"
                "# The parts are then unequal: call model.module, and all-reduce sums and counts after the loop."
            )
            is_own = "Sampler" in text_at(sampler["at"])
            yield Finding("note", text, (sampler["at"],), fix if is_own else "# Compute the final score on one GPU.")
        if start.is_split and is_never_reduced(process, epoch):
            text = (
                "Each rank scores only its own part of this data, and no collective combines the scores.\n"
                "What is printed, or what chooses the best checkpoint, comes from one part."
            )
            fix = (
                'totals = torch.tensor([score_sum, sample_count], dtype=torch.float64, device="cuda")'
                "  # after the loop\ndist.all_reduce(totals)\nscore = (totals[0] / totals[1]).item()"
            )
            yield Finding("note", text, (start.at,), fix)


def is_never_reduced(process: Process, epoch: Epoch) -> bool:
    position = next(number for number, event in enumerate(process.events) if event is epoch.batches[0])
    for event in process.events[position:]:
        if event.kind == "collective" and re.search("reduce|gather", event.name):
            return False
        if event.kind == "backward":
            return True
    return not process.of("enough", "error")  # or it was ended before it could
