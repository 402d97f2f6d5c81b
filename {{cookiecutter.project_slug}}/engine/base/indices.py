"""Sample numbers as tensors."""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset


def as_index(numbers: list[int]) -> Tensor:
    return torch.frombuffer(array("q", numbers), dtype=torch.long)  # several times as fast as torch.tensor


def base_of(dataset: Any) -> Any:
    """The dataset under any Subsets."""
    return base_of(dataset.dataset) if type(dataset) is Subset else dataset


def under_subsets(dataset: Any) -> tuple[Any, Tensor | None]:
    """That dataset, and which of its rows they select."""
    if type(dataset) is not Subset:
        return dataset, None
    base, rows = under_subsets(dataset.dataset)
    chosen = torch.as_tensor(dataset.indices, dtype=torch.long)
    return base, torch.where(chosen < 0, chosen + len(base), chosen) if rows is None else rows[chosen]


def spread(length: int, count: int) -> list[int]:
    """Up to `count` numbers, evenly spread below `length`."""
    count = min(count, length)
    return [number * length // count for number in range(count)]
