"""A small slice of each split, of the same kind as the whole: a dataset, a stream or lanes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

from torch.utils.data import IterableDataset, Subset

from engine.base.indices import spread
from engine.batches.splits import Split
from engine.graphs.seam import survey_in_memory

MOST_RARE_GRAPHS = 103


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


def pick_rows(split: Split, count: int, workers: int) -> list[int]:
    """Evenly spread samples and, of graphs, one with each rare type, since only those reach some layers."""
    candidates = spread(len(split.dataset), 5000 if split.in_memory else 200)
    rare: list[int] = []
    if split.collate is None and split.fetch_whole is None:
        job = partial(survey_in_memory, Subset(split.dataset, candidates), range(len(candidates)))
        [found] = split.read_aside([job], workers)
        rare = sorted({candidates[index] for layouts in found.survey.values() for index in layouts.values()})
    rows = list(dict.fromkeys([*rare, *spread(len(split.dataset), count)]))
    return sorted(rows[: max(count, min(len(rare), MOST_RARE_GRAPHS))])


def repeated(rows: list[int], count: int) -> list[int]:
    return list(islice(cycle(rows), count))


def sliced_source(split: Split, rows: list[int], count: int) -> Any:
    if split.has_lanes:
        return partial(short_lane, split.dataset, count)
    if split.is_stream:
        return (ShortStream if split.length is None else SizedShortStream)(split.dataset, count)
    if split.pyg_options:
        from torch_geometric.loader import DataLoader

        return DataLoader(Subset(split.dataset, rows), **split.pyg_options)
    return Subset(split.dataset, rows)
