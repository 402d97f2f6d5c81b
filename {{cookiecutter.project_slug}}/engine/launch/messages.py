"""Plain values and tensors between ranks. Torch's own object collectives would unpickle anything."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.base.errors import UserError
from engine.base.walk import map_leaves

LARGE_TENSOR = 2**20  # bytes


def encode(value: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def load_plain(source: Any, what: str, **arguments: Any) -> Any:
    """torch.load, which runs no code, with a message for what it therefore refuses."""
    try:
        return torch.load(source, map_location="cpu", weights_only=True, **arguments)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        kind = found[1] if found else "an object"
        raise UserError(f"Cannot store {kind} in {what}. Use tensors, float() or .tolist().") from None


def reloaded(value: Any, what: str) -> Any:
    """The value as a checkpoint or another rank would give it back."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return load_plain(buffer, what)


def send_value(value: Any, move: Callable[[Tensor], Any]) -> None:
    content = encode(value)
    move(torch.tensor([len(content)]))
    move(content)


def receive_value(move: Callable[[Tensor], Any]) -> Any:
    length = torch.zeros(1, dtype=torch.long)
    move(length)
    content = bytearray(int(length))
    move(torch.frombuffer(content, dtype=torch.uint8))
    return load_plain(io.BytesIO(content), "what ranks tell each other")


def broadcast_value(value: Any, source: int, beat: Callable[[], None]) -> Any:
    """Large tensors follow one by one, so that no rank holds a second copy, and each counts as progress."""
    large: list[Tensor] = []

    def move(tensor: Tensor) -> None:
        dist.broadcast(tensor, source)
        beat()

    def set_aside(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.layout is not torch.strided or leaf.nbytes < LARGE_TENSOR:
            return leaf
        large.append(leaf)
        return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")

    def fill_in(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_meta:
            leaf = torch.empty(leaf.shape, dtype=leaf.dtype)
            move(leaf.view(-1).view(torch.uint8))
        return leaf

    if dist.get_rank() != source:
        return map_leaves(fill_in, receive_value(move))
    send_value(map_leaves(set_aside, value), move)
    for tensor in large:
        move(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8))
    return value
