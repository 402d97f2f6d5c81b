"""A small slice of each split, of the same kind as the whole: a dataset, a stream or lanes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from ddp_extras import UserError
from ddp_extras.graphs import collate_unscanned, graphs_in, is_plain_in_memory, layouts_of, merge_types
from ddp_extras.indices import under_subsets
from ddp_extras.loaders import is_pyg_loader, take_apart, whole_batch_size
from ddp_extras.streams import has_lanes, is_stream
from train import GraphCollate

MOST_RARE_GRAPHS = 103


@dataclass
class Split:
    name: str
    dataset: Any  # a dataset, an IterableDataset, or a function (lane, lanes, epoch)
    collate: Any
    pyg_options: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = False  # its batches cannot be split

    @property
    def is_stream(self) -> bool:
        return is_stream(self.dataset)

    @property
    def length(self) -> int | None:
        try:
            return len(self.dataset)
        except TypeError:
            return None

    def some_samples(self, count: int, rows: list[int] | None = None) -> Iterator[Any]:
        """A stream's first, or else evenly spread ones, of all or of these rows."""
        if self.is_stream:
            yield from islice(self.dataset(0, 1, 0) if has_lanes(self.dataset) else self.dataset, count)
            return
        chosen = rows or range(len(self.dataset))
        at_once = getattr(self.dataset, "__getitems__", None)
        for place in spread(len(chosen), count):
            yield at_once([chosen[place]])[0] if at_once else self.dataset[chosen[place]]

    def batch_of(self, samples: list[Any], others: Iterable[Any] = ()) -> Any:
        """A batch of graphs has the types of the `others` too."""
        if self.collate:
            return self.collate(samples)
        types = merge_types({self.name: layouts_of(enumerate(others))}, {})
        return collate_unscanned(samples, GraphCollate, types, **self.pyg_options)


def open_split(name: str, source: Any, collate: Any, shuffle: bool) -> Split:
    if hasattr(source, "edge_subgraph"):  # one Data or HeteroData
        return Split(name, [source], itemgetter(0), is_whole=True)
    if not isinstance(source, DataLoader):
        return Split(name, source, collate)
    if name == "train" and shuffle and is_pyg_loader(source, "TemporalDataLoader"):
        raise UserError("The train data is a TemporalDataLoader, whose events must stay in order. Pass --no-shuffle.")
    dataset, own_collate, pyg_options = take_apart(name, source)
    return Split(name, dataset, collate or own_collate, pyg_options, is_whole=bool(whole_batch_size(source)))


def spread(length: int, count: int) -> list[int]:
    """Up to `count` numbers, evenly spread below `length`."""
    count = min(count, length)
    return [number * length // count for number in range(count)]


@dataclass
class ShortStream(IterableDataset[Any]):
    stream: Any
    count: int

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return islice(self.stream, self.count)


class SizedShortStream(ShortStream):
    def __len__(self) -> int:
        return min(self.count, len(self.stream))


def short_lane(source: Any, count: int, lane: int, lanes: int, epoch: int) -> Iterator[Any]:
    return islice(source(lane, lanes, epoch), len(range(lane, count, lanes)))


def pick_rows(split: Split, count: int) -> list[int]:
    """Evenly spread samples and, of graphs, one with each rare type, since only those reach some layers."""
    if split.is_stream or not split.length or not hasattr(split.dataset, "__getitem__"):
        return []
    rare: list[int] = []
    if split.collate is None and graphs_in(next(split.some_samples(1))):
        base = under_subsets(split.dataset)
        most = 5000 if isinstance(base, list | tuple) or is_plain_in_memory(base) else 200
        numbered = zip(spread(split.length, most), split.some_samples(most), strict=True)
        rare = sorted(set(layouts_of(numbered).values()))
    rows = list(dict.fromkeys([*rare, *spread(len(split.dataset), count)]))
    return sorted(rows[: max(count, min(len(rare), MOST_RARE_GRAPHS))])


def sliced_source(split: Split, rows: list[int], count: int) -> Any:
    if has_lanes(split.dataset):
        return partial(short_lane, split.dataset, count)
    if split.is_stream:
        return (ShortStream if split.length is None else SizedShortStream)(split.dataset, count)
    if isinstance(split.collate, itemgetter):
        return split.dataset[0]
    if not rows:
        return split.dataset  # for train.py to refuse
    if split.pyg_options:
        import torch_geometric.loader

        return torch_geometric.loader.DataLoader(Subset(split.dataset, rows), **split.pyg_options)
    return Subset(split.dataset, rows)
