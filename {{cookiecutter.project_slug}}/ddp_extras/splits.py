"""Extend train.py's splits: loaders, streams, sizes, weights, packed graphs, and errors that name a sample."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from ddp_extras import UserError, advice, graphs, loaders, orders, scanning, sizes, streams
from ddp_extras.indices import read_rows, under_subsets
from ddp_extras.notices import listed, say
from ddp_extras.workers import for_transport

SPLIT_FIRST = (
    " A batch is split before it is collated. "
    "If the collate function needs pairs or a fixed size, pass that as --micro-batch-size."
)
TrainsSplit: Any = object  # `new_split` puts train.py's own class here, since an extra does not import train.py


def extend_splits(
    splits: dict[str, Any],
    task: Any,
    data: dict[str, Any],
    config: Any,
    stored: dict[str, Any],
    graph_collate: Any,
    all_gather: Any,
    seed_everything: Any,
    job: Any,
) -> dict[str, Any]:
    """Replace the splits. Return what checkpoints must remember, to come back as `stored`. Every rank calls this."""
    defaults: dict[str, Any] = {"plain_order": False, "lane_size": None, "stream_place": {}, "order_checksum": {}}
    batching = {name: stored.get(name, default) for name, default in defaults.items()}
    for name, plain in list(splits.items()):
        split = splits[name] = extended(name, data[name], plain, job)
        vars(split).update(config=config, batching=batching, seed_everything=seed_everything, data=data)
        seed_everything(config.seed, "scan", name)
        if task.sample_sizes and (given := task.sample_sizes(data, name)) is not None:
            split.sizes, split.is_padded = one_for_each_sample(split, "sizes", given), True
        if name == "train" and task.sample_weights:
            split.weights = one_for_each_sample(split, "weights", task.sample_weights(data))
        if name == "train" and task.sample_order:
            split.tasks_order = orders.TasksOrder(partial(task.sample_order, data), split, all_gather)
    own_collates = [name for name, split in splits.items() if split.collate or split.pyg_options]
    batching["has_loader_collate"] = any(isinstance(data[name], DataLoader) for name in own_collates)  # for predict.py
    for split in (split for split in splits.values() if streams.is_stream(split.dataset)):
        split.collate = split.collate or partial(graphs.collate_unscanned, graph_collate=graph_collate, known={})
        streams.check_stream(split, config.batch_size, config.micro_batch_size or 3)
    batching |= extend_for_graphs(splits, task, config, stored, graph_collate, all_gather)
    for split in splits.values():
        split.cut_by_size = choose_cut(split, keeps_order=bool(task.batch_loss or task.after_step))
    if "train" in splits:
        check_training(splits["train"], config)
        splits["train"].has_lanes = any(streams.has_lanes(split.dataset) for split in splits.values())
        if splits["train"].is_full_batch:  # for predict.py
            batching["full_graph"] = {store._key: sorted(store) for store in data["train"].stores}
        task.build_model = partial(build_and_suit_cut, task.build_model, splits["train"])
    if task.metrics and task.sample_sizes:
        task.metrics = partial(sizes.metrics_in_order, task.metrics, splits)
    batching["more_data"] = {name: more_to_compare(split) for name, split in splits.items()}
    return batching  # not a copy: streams and orders note their place in it later


def build_and_suit_cut(build_model: Any, train: Any, *arguments: Any) -> Any:
    """BatchNorm needs a fair sample in each micro-batch, so for such a model a batch is not sorted by size."""
    model = build_model(*arguments)
    if train.is_padded and any("BatchNorm" in kind.__name__ for x in model.modules() for kind in type(x).__mro__):
        train.cut_by_size = choose_cut(train, keeps_order=True)
    return model


def more_to_compare(split: Any) -> dict[str, Any]:
    """What train.py compares between ranks and on resuming, besides a few samples: all that is quick to read."""
    found = {"sample_weights": split.weights}
    if split.read_whole and isinstance(base := under_subsets(split.dataset), TensorDataset):
        count = min(len(split), 2**20 // sum(max(1, tensor[0].numel()) for tensor in base.tensors))
        found["rows"] = split.read_whole(range(0, len(split), math.ceil(len(split) / max(1, count))))
    elif split.read_whole:
        found["graphs"] = split.read_whole(range(0, len(split), math.ceil(len(split) / 1024)))
    return found


def extended(name: str, given: Any, plain: Any, job: Any) -> Any:
    """What can be known of a split without reading a sample."""
    source, collate = plain.dataset, plain.collate  # one full graph is in a list by now, and has a collate function
    pyg_options, whole_size = dict[str, Any](), None
    if isinstance(given, DataLoader):
        source, loaders_collate, pyg_options = loaders.take_apart(name, given)
        collate = loaders_collate if collate in (None, given.collate_fn) else collate
        whole_size = loaders.whole_batch_size(given)
        whole = f"each batch of the loader, of {whole_size} samples, is one micro-batch."
        say(f"{name}: {whole if whole_size else loaders.WHAT_IS_USED}")
    split = new_split(StreamSplit if streams.is_stream(source) else IndexedSplit, type(plain))
    vars(split).update(vars(plain), name=name, job=job, given=given, dataset=source, collate=collate)
    split.pyg_options, split.is_full_batch = pyg_options, hasattr(given, "edge_subgraph")
    split.cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    if streams.is_stream(source):
        return split
    if not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
        raise UserError(
            f"The {name} data is a {type(source).__name__}, which cannot be indexed or opened anew. Return a list, a "
            "dataset with __len__ and __getitem__, an IterableDataset, or a function (lane, lanes, epoch)."
        )
    if len(source) == 0:
        alternative = ", or leave it out" if name in ("val", "test") else ""
        raise UserError(f"The {name} data is empty. Give it samples{alternative}.")
    base, split.length, split.whole_size = under_subsets(source), len(source), whole_size
    split.in_memory = type(base) in (list, tuple, TensorDataset) or graphs.is_plain_in_memory(base)
    if collate is None and type(base) is TensorDataset:
        split.read_whole = partial(read_rows, source)
    return split


def extend_for_graphs(splits: Any, task: Any, config: Any, stored: Any, graph_collate: Any, all_gather: Any) -> Any:
    """All splits get the types of all. Graphs that are slow to read are not scanned again on resuming."""
    scans: dict[str, Any] = {}
    for name, split in splits.items():
        earlier = None if config.accept_changes else stored.get("scans", {}).get(name)
        if not split.collate and not split.read_whole:
            is_known = earlier and len(earlier[1]) == len(split) and "train" in splits
            scans[name] = earlier if is_known else scanning.scan(split, all_gather)
    scans = {name: scan for name, scan in scans.items() if scan[0]}
    types = graphs.merge_types({name: layouts for name, (layouts, _) in scans.items()}, stored.get("graph_types", {}))
    most_bytes = config.pack_gb * 2**30 if "train" in splits else None  # a copy gains nothing for a single reading
    for name, (layouts, scanned_sizes) in scans.items():
        split = splits[name]
        split.examples = graphs.examples_in(layouts)
        may_change = bool(task.before_step or task.after_step or hasattr(under_subsets(split.dataset), "set_epoch"))
        own_types = graphs.types_of_split(types, layouts, name)
        scanning.batch_as_graphs(split, graph_collate, own_types, most_bytes, may_change)
        if split.sizes is None and (name == "train" or config.micro_batch_budget):
            split.sizes = scanning.sizes_in_memory(split) if split.in_memory else scanned_sizes
        say(f"{name}: {len(split)} graphs, {'packed' if split.read_whole else 'read one by one'}")
    return {"graph_types": types, "scans": {name: scans[name] for name in scans if not splits[name].in_memory}}


def choose_cut(split: Any, keeps_order: bool) -> Any:
    """A function (most, samples) that makes a batch's micro-batches, or None for equal parts in the given order."""
    config, job = split.config, split.job
    budget, trains = config.micro_batch_budget or math.inf, split.name == "train"
    if split.whole_size:
        return partial(sizes.cut_whole, split.whole_size)
    if split.sizes is None:
        return None
    if split.is_padded and not keeps_order:
        pass_cost = sizes.CPU_PASS_COST if job.device.type == "cpu" else sizes.ACCELERATOR_PASS_COST
        cut = partial(sizes.cut_padded, pass_cost=pass_cost) if trains else sizes.cut_largest_first
        return partial(cut, split.sizes, budget)
    if trains and not keeps_order and not split.batching["plain_order"]:  # a run's random numbers depend on its parts
        return partial(sizes.cut_balanced, split.sizes, budget)
    return partial(sizes.cut_in_order, split.sizes, budget, split.is_padded) if config.micro_batch_budget else None


