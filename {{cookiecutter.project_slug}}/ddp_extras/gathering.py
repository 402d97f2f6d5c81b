"""Give every rank the outputs of all. Tensors of any shapes travel in one all-gather, and never leave the device."""

from __future__ import annotations

import io
import math
import pickle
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
            return [value.tolist()] if hasattr(value, "tolist") else None  # from NumPy
        self.tensors.append((value, start := self.size))
        self.size += ALIGNMENT * math.ceil(value.nbytes / ALIGNMENT)
        return start, str(value.dtype).removeprefix("torch."), tuple(value.shape)


class Unpacker(pickle.Unpickler):
    """It knows no class or function, so what another rank sends cannot run as code."""

    def __init__(self, header: Tensor, row: Tensor) -> None:
        super().__init__(io.BytesIO(bytes(header.tolist())))
        self.row = row

    def find_class(self, module: str, name: str) -> NoReturn:
        raise UserError(f"step's outputs hold a {name}. Hand batch_loss only tensors, numbers, texts and their lists.")

    def persistent_load(self, place: Any) -> Any:
        if isinstance(place, list):
            return place[0]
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


def all_gather_values(value: Any, device: torch.device) -> list[Any]:
    """Each rank's value, with detached tensors. Their shapes go from host to host, so nothing waits for the device."""
    packed = Packer(value)
    header = packed.header.getvalue()
    sizes = torch.stack(all_gather_equal(torch.tensor([len(header), packed.size])))
    header_size, row_size = sizes.amax(0).tolist()
    row = torch.zeros(row_size + ALIGNMENT, dtype=torch.uint8, device=device)
    for tensor, start in packed.tensors:
        view_at(row, start, tensor.dtype, tensor.shape).copy_(tensor.detach())
    headers = all_gather_equal(torch.frombuffer(bytearray(header.ljust(header_size)), dtype=torch.uint8))
    return [Unpacker(*share).load() for share in zip(headers, all_gather_equal(row), strict=True)]
