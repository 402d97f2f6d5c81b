"""A split: the task's dataset, stream or loader, and the fastest way from its samples to a batch."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from engine.base.errors import UserError
from engine.base.indices import as_index, base_of, under_subsets
from engine.graphs.seam import Collate, Lent, collate_unsurveyed, from_pyg_loader, is_plain_in_memory
from engine.launch.processes import start_worker


@dataclass
class Split:
    name: str
    dataset: Any  # with __len__ and __getitem__; or a stream: an IterableDataset, or a function (lane, lanes, epoch)
    collate: Collate | None = None  # a list of samples -> a batch; None for torch's default
    fetch_whole: Callable[[list[int]], Any] | None = None  # sample numbers -> a batch, with no call for each sample
    in_memory: bool = False
    draws: bool = True  # fetching runs the user's code, which may draw random numbers
    weights: Tensor | None = None  # how often to draw each sample
    sizes: Tensor | None = None  # of each sample
    is_padded: bool = False  # a micro-batch costs its largest size for each sample, and not their sum
    keeps_order: bool = False  # of the samples within a batch, though they have sizes
    is_in_time_order: bool = False
    lists_its_order: bool = False  # however long it is, as runs of checkpoint format 1 did
    pyg_options: dict[str, Any] = field(default_factory=dict)
    cover: Callable[[], Any] | None = None  # makes a batch in which every type of node and edge has a member

    @property
    def has_lanes(self) -> bool:
        return is_lane_function(self.dataset)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset) or self.has_lanes

    @property
    def length(self) -> int | None:
        try:
            return len(self.dataset)
        except TypeError:
            return None

    def samples(self, indices: list[int]) -> list[Any]:
        at_once = getattr(self.dataset, "__getitems__", None)
        return at_once(indices) if at_once else [self.dataset[index] for index in indices]

    def batch_of(self, samples: list[Any]) -> Any:
        return (self.collate or default_collate)(samples)

    def fetch(self, indices: list[int]) -> Any:
        return self.fetch_whole(indices) if self.fetch_whole else self.batch_of(self.samples(indices))

    def read_aside(self, jobs: list[Callable[[], Any]], workers: int) -> Iterator[Any]:
        """The results of jobs that read samples. Where loader workers are to come, a worker of their own does them:
        a file that the first read opened here would be shared by all later workers, which would read wrong records.
        """
        if self.in_memory or not workers:
            return map(call_job, jobs)
        as_dataset: Any = jobs
        return map(
            pickle.loads,
            DataLoader(as_dataset, None, collate_fn=pickled_result, num_workers=1, worker_init_fn=start_worker),
        )


def call_job(job: Any) -> Any:
    return job()


def pickled_result(job: Any) -> bytes:
    return pickle.dumps(job())  # or each of its tensors would take an open file


def is_lane_function(source: Any) -> bool:
    return callable(source) and not hasattr(source, "__getitem__") and not isinstance(source, Iterable)


def plain_split(name: str, source: Any, collate: Collate | None) -> Split:
    """What can be known without reading a sample."""
    lent = take_from_loader(name, source) if isinstance(source, DataLoader) else Lent(source)
    source, collate = lent.dataset, collate or lent.collate
    split = Split(name, source, collate, pyg_options=lent.pyg_options, is_in_time_order=lent.is_in_time_order)
    if split.is_stream:
        split.collate = collate or collate_unsurveyed
        return split
    if not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
        raise UserError(
            f"The {name} data is a {type(source).__name__}, which cannot be indexed or opened anew. Return a list, a "
            "dataset with __len__ and __getitem__, an IterableDataset, or a function (lane, lanes, epoch)."
        )
    if len(source) == 0:
        alternative = ", or leave it out" if name in ("val", "test") else ""
        raise UserError(f"The {name} data is empty. Give it samples{alternative}.")
    base = base_of(source)
    split.in_memory = type(base) in (list, tuple, TensorDataset) or is_plain_in_memory(base)
    split.draws = collate is not None or not split.in_memory
    if collate is None and type(base) is TensorDataset:
        split.fetch_whole = partial(fetch_rows, base.tensors, under_subsets(source)[1])
    return split


def fetch_rows(tensors: tuple[Tensor, ...], rows: Tensor | None, indices: list[int]) -> list[Tensor]:
    index = as_index(indices) if rows is None else rows[as_index(indices)]
    return [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors]


def take_from_loader(name: str, loader: DataLoader[Any]) -> Lent:
    """A loader lends its dataset and its collate function. What would change the samples is refused."""
    if type(loader.batch_sampler) is not BatchSampler:
        raise UserError(
            f"The {name} loader makes its batches in its own way (batch_sampler, or batch_size=None), which cannot be "
            "shared out. Return a dataset of single samples; sample_sizes groups them by length."
        )
    sampler: Any = loader.sampler
    takes_each_once = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    if type(sampler) is RandomSampler:
        takes_each_once = not sampler.replacement and len(sampler) == len(sampler.data_source)
    if not takes_each_once and not isinstance(loader.dataset, IterableDataset):
        raise UserError(
            f"The {name} loader has its own {type(sampler).__name__}, which cannot be shared out or resumed. "
            "Use sample_weights for weighted draws, or a Subset for a part of the data."
        )
    if lent := from_pyg_loader(loader):
        return lent
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise UserError(f"The {name} loader, a {type(loader).__name__}, iterates in its own way. Return its dataset.")
    return Lent(loader.dataset, None if loader.collate_fn is default_collate else loader.collate_fn)