def one_for_each_sample(split: Any, what: str, values: Any) -> Tensor:
    if streams.is_stream(split.dataset):
        raise UserError(f"The {split.name} data is a stream, whose samples have no numbers. Remove sample_{what}.")
    numbers = torch.as_tensor(values, dtype=torch.float64)
    if numbers.shape != (len(split),) or numbers.min() < 0 or not 0 < numbers.sum() < math.inf:
        raise UserError(f"sample_{what} must return {len(split)} finite {what}, none negative and not all zero.")
    return numbers


def check_training(split: Any, config: Any) -> None:
    if split.tasks_order and streams.is_stream(split.dataset):
        raise UserError("The train data is a stream, whose samples have no numbers. Remove sample_order.")
    if split.tasks_order and split.weights is not None:
        raise UserError("sample_order and sample_weights both choose the samples. Remove sample_weights.")
    if config.batch_size < len(split) and config.batch_size % (split.whole_size or 1):
        raise UserError(
            f"A batch of the train loader, a {type(split.given).__name__}, has {split.whole_size} samples and cannot "
            f"be split. Pass --batch-size {split.whole_size}, or a multiple of that to give more ranks work."
        )
    if config.micro_batch_budget and split.sizes is None:
        advice = "Give the task sample_sizes(data, split)."
        if streams.is_stream(split.dataset):
            advice = "A stream has none. Pass --micro-batch-size in its place."
        raise UserError(f"--micro-batch-budget needs the samples' sizes. {advice}")
    if config.shuffle and loaders.is_pyg_loader(split.given, "TemporalDataLoader") and not split.tasks_order:
        raise UserError("The train data is events in time order, which shuffling would lose. Pass --no-shuffle.")
    if config.drop_last and 0 < len(split) < config.batch_size and not (split.tasks_order or split.is_full_batch):
        raise UserError(f"--drop-last leaves none of the {len(split)} samples. Pass a smaller --batch-size.")


