"""For --deterministic: gradients and buffers whose bits do not depend on the number of ranks.

Float32 terms are added in float64, which is exact unless they differ hugely in size, and are rounded once at the end.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddp_extras import UserError
from ddp_extras.buffers import STATISTICS, are_equal, copies_of, saved_buffers, using_buffers


def make_deterministic(objective: Any, allow_local: bool, cleanup: ExitStack) -> None:
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(1)  # each number of threads splits a sum in its own way
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    objective.step = objective.rewinding = RewindingStep(objective.step, allow_local)


class ExactSums:
    """Stands in for DDP, but sums where DDP averages. Call `all_reduce` after a batch's last backward pass."""

    no_sync = nullcontext

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        sizes = [as_real(parameter).numel() for parameter in self.trained]
        self.all = self.trained[0].new_zeros(sum(sizes) + 2 * len(sizes), dtype=torch.float64)
        *self.sums, self.uses = self.all.split([*sizes, 2 * len(sizes)])
        self.own_uses = [[False, False] for _ in sizes]  # whether each had a dense gradient, and a sparse one
        for tensor in chain(module.parameters(), module.buffers()):  # as DDP does, but one at a time to save memory
            broadcast([tensor.data])

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.take_gradients()
        return self.module(*arguments, **keywords)

    def take_gradients(self) -> None:
        """Move the latest micro-batch's gradients into the sums."""
        for parameter, total, uses in zip(self.trained, self.sums, self.own_uses, strict=True):
            if parameter.grad is not None:
                total += as_real(parameter.grad.to_dense()).flatten()
                uses[parameter.grad.is_sparse] = True
                parameter.grad = None

    def all_reduce(self) -> None:
        """Leave the total in .grad, or None where no rank had a gradient. Every rank must call this."""
        self.take_gradients()
        self.uses.copy_(torch.tensor(self.own_uses).flatten())
        if dist.get_world_size() > 1:
            dist.all_reduce(self.all)
            broadcast([x for name, x in self.module.named_buffers() if name.endswith(STATISTICS)])
        uses = self.uses.view(-1, 2).tolist()
        for parameter, total, (dense, sparse) in zip(self.trained, self.sums, uses, strict=True):
            if dense or sparse:
                gradient = torch.empty_like(parameter)
                as_real(gradient).copy_(total.view(as_real(gradient).shape))
                parameter.grad = gradient if dense else gradient.to_sparse(1)
        self.all.zero_()
        if rewinding := getattr(self.module, "rewinding", None):
            rewinding.at_start = None
        self.own_uses = [[False, False] for _ in uses]


class RewindingStep:
    """Each forward pass of a batch starts from the same buffers, as it would on a rank of its own."""

    def __init__(self, step: Callable[..., Any], allow_local: bool) -> None:
        self.step, self.allow_local = step, allow_local
        self.at_start: dict[str, Tensor] | None = None  # None between batches

    def __call__(self, model: nn.Module, batch: Any, context: Any) -> Any:
        if context.split != "train":
            return self.step(model, batch, context=context)
        if self.at_start is None:  # only the first pass's updates are kept
            self.at_start = copies_of(saved_buffers(model))
            outputs = self.step(model, batch, context=context)
            compared = saved_buffers(model) if self.at_start and not self.allow_local else {}
            self.after_first = copies_of({name: x for name, x in compared.items() if not name.endswith(STATISTICS)})
            return outputs
        with using_buffers(model, buffers := copies_of(self.at_start)):
            outputs = self.step(model, batch, context=context)
        if names := [name for name, x in self.after_first.items() if not are_equal(x, buffers.get(name, x))]:
            raise UserError(
                f"The forward pass updates {', '.join(names[:5])} from the samples that it sees, so the result depends "
                "on the ranks. Return what it needs from step, and update it in after_step(model, outputs, context). "
                "Or make it a cache with persistent=False, or pass --allow-local to keep each step's first update."
            )
        return outputs


def broadcast(tensors: list[Tensor]) -> None:
    """Give these rank 0's values, with one collective for each dtype."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors) if dist.get_world_size() > 1 else []:
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = torch.cat([tensor.flatten() for tensor in alike])
        dist.broadcast(flat.view(torch.uint8), 0)
        for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
