"""Sample numbers as tensors, and whole batches of rows with no call for each sample."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset


def as_index(numbers: Sequence[int]) -> Tensor:
    return torch.frombuffer(array("q", numbers), dtype=torch.long)  # several times as fast as torch.tensor


def under_subsets(dataset: Any) -> Any:
    return under_subsets(dataset.dataset) if type(dataset) is Subset else dataset


def chosen_rows(dataset: Any) -> Tensor:
    """Which rows of the dataset under any Subsets are its samples."""
    if type(dataset) is not Subset:
        return torch.arange(len(dataset))
    return chosen_rows(dataset.dataset)[torch.as_tensor(dataset.indices, dtype=torch.long)]


def read_rows(dataset: Any, samples: Any) -> list[Tensor]:
    """The batch that default_collate would make of these samples of a TensorDataset, or of a Subset of one."""
    if type(dataset) is Subset:  # its indices are read each time, since a task may change them
        rows = dataset.indices
        return read_rows(
            dataset.dataset, rows[samples].tolist() if torch.is_tensor(rows) else [rows[n] for n in samples]
        )
    index = as_index(samples)
    return [tensor.index_select(0, index.to(tensor.device)) for tensor in dataset.tensors]
