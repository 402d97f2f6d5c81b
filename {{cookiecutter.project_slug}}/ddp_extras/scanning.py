"""Find the splits whose samples hold graphs, and give each its types, its sizes and its fastest way to a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch

from ddp_extras import graphs
from ddp_extras.packed_graphs import Originals
from ddp_extras.workers import read_aside


def scan(split: Any, all_gather: Callable[[Any], list[Any]]) -> tuple[graphs.Layouts, torch.Tensor]:
    """The ranks share the work. Return the layouts of the graphs, and the sizes of those that are made on access."""
    shares = all_gather(read_aside(split, partial(scan_share, split, split.job.rank, split.job.size)))
    layouts: graphs.Layouts = {}
    for layout, number in sorted(chain(*(share.items() for share, _ in shares)), key=lambda item: item[1]):
        layouts.setdefault(layout, number)  # in the order that one process would have found them
    sizes = torch.zeros(len(split) if layouts and not split.in_memory else 0, dtype=torch.int32)
    for _, share in shares:
        sizes[list(share)] = torch.tensor(list(share.values()), dtype=torch.int32)
    return layouts, sizes


def scan_share(split: Any, rank: int, ranks: int) -> tuple[graphs.Layouts, dict[int, int]]:
    sizes: dict[int, int] = {}

    def samples(numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        for number in numbers:
            with suppress(Exception):  # the step that needs an unreadable sample will name it
                if not split.in_memory:
                    split.seed_everything(split.seed, "scan", number)  # so that sizes do not depend on the rank
                sample = split.dataset[number]
                if not split.in_memory:
                    sizes[number] = graphs.size_of(sample)
                yield number, sample

    first = next(samples([0, len(split) - 1]), (0, None))
    if not graphs.graphs_in(first[1]):
        return {}, {}
    numbers: Iterable[int] = range(rank, len(split), ranks)
    if columns := graphs.own_columns(split.dataset):  # its graphs are alike, so the largest of each type will do
        numbers = sorted({int(column.sizes.argmax()) for column in columns.values()})
    return graphs.layouts_of(chain([first], samples(numbers))), sizes


def batch_as_graphs(
    split: Any, graph_collate: Any, types: graphs.Types, most_bytes: float | None, may_change: bool
) -> None:
    """Graphs that are stored in memory are packed, if no copy of over `most_bytes` is needed.

    Not if the task has a place to change them: a change through NumPy or `.data` leaves no trace in a tensor.
    """
    trial = [*split.examples, len(split) // 2, len(split) - 1][: len(split)]
    batchers = read_aside(split, partial(try_batchers, split, graph_collate, types, trial))
    split.collate, split.is_padded = partial(graphs.collate_nested, batchers), False
    may_pack = split.in_memory and () in types and not split.pyg_options and len(split) > 1 and not may_change
    if may_pack and (most_bytes is not None or graphs.own_columns(split.dataset)):
        with suppress(RuntimeError):  # tensors from inference_mode do not count their changes
            packed = batchers[()].pack(split.dataset, trial, most_bytes or 0)
            split.originals, split.read_whole = packed and Originals(split.dataset), packed


def try_batchers(split: Any, graph_collate: Any, types: graphs.Types, trial: list[int]) -> Any:
    samples = []
    with suppress(Exception):  # with no samples to try packing on, PyG makes the batches
        samples = [split.dataset[number] for number in trial]
    return graphs.batchers_for(graph_collate, types, samples, **split.pyg_options)


def sizes_in_memory(split: Any) -> torch.Tensor:
    """Nodes and edges."""
    if packed := split.read_whole:
        return packed.sizes[:, [name in ("num_nodes", "edge_index") for _, name in packed.columns]].sum(1)
    return torch.tensor([graphs.size_of(split.dataset[number]) for number in range(len(split))])
