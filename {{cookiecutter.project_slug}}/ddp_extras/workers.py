"""Loader workers: batches with more tensors than files may be open, and reading at the start without opening files."""

from __future__ import annotations

import pickle
import resource
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info


class Copied:
    """Sends a value from a worker as one copy. Otherwise each of its tensors takes an open file."""

    def __init__(self, value: Any, warning: str = "") -> None:
        self.pickled, self.warning = pickle.dumps(value), warning

    def __reduce__(self) -> Any:
        return receive, (self.pickled, self.warning)


def receive(pickled: bytes, warning: str) -> Any:
    if warning:
        warnings.warn(warning, stacklevel=1)
    return pickle.loads(pickled)  # from this process's own worker


def for_transport(batch: Any) -> Any:
    if not get_worker_info():
        return batch
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]
    for tensor in tensors:
        is_expanded = tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()
        if is_expanded:  # it could not be pinned
            tensor.data = tensor.contiguous()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8  # several batches are on their way
    if 0 < limit < len(tensors):
        return Copied(batch, "Batches hold too many tensors for the open-file limit (ulimit -n), so workers copy them.")
    return batch


def leaves(value: Any, object_depth: int = 2) -> Iterator[Any]:
    """What is in a nest of containers and graphs. Other objects are opened too, but not far: they may hold anything."""
    if isinstance(getattr(type(value), "stores", None), property):
        value = value.stores
    elif (
        hasattr(value, "__dict__") and not hasattr(value, "__array__") and not isinstance(value, Mapping | list | tuple)
    ):
        value, object_depth = vars(value) if object_depth else {}, object_depth - 1
    if not isinstance(value, Mapping | list | tuple):
        yield value
        return
    for part in value.values() if isinstance(value, Mapping) else value:
        yield from leaves(part, object_depth)


def read_aside(split: Any, read: Callable[[], Any]) -> Any:
    """Return read(). If the split will have workers, it runs in a worker of its own.

    A file that the first read opened here would be shared by all later workers, which would then read wrong records.
    """
    if not split.workers or split.in_memory:
        return read()
    jobs: Any = [read]
    [result] = DataLoader(jobs, None, collate_fn=copied_result, num_workers=1, worker_init_fn=split.start_worker)
    return result


def copied_result(read: Any) -> Copied:
    return Copied(read())
