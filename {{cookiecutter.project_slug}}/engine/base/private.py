"""Every private name of torch that this library leans on. If a new torch moves one, only this needs mending."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of BatchNorm1d, 2d and 3d, and of SyncBatchNorm


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """In place, and in one kernel on an accelerator."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def copy_all(tensors: list[Tensor]) -> list[Tensor]:
    """Copies of tensors of one dtype, in one kernel on an accelerator."""
    if tensors[0].dtype == torch.bool:
        return [tensor.clone() for tensor in tensors]
    return list(torch._foreach_mul(tensors, 1))


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers, those that are None included. A change to the table changes the module."""
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set
