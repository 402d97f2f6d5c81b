"""Other orders of an epoch's samples than torch.randperm: weighted, and too long to list."""

from __future__ import annotations

import torch
from torch import Tensor

LONGEST_LISTED_ORDER = 2**22  # samples
STRETCH = 2**16  # how many places of a long order are worked out at once


def weighted_order(weights: Tensor, generator: torch.Generator) -> Tensor:
    """With replacement. torch.multinomial takes no more than 2**24 weights."""
    ends = weights.cumsum(0)
    points = torch.rand(len(weights), generator=generator, dtype=torch.float64) * ends[-1]
    return torch.searchsorted(ends, points, right=True)


class LongOrder:
    """A permutation of range(length), or that range itself if there is no generator. Slices of it are tensors."""

    def __init__(self, length: int, generator: torch.Generator | None) -> None:
        self.length = length
        self.half_bits = ((length - 1).bit_length() + 1) // 2
        self.keys = torch.randint(2**30, (6,), generator=generator).tolist() if generator else []
        self.start, self.stretch = 0, torch.zeros(0, dtype=torch.long)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, places: slice) -> Tensor:
        start, stop, _ = places.indices(self.length)
        if start < self.start or stop > self.start + len(self.stretch):
            self.start = start
            self.stretch = self.scrambled(torch.arange(start, min(max(stop, start + STRETCH), self.length)))
        return self.stretch[start - self.start : stop - self.start]

    def scrambled(self, numbers: Tensor) -> Tensor:
        """A Feistel network permutes all numbers of so many bits. One that lands beyond the length goes round again."""
        mask = 2**self.half_bits - 1
        left, right = numbers >> self.half_bits, numbers & mask
        for key in self.keys:
            mixed = (right ^ key) * 0x45D9F3B & 0xFFFFFFFF
            mixed = (mixed ^ mixed >> 16) * 0x45D9F3B & 0xFFFFFFFF
            left, right = right, left ^ (mixed ^ mixed >> 16) & mask
        numbers = left << self.half_bits | right
        is_beyond = numbers >= self.length
        if is_beyond.any():
            numbers[is_beyond] = self.scrambled(numbers[is_beyond])
        return numbers
