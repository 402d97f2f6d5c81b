"""What DDP and clipping cannot take as it comes: sparse gradients, caches, and a loss that reaches no parameter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ddp_extras import UserError
from ddp_extras.buffers import saved_buffers


class TieToParameter(torch.autograd.Function):
    """The backward pass visits the parameter, but leaves it without a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, parameter: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None


@dataclass
class DenseGradients:
    """What to clip. A sparse gradient is stood in for by its values."""

    parameters: list[nn.Parameter]

    def __iter__(self) -> Iterator[Tensor]:
        for parameter in self.parameters:
            if parameter.grad is None or not parameter.grad.is_sparse:
                yield parameter
                continue
            parameter.grad = parameter.grad.coalesce()
            stand_in = parameter.grad.values().detach()
            stand_in.grad = parameter.grad.values()
            if not len(stand_in):  # no rank used the table
                parameter.grad = None
            yield stand_in


def allow_odd_gradients(run: Any, objective: Any) -> None:
    tables = [x.weight for x in run.model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag) and x.sparse]
    is_usable = run.is_usable

    def join_the_other_ranks(module: nn.Module, arguments: Any, loss: Tensor) -> Tensor:
        for table in tables:  # DDP insists on a sparse gradient from every rank, if only an empty one
            loss = loss + nn.functional.embedding(table.new_zeros(0, dtype=torch.long), table, sparse=True).sum()
        # DDP reduces from within the backward pass, so there must be one.
        return loss if loss.requires_grad else TieToParameter.apply(loss, objective.trained[0])

    def is_usable_with_gradient(*arguments: Any) -> bool:
        usable: bool = is_usable(*arguments)
        if usable and all(parameter.grad is None for parameter in objective.trained):
            raise UserError("The loss depends on no parameter. Look in step for .detach(), .item() or no_grad.")
        return usable

    objective.register_forward_hook(join_the_other_ranks)
    run.is_usable = is_usable_with_gradient
    uses_nccl = dist.get_world_size() > 1 and not run.config.deterministic
    if uses_nccl and any(table.is_cuda and table.requires_grad for table in tables):
        raise UserError("NCCL cannot add up sparse gradients. Make the embeddings with sparse=False.")
    if tables:
        objective.clipped = DenseGradients(objective.trained)


def hide_caches(objective: Any) -> None:
    """DDP sends rank 0's buffers when it is made. It would abort on a sparse one, or on a cache of another size."""

    def named_buffers(*arguments: Any, **keywords: Any) -> Iterator[tuple[str, Tensor]]:
        dense = {x: name for name, x in saved_buffers(objective.model).items() if x.layout is torch.strided}
        return ((f"model.{name}", buffer) for buffer, name in dense.items())

    objective.named_buffers = named_buffers