@cache
def joined_class(ours: type, trains: type) -> type:
    return type(ours.__name__, (ours, trains), {})


def new_split(ours: type, trains: type) -> Any:
    return object.__new__(joined_class(ours, trains))


class ExtendedSplit(TrainsSplit):
    in_memory = False  # so reading it opens no file
    examples: Sequence[int] = ()  # graphs that between them have every type
    read_whole: Any = None  # from sample numbers to a batch, with no call for each sample
    weights: Tensor | None = None
    sizes: Tensor | None = None
    is_padded = False  # a micro-batch costs its largest size for each sample, and not the sum of the sizes
    cut_by_size: Any = None
    whole_size: int | None = None  # of a loader's batches, if they cannot be split
    tasks_order: Any = None
    has_lanes = False  # whether any of the task's splits is a stream with lanes

    def __reduce__(self) -> Any:
        """For loader workers that are not forked. They need none of these, which may not be picklable."""
        return (
            new_split,
            type(self).__bases__,
            vars(self) | dict.fromkeys(("job", "data", "given", "tasks_order", "training_order")),
        )

    def start_worker(self, number: int) -> None:
        super().start_worker(number)
        if self.cores:  # a CPU rank keeps to its share of them, but its workers need not
            os.sched_setaffinity(0, self.cores)

    def cut(self, most: int, samples: Any) -> Any:
        return self.cut_by_size(most, samples) if self.cut_by_size else super().cut(most, samples)

    def choose_lengths(self, config: Any, saved: dict[str, Any]) -> Any:
        if (config.deterministic or self.has_lanes) and not config.micro_batch_size:  # it must not follow the ranks
            size = saved["settings"]["micro_batch_size"] if saved else max(3, math.ceil(config.batch_size / 8))
            config = replace(config, micro_batch_size=size)
        if not self.tasks_order:
            return super().choose_lengths(replace(config, drop_last=False) if self.is_full_batch else config, saved)
        steps = self.tasks_order.count_steps(config)
        size = super().choose_lengths(replace(config, drop_last=False), saved)[0].micro_batch_size
        lengths = {"epoch_steps": steps[0], "total_steps": min(sum(steps), config.max_steps or math.inf)}
        return replace(config, epochs=config.epochs or len(steps), micro_batch_size=size), lengths

    def name_idle_ranks(self, config: Any) -> None:
        samples = config.batch_size if self.tasks_order else min(config.batch_size, len(self) or math.inf)
        parts = math.ceil(samples / (self.whole_size or config.micro_batch_size))
        if parts < self.job.size:
            say(f"A step has {parts} micro-batch(es), so {self.job.size - parts} rank(s) will never have work.")


