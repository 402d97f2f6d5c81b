"""PyG's loaders as splits. Each lends its samples and its way to make a batch."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from engine.graphs.collating import Collate


@dataclass
class Lent:
    dataset: Any
    collate: Collate | None = None
    pyg_options: dict[str, Any] = field(default_factory=dict)  # of Batch.from_data_list
    is_in_time_order: bool = False


def from_pyg_loader(loader: Any) -> Lent | None:
    pyg = sys.modules.get("torch_geometric.loader")
    if pyg and isinstance(loader, pyg.NodeLoader | pyg.LinkLoader):
        return Lent(loader.dataset, partial(sample_neighbourhood, loader))
    if pyg and isinstance(loader, pyg.TemporalDataLoader):
        return Lent(range(len(loader.data)), partial(gather_events, loader), is_in_time_order=True)
    if pyg and isinstance(loader, pyg.DataLoader):
        options = {"follow_batch": loader.follow_batch, "exclude_keys": loader.exclude_keys}
        return Lent(loader.dataset, pyg_options={name: value for name, value in options.items() if value})
    return None


def sample_neighbourhood(loader: Any, seeds: list[int]) -> Any:
    sampled = loader.collate_fn(seeds)
    return sampled if loader.filter_per_worker else loader.filter_fn(sampled)


def gather_events(loader: Any, events: list[int]) -> Any:
    """The loader's own batch of just these events. Its negative samples come from the range of all events."""
    single = type(loader)(loader.data[torch.tensor(events)], len(events))
    vars(single).update({name: value for name, value in vars(loader).items() if name.endswith(("_dst", "_ratio"))})
    return single([0])
