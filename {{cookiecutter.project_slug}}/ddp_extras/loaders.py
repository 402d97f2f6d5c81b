"""A loader of torch or PyG as a split. It provides its samples and its way to make a batch."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch.utils import data

from ddp_extras import UserError

WHAT_IS_USED = (
    "the loader provides its dataset and collate function. Its batch size, order, drop_last, workers and "
    "worker_init_fn are not used: see --batch-size, --no-shuffle, --drop-last and --workers."
)
# In these loaders of PyG, a sample does not depend on the others in its batch.
SPLITTABLE = ("DataLoader", "DenseDataLoader", "DataListLoader", "NodeLoader", "LinkLoader", "TemporalDataLoader")


def take_apart(name: str, loader: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Return the dataset, the collate function and PyG's batching options. Refuse what would change the samples."""
    if type(loader.batch_sampler) is not data.BatchSampler:
        raise UserError(
            f"The {name} loader makes its batches in its own way (batch_sampler, or batch_size=None), which ranks "
            "cannot share. Return a dataset of single samples; sample_order or sample_sizes can group them."
        )
    sampler = loader.sampler
    takes_each_once = type(sampler) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
    if type(sampler) is data.RandomSampler:
        takes_each_once = not sampler.replacement and len(sampler) == len(sampler.data_source)
    if not takes_each_once and not isinstance(loader.dataset, data.IterableDataset):
        raise UserError(
            f"The {name} loader has its own {type(sampler).__name__}, which cannot be shared or resumed. "
            "Use sample_weights for weighted sampling, sample_order for any order, or a Subset for a part of the data."
        )
    if is_pyg_loader(loader, "NodeLoader", "LinkLoader"):
        return loader.dataset, partial(sample_neighbourhood, loader), {}
    if is_pyg_loader(loader, "TemporalDataLoader"):
        return range(len(loader.data)), partial(gather_events, loader), {}
    if is_pyg_loader(loader, "DataLoader"):
        options = {"follow_batch": loader.follow_batch, "exclude_keys": loader.exclude_keys}
        return loader.dataset, None, {option: value for option, value in options.items() if value}
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise UserError(f"The {name} loader, a {type(loader).__name__}, iterates in its own way. Return its dataset.")
    return loader.dataset, None if loader.collate_fn is data.default_collate else loader.collate_fn, {}


def whole_batch_size(loader: Any) -> int | None:
    """The size of a batch that must not be split: two halves of a subgraph would lack the edges between them."""
    is_plain = type(loader) is data.DataLoader or loader.collate_fn is data.default_collate
    return None if is_plain or is_pyg_loader(loader, *SPLITTABLE) else loader.batch_size


def is_pyg_loader(loader: Any, *class_names: str) -> bool:
    pyg = sys.modules.get("torch_geometric.loader")  # never imported for its own sake
    return pyg is not None and isinstance(loader, tuple(getattr(pyg, name) for name in class_names))


def sample_neighbourhood(loader: Any, seeds: list[int]) -> Any:
    sampled = loader.collate_fn(seeds)
    return sampled if loader.filter_per_worker else loader.filter_fn(sampled)


def gather_events(loader: Any, events: list[int]) -> Any:
    """The loader's own batch of just these events. Its negative samples come from the range of all events."""
    single = type(loader)(loader.data[torch.tensor(events)], len(events))
    vars(single).update({name: value for name, value in vars(loader).items() if name.endswith(("_dst", "_ratio"))})
    return single([0])
