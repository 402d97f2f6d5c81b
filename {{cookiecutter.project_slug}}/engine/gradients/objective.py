"""The objective: what DDP wraps. DDP must see every forward pass, so the task's step runs inside this one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.base.seeds import reseed
from engine.base.walk import to_device
from engine.batches.sampler import MicroBatch
from engine.model.buffers import Buffers
from engine.model.sync_batchnorm import SharedBatchNorm
from engine.run.guards import sparse_embeddings
from engine.run.run import Run
from engine.scoring.outputs import checked_outputs


class Objective(nn.Module):
    """`step(model, batch)` gives each item's loss, or else the outputs from which `batch_loss` makes one."""

    def __init__(
        self, model: nn.Module, step: Callable[..., Any], run: Run, batch_loss: Callable[..., Any] | None = None
    ) -> None:
        super().__init__()
        self.model, self.batch_loss, self.run = model, batch_loss, run
        self.step = torch.compile(step) if run.config.compile else step
        self.weights = dict(model.named_parameters())  # listed once, since walking a model takes long
        self.take_stock()
        # A loss that reaches no parameter is tied to this one: DDP joins the others only from a backward pass.
        self.spare = nn.Parameter(torch.zeros((), dtype=self.trained[0].dtype, device=run.world.device))
        self.sparse = sparse_embeddings(model)
        self.shared_norms = [module for module in model.modules() if isinstance(module, SharedBatchNorm)]
        # Each micro-batch starts from the step's buffers, as a whole batch would. Running statistics just go on.
        is_exact = run.config.deterministic
        self.stepwise = Buffers(model, statistics=is_exact, small=not is_exact)
        self.local = Buffers(model, statistics=False, others=run.config.allow_local)
        self.names = ["loss"]  # of the figures that all ranks know of

    def take_stock(self) -> None:
        self.bucket_views: dict[Tensor, Tensor] = {}  # where DDP keeps each gradient
        self.trained = [parameter for parameter in self.weights.values() if parameter.requires_grad]
        self.frozen = {name: parameter for name, parameter in self.weights.items() if not parameter.requires_grad}

    def forward(self, micro: MicroBatch | None, tally: Any) -> Tensor:
        """The sum of the micro-batch's item losses. With none, a number that depends on every dense parameter."""
        if micro is None:
            sparse = {embedding.weight for embedding in self.sparse}
            loss = (
                sum(parameter.sum().real for parameter in self.trained if parameter not in sparse)
                + 0 * self.spare.detach()
            )
        else:
            loss = tally.loss_of(micro)
        if not loss.requires_grad:
            loss = loss + self.spare
        for embedding in self.sparse:  # DDP insists on a sparse gradient from every rank, if only an empty one
            nothing = torch.zeros(0, dtype=torch.long, device=embedding.weight.device)
            loss = loss + nn.functional.embedding(nothing, embedding.weight, sparse=True).sum()
        return loss

    def outputs(self, micro: MicroBatch, batch: Any) -> dict[str, Any]:
        """The draws depend on the step and the micro-batch, never on the rank."""
        task, world = self.run.task, self.run.world
        world.watchdog.beat(f"in step {micro.step + 1}")
        task.context = replace(task.context, micro_batch=micro.number, samples=micro.samples, is_repeat=micro.is_repeat)
        for norm in self.shared_norms:
            norm.is_repeat = micro.is_repeat
        reseed(self.run.config.seed, "compute", micro.step, micro.number, device=world.device)
        return checked_outputs(self.step(self.model, to_device(batch, world.device)))

    def named_buffers(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, Tensor]]:
        """DDP would send every buffer before every step, constant or not, and abort on a cache that has grown."""
        return iter(())

    def no_sync(self) -> Any:
        """So that one process can do without DDP."""
        return nullcontext()


Wrapped = DistributedDataParallel | Objective


def unwrapped(ddp: Wrapped) -> Objective:
    return ddp.module if isinstance(ddp, DistributedDataParallel) else ddp


def objective_in(ddp: Wrapped) -> Objective:
    """Also follow a thaw: DDP reduces only the parameters that trained when it was made."""
    objective = unwrapped(ddp)
    if any(parameter.requires_grad for parameter in objective.frozen.values()):
        objective.take_stock()
        if isinstance(ddp, DistributedDataParallel):
            ddp.__setstate__(ddp.__getstate__())  # as unpickling does, this makes its reducer anew
    return objective


def with_dense_gradients(ddp: Wrapped) -> list[Tensor]:
    """The parameters that have a gradient. A sparse one is stood in for by its values, which can be clipped."""
    found: list[Tensor] = []
    for parameter in unwrapped(ddp).trained:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values = parameter.grad.values()
            found.append(values.detach())
            found[-1].grad = values
        elif parameter.grad is not None:
            found.append(parameter)
    return found
