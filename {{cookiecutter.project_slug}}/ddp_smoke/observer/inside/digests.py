"""Small numbers that stand for tensors, batches and generators, so that ranks can be compared."""

from __future__ import annotations

import random
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    """The tensors, arrays, numbers and texts in a batch."""
    if getattr(getattr(value, "dtype", None), "hasobject", False):  # its bytes are addresses
        value = value.tolist()
    if isinstance(value, torch.Tensor | int | float | str | PurePath) or hasattr(type(value), "tobytes"):
        yield value
        return
    if hasattr(type(value), "edge_stores"):  # a graph of PyG's
        value = value.stores
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple) and depth:
        for part in value[:1024]:
            yield from leaves(part, depth - 1)


def tensor_digest(tensor: torch.Tensor) -> int | None:
    """A sum of integers is exact in any order, and some of the elements show their order. None if it cannot be read."""
    try:
        with torch._C.DisableTorchFunction():
            values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
            bits = values.reshape(-1).view(INTEGERS[values.element_size()])
            some = bits[:: len(bits) // 64 | 1]
            return checksum((list(values.shape), int(bits.sum(dtype=bits.dtype)), some.tolist()))
    except Exception:  # it is lazy, sharded, or on the meta device
        return None


def digest(value: Any) -> int:
    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return tensor_digest(leaf)
        return zlib.crc32(leaf.tobytes()) if hasattr(leaf, "tobytes") else leaf

    return checksum([of_leaf(leaf) for leaf in leaves(value)])


def torch_generator_state() -> tuple[int, int]:
    return torch.initial_seed(), zlib.crc32(bytes(torch.get_rng_state().tolist()))


def generator_states() -> dict[str, tuple[int, int]]:
    """For each global generator: what a few more random numbers leave the same, and its exact state."""
    words = random.getstate()[1]
    states = {"random": (hash(words[:-1]), words[-1])}
    states["torch"] = torch_generator_state()
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        states["numpy"] = (digest(state.get("key")), state.get("pos", 0))
    return states


def own_generator_states(dataset: Any) -> dict[str, tuple[int, int]]:
    """The same for generators that a dataset holds. Any random number changes the first of the two."""
    states = {}
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, torch.Generator):
            states[f"self.{name}"] = (digest(value.get_state()), 0)
        elif type(value) is random.Random:
            states[f"self.{name}"] = (hash(value.getstate()[1]), 0)
        elif type(value).__module__.startswith("numpy.random") and hasattr(value, "normal"):
            states[f"self.{name}"] = (digest(value._bit_generator.state), 0)
    return states