class IndexedSplit(ExtendedSplit):
    hands_over_errors = False  # in place of a batch that cannot be read, so that its step can be skipped
    originals: Any = None  # of packed graphs
    training_order: Any = None

    def fetch(self, micro: Any) -> Any:
        if self.read_whole and not (self.originals and self.originals.have_changed(micro.samples)):
            return for_transport(self.read_whole(micro.samples))
        try:
            return for_transport(super().fetch(micro))
        except Exception as error:
            message = advice.explain_error(error).rstrip()
        if culprits := [number for number in micro.samples if self.is_unreadable(number)]:
            message += f"\nThat was in reading {self.name} sample {listed(culprits)}."
        else:
            hint = "" if self.examples else SPLIT_FIRST  # graphs have our own collate function
            message += f"\nThat was in batching {self.name} samples {listed(micro.samples)}.{hint}"
        if self.hands_over_errors:
            return UserError(message)
        raise UserError(f"{message} Fix or remove it; a run then resumes with --accept-changes.")

    def is_unreadable(self, number: int) -> bool:
        with suppress(Exception):
            self.dataset[number]
            return False
        return True

    def order(self, epoch: int, shuffle: bool) -> Any:
        self.check_same_samples()
        if self.training_order:
            return self.training_order(epoch)
        is_long = len(self) > orders.LONGEST_LISTED_ORDER and not self.batching["plain_order"]
        if self.weights is None and not is_long:
            return super().order(epoch, shuffle)
        self.seed_everything(self.seed, "order", epoch)
        if self.weights is not None:
            return orders.weighted_order(self.weights, torch.default_generator)
        return orders.LongOrder(len(self), torch.default_generator if shuffle else None)

    def check_same_samples(self) -> None:
        """The number of steps, the sizes and the weights are those of the start."""
        if self.data.get(self.name, self.given) is not self.given:
            raise UserError(f"context.data['{self.name}'] was replaced, which has no effect. Change it in place.")
        if len(self) != self.length and (self.name == "train" or self.sizes is not None or self.originals):
            advice = "choose each epoch's with sample_order(data, epoch)" if self.name == "train" else "mask the rest"
            raise UserError(
                f"The {self.name} data had {self.length} samples at the start, and now has {len(self)}. "
                f"Let it always hold all samples, and {advice}. Then resume with --accept-changes."
            )

    def training_loader(self, config: Any) -> Any:
        self.name_idle_ranks(config)
        loader = super().training_loader(config)  # this makes an order that is never used
        self.training_order = self.tasks_order and self.tasks_order.for_training
        return loader

    def evaluation_loader(self, config: Any, in_batches: bool = False) -> Any:
        if self.is_padded:
            self.passes = len(self.cut(config.micro_batch_size, range(len(self))))
        return super().evaluation_loader(config, in_batches)

    def preview(self, most: int, size: int, rare_first: bool = False) -> Iterator[Any]:
        """No batch is larger than training's. One that cannot be read is left out, since its step will name it."""
        tolerant = copy.copy(self)
        tolerant.hands_over_errors, tolerant.workers = True, 0 if self.in_memory else min(1, self.workers)
        size = min(self.whole_size or size, len(self))
        if self.whole_size or (self.config.drop_last and self.name == "train"):  # whole micro-batches only
            most = min(most, len(self)) // size * size or size
        count = min(most, len(self))
        parts = [list(islice(cycle(part), size)) for part in sizes.cut_whole(size, size, self.examples)] * rare_first
        parts += super(ExtendedSplit, self).cut(size, [number * len(self) // count for number in range(count)])
        loader = tolerant.load([[streams.MicroBatch(-1, 0, len(part), None, part, len(part))] for part in parts])
        micro_batches = chain.from_iterable(loader)
        return (micro for micro in micro_batches if not isinstance(micro.batch, UserError))


class StreamSplit(ExtendedSplit):
    spare: Any = None  # the micro-batch that an idle rank repeats

    def __len__(self) -> int:
        with suppress(TypeError):
            return len(self.dataset)
        return 0

    def training_loader(self, config: Any) -> Any:
        before, self.batching["lane_size"] = self.batching["lane_size"], config.micro_batch_size
        if streams.has_lanes(self.dataset) and before not in (None, config.micro_batch_size):
            raise UserError(f"The stream's lanes were made for --micro-batch-size {before}, so this run must keep it.")
        self.name_idle_ranks(config)
        reader = streams.Reader(self, config.batch_size, config.micro_batch_size, drop_last=config.drop_last)
        return streams.StreamLoader(reader, self.job)

    def evaluation_loader(self, config: Any, in_batches: bool = False) -> Any:
        steps = streams.StreamLoader(streams.Reader(self, config.batch_size, config.micro_batch_size), self.job)
        return ([micro] for micro_batches in steps for micro in micro_batches)

    def preview(self, most: int, size: int, rare_first: bool = False) -> Iterator[Any]:
        batch_size = min(most, self.config.batch_size)
        return iter(streams.read_start(streams.Reader(self, batch_size, size), steps=min(4, most // batch_size)))
