"""The one way to walk a batch, or any nest of containers: to move it, to fingerprint it and to compare it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def has_stores(value: Any) -> bool:
    """Whether this is one of PyG's graphs, which keep their attributes in a list of mappings."""
    return isinstance(getattr(type(value), "stores", None), property)


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key. None for anything else."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if has_stores(value):
        return {(number, name): part for number, store in enumerate(value.stores) for name, part in store.items()}
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value) if hasattr(value, field.name)}
    return dict(vars(value)) if isinstance(value, SimpleNamespace) else None


def with_parts(container: Any, parts: dict[Any, Any]) -> Any:
    """A container like this one that holds these parts. The original, which may be the dataset's own, is left alone."""
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return type(container)(*parts.values())
    if isinstance(container, tuple):
        return type(container)(parts.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return parts
    other = copy.copy(container)
    stores = other.stores if has_stores(other) else None
    for key, part in parts.items():
        if stores:
            stores[key[0]][key[1]] = part
        elif isinstance(other, list | dict | MutableMapping):
            other[key] = part
        else:
            object.__setattr__(other, key, part)  # even in a frozen dataclass
    return other


def map_leaves(function: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    parts = None if is_leaf and is_leaf(value) else parts_of(value)
    if parts is None:
        return function(value)
    return with_parts(value, {key: map_leaves(function, part, is_leaf) for key, part in parts.items()})


def named_leaves(value: Any, name: str = "", object_depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Each leaf with its place. Other objects are opened too, but not far: they may point at anything."""
    parts = parts_of(value)
    is_object = parts is None and hasattr(value, "__dict__") and not hasattr(value, "__array__") and not callable(value)
    if is_object and object_depth:
        parts, object_depth = vars(value), object_depth - 1
    if parts is None:
        yield name, value
        return
    for key, part in parts.items():
        yield from named_leaves(part, f"{name}[{key!r}]", object_depth)


def to_device(batch: Any, device: torch.device) -> Any:
    def moves_itself(item: Any) -> bool:
        return hasattr(item, "to") and not has_stores(item)

    def move(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return copy.copy(item).to(device) if moves_itself(item) else item  # its `to` may work in place
        if item.is_cpu and item.layout is torch.strided and device.type not in ("mps", "meta"):
            return item.pin_memory().to(device, non_blocking=True)  # from pinned memory, the host need not wait
        return item.to(device)

    return batch if device.type == "cpu" else map_leaves(move, batch, moves_itself)
