"""Let gradients add up in DDP's buckets. Under no_sync they would do so in a second copy, beside them."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from engine.gradients.objective import Objective


def accumulate_in_buckets(ddp: DistributedDataParallel, objective: Objective) -> ExitStack:
    """A collective, the first time. It holds until the returned stack is closed."""
    hooks = ExitStack()
    if not ddp.gradient_as_bucket_view:
        return hooks
    if not objective.bucket_views:  # after a backward pass that reaches every parameter, each .grad is such a view
        ddp(None, None).backward()
        objective.bucket_views = {p: p.grad for p in objective.trained if p.grad is not None and not p.grad.is_sparse}
    for parameter, view in objective.bucket_views.items():
        if parameter.requires_grad:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(move_gradient, view)))
    return hooks


def move_gradient(view: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.data_ptr() != view.data_ptr():
        parameter.grad = view.copy_(parameter.grad)
