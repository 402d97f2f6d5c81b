"""Looking into batches, outputs and models, and running a model without changing it."""

from __future__ import annotations

import copy
import random
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


def is_graph(value: Any) -> bool:
    return isinstance(getattr(type(value), "stores", None), property)


def parts_of(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key. None for anything else."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if is_graph(value):
        return value.to_dict()
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    return vars(value) if isinstance(value, SimpleNamespace) else None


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


def identity(value: Any) -> int:
    """Equal, in any process, for samples or batches whose tensors, arrays, numbers and text are."""
    return hash(tuple(sorted(zlib.crc32(content_of(leaf), zlib.crc32(n.encode())) for n, leaf in named_leaves(value))))


def content_of(leaf: Any) -> bytes:
    if isinstance(leaf, Tensor):
        values = leaf.detach() if leaf.layout is torch.strided else leaf.detach().to_sparse_coo().coalesce().values()
        values = (torch.view_as_real(values) if values.is_complex() else values).as_subclass(Tensor).flatten()
        values = (100 * values.double()).asinh().nan_to_num(1, 2, 3)  # or one large column would hide all others
        return repr((leaf.shape, float(values @ torch.arange(1, len(values) + 1).double().sin()))).encode()
    if hasattr(leaf, "__array__") and not isinstance(leaf, type):
        array = leaf.__array__()
        return content_of(str(array.tolist())) if array.dtype.hasobject else array.tobytes()
    known = leaf if isinstance(leaf, str | bytes | int | float) else type(leaf).__name__
    return re.sub(r" at 0x\w+", "", ascii(known)).encode()


def sketch(tensor: Tensor) -> Tensor:
    """Up to 2,000 of a tensor's values, and its mean."""
    flat = tensor.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return torch.cat([flat[:: 1 + len(flat) // 2000].double(), flat.sum().double()[None] / max(1, len(flat))])


def summed_loss(outputs: Any) -> tuple[Tensor, float] | None:
    """The sum of the items' losses, and their number. None for outputs with no such loss: train.py judges those."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    if not isinstance(loss, Tensor):
        return None
    if loss.dim() == 0:
        count = torch.as_tensor(outputs.get("count", [])).double()
        return ((loss * count.item()).nan_to_num(), count.item()) if count.numel() == 1 else None
    weight = outputs.get("weight")
    if weight is not None and getattr(weight, "shape", None) != loss.shape:
        return None
    total = loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))
    return total, loss.numel() if weight is None else weight.sum().item()


def joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """The outputs of many micro-batches, as batch_loss gets them."""
    whole: dict[str, Any] = {}
    for name in {name: None for part in parts for name in part}:
        values = [part[name] for part in parts if name in part]
        if isinstance(values[0], list | tuple):
            whole[name] = [item for value in values for item in value]
        elif len({torch.as_tensor(value).shape[1:] for value in values}) == 1:
            whole[name] = torch.cat([torch.atleast_1d(torch.as_tensor(value)) for value in values])
    return whole


def reseed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def has_running_statistics(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")  # BatchNorm and its kin


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undo what forward passes do to a model's modes, caches, counters and buffers."""
    attributes = {
        module: {name: copy.copy(x) if type(x) in (list, dict, set) else x for name, x in vars(module).items()}
        for module in model.modules()
    }
    values = {buffer: buffer.detach().clone() for buffer in model.buffers() if buffer.layout is torch.strided}
    was_training = model.training
    try:
        yield
    finally:
        model.train(was_training)  # some modules do work of their own in train()
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)
        for buffer, value in values.items():
            buffer.data = value
