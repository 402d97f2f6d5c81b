"""Give every rank the outputs of all. Tensors of any shapes travel in one all-gather, and never leave the device."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_extras import UserError

ALIGNMENT = 16  # bytes. A tensor must begin at a multiple of its element's size.


class Packer(pickle.Pickler):
    """Writes a value without its tensors. Each of those gets a place in a row of bytes."""

    def __init__(self, value: Any) -> None:
        self.header, self.size = io.BytesIO(), 0
        self.tensors: list[tuple[Tensor, int]] = []
        super().__init__(self.header)
        self.dump(value)

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append((value, start := self.size))
        self.size += ALIGNMENT * math.ceil(value.nbytes / ALIGNMENT)
        return start, str(value.dtype).removeprefix("torch."), tuple(value.shape)


class Unpacker(pickle.Unpickler):
    """It knows no class or function, so what another rank sends cannot run as code."""

    def __init__(self, header: Tensor, row: Tensor) -> None:
        super().__init__(io.BytesIO(bytes(header.tolist())))
        self.row = row

    def find_class(self, module: str, name: str) -> NoReturn:
        raise UserError(f"step's outputs hold a {name}. Return only tensors, numbers, texts and their lists.")

    def persistent_load(self, place: Any) -> Any:
        start, dtype, shape = place
        return view_at(self.row, start, getattr(torch, dtype), shape).clone()


def view_at(row: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return row[start:].view(dtype)[: math.prod(shape)].view(shape)


def all_gather_equal(own: Tensor) -> list[Tensor]:
    if dist.get_world_size() == 1:
        return [own]
    shares = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, own)
    return shares


def gather_in_order(own: dict[int, Any], device: torch.device) -> dict[int, Any]:
    """All ranks' values by their numbers, detached. Shapes go from host to host, so nothing waits for the device."""
    packed = Packer(own)
    header = packed.header.getvalue()
    sizes = torch.stack(all_gather_equal(torch.tensor([len(header), packed.size])))
    header_size, row_size = sizes.amax(0).tolist()
    row = torch.zeros(row_size + ALIGNMENT, dtype=torch.uint8, device=device)
    for tensor, start in packed.tensors:
        view_at(row, start, tensor.dtype, tensor.shape).copy_(tensor.detach())
    headers = all_gather_equal(torch.frombuffer(bytearray(header.ljust(header_size)), dtype=torch.uint8))
    shares = [Unpacker(*share).load() for share in zip(headers, all_gather_equal(row), strict=True)]
    return dict(sorted(chain(*map(dict.items, shares))))


class JoinedOutputs(dict[str, Any]):
    """The outputs of many micro-batches, joined along the first dimension. Those of unequal widths are left out."""

    def __init__(self, parts: Sequence[Mapping[str, Any]]) -> None:
        self.names, self.names_read = dict.fromkeys(chain(*parts)), set[str]()
        for name in self.names:
            values = [part[name] for part in parts if name in part]
            if isinstance(values[0], list | tuple):
                self[name] = list(chain(*values))
            elif len({torch.as_tensor(value).shape[1:] for value in values}) == 1:
                self[name] = widened(torch.cat([torch.atleast_1d(torch.as_tensor(value)) for value in values]))

    def __getitem__(self, name: str) -> Any:
        self.names_read.add(name)
        return super().__getitem__(name)


@contextmanager
def as_one_process() -> Iterator[None]:
    """Hide the process group, or a library would gather a second time what has been gathered."""
    group, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    finally:
        dist.group.WORLD = group


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_tensors(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [map_tensors(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return function(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found
