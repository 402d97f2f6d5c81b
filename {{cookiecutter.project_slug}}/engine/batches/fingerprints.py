"""Fingerprints of data. Floats are summed, not hashed: their last bits vary with the CPU and its threads."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.base.indices import spread
from engine.base.seeds import reseed
from engine.base.walk import named_leaves
from engine.batches.splits import Split

FINGERPRINT_WORK = 1_000_000  # about how many numbers of a split are read


class Digest(NamedTuple):
    checksum: int = 0  # of what is exact
    projection: float = 0.0  # of what is rounded
    squares: float = 0.0
    work: int = 50


def digest_leaf(leaf: Any) -> Digest:
    if isinstance(leaf, float) or (hasattr(leaf, "__array__") and not isinstance(leaf, Tensor | str)):
        leaf = array_as_tensor(leaf)
    if not isinstance(leaf, Tensor):
        known = leaf if isinstance(leaf, str | bytes | int | list) else type(leaf).__name__
        return Digest(zlib.crc32(re.sub(r" at 0x\w+", "", ascii(known)).encode()))
    values = leaf.detach().cpu()
    if values.layout is not torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    values = (torch.view_as_real(values) if values.is_complex() else values).as_subclass(Tensor).flatten()
    places, work = torch.arange(1, len(values) + 1), max(len(values), 2000)
    if not values.is_floating_point():
        return Digest(zlib.crc32(str((leaf.shape, int((values.long() * places * places).sum()))).encode()), work=work)
    values = (100 * values.double()).asinh().nan_to_num(1, 2, 3)  # or one large column would hide all others
    return Digest(
        zlib.crc32(str(leaf.shape).encode()), float(values @ places.double().sin()), float(values @ values), work
    )


def array_as_tensor(array: Any) -> Any:
    """A NumPy array, a picture or the like. One of text or objects becomes a list."""
    values = array.__array__() if hasattr(array, "__array__") else array
    try:
        return torch.tensor(values.copy() if hasattr(values, "copy") else values)
    except TypeError:
        return values.flatten().tolist()


def digest_leaves(value: Any) -> dict[str, Digest]:
    return {name: digest_leaf(leaf) for name, leaf in named_leaves(value)}


def summed_digests(digests: dict[str, Digest]) -> dict[str, Any]:
    """Each leaf's place counts too, so that swapping two shows."""
    checksum, projection, squares = 0, 0.0, 0.0
    for name, digest in digests.items():
        checksum += zlib.crc32(name.encode(), digest.checksum)
        projection += digest.projection * (1 + zlib.crc32(name.encode()) / 2**32)
        squares += digest.squares
    norm = math.sqrt(squares)
    return {"checksum": checksum, "norm": norm, "projection": projection / (norm or 1)}


def fingerprint(split: Split, seed: int) -> dict[str, Any]:
    """Of evenly spread samples, in ever larger batches, until enough numbers are read."""
    numbers = spread(len(split.dataset), 8192 if split.in_memory else 32)
    order = torch.randperm(len(numbers), generator=torch.Generator().manual_seed(0))
    picks = [numbers[position] for position in order.tolist()]
    digests: dict[str, Digest] = {}
    start, work = 0, 0
    while start < len(picks) and work < FINGERPRINT_WORK:
        end = 4 * start + 8
        found, cost = stable_digests(lambda: split.fetch(picks[start:end]), split.draws, seed, start)  # noqa: B023
        digests |= {f"{start}{name}": digest for name, digest in found.items()}
        start, work = end, work + cost
    return summed_digests(digests)


def stable_digests(read: Callable[[], Any], draws: bool, *key: int) -> tuple[dict[str, Digest], int]:
    """Leave out what is random on every access, from a generator of the dataset's own. Also return the work done."""
    readings = []
    for _ in range(2 if draws else 1):
        reseed("fingerprint", *key)
        try:
            readings.append(digest_leaves(read()))
        except Exception:  # the step that needs this sample will name it
            return {}, 0
    stable = {name: digest for name, digest in readings[0].items() if readings[-1].get(name) == digest}
    return stable, 2000 * len(readings[0]) if stable != readings[0] else sum(each.work for each in stable.values())


def is_same_fact(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(is_same_fact, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-5) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)
