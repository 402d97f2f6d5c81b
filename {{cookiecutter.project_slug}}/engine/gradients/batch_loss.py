"""A loss over the whole global batch, with one process's gradient, in the memory of one micro-batch.

All micro-batches run forward, their outputs are gathered, and the loss is differentiated with respect to those. Then
each micro-batch sends its own share of that gradient backward through the model.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.base.errors import UserError
from engine.base.seeds import reseed
from engine.base.walk import map_leaves, named_leaves, to_device
from engine.batches.sampler import MicroBatch
from engine.gradients.objective import Objective
from engine.launch.world import alone
from engine.model.buffers import Buffers
from engine.scoring.outputs import JoinedOutputs, checked_batch_loss, host_copy


class WholeBatch:
    """A collective."""

    def __init__(self, objective: Objective, micro_batches: list[MicroBatch], outputs_of: Any) -> None:
        self.objective, self.outputs_of = objective, outputs_of
        self.replays = len(micro_batches) > 1  # a rank with one micro-batch keeps its graph
        buffers = Buffers(objective.model) if self.replays else None
        before = buffers.snapshot() if buffers else {}
        own = {}
        for micro in micro_batches:
            self.kept = outputs_of(micro, copy.deepcopy(micro.batch) if self.replays else micro.batch)
            if not micro.is_repeat:
                own[micro.number] = host_copy(self.kept)
            if self.replays:
                del self.kept
        shares = objective.run.world.all_gather(own)
        self.parts = {number: outputs for share in shares for number, outputs in share.items()}
        self.terms = self.differentiate(micro_batches[0].step)
        if buffers:
            buffers.restore(before)  # so that the replay does not update them a second time

    def differentiate(self, step: int) -> dict[str, Any]:
        run = self.objective.run
        self.parts = map_leaves(as_input, to_device(dict(sorted(self.parts.items())), run.world.device))
        run.task.context = replace(run.task.context, samples=(), is_repeat=False)
        reseed(run.config.seed, "batch loss", step, device=run.world.device)
        assert self.objective.batch_loss
        with alone():
            terms = checked_batch_loss(self.objective.batch_loss(JoinedOutputs(list(self.parts.values()))))
        if terms["loss"].requires_grad:
            with torch.autocast(run.world.device.type, enabled=False):
                terms["loss"].backward()
        if any(parameter.grad is not None for parameter in self.objective.trained):
            raise UserError("batch_loss uses a parameter of the model directly. Return it from step, as an output.")
        return terms

    def share_of(self, micro: MicroBatch) -> tuple[dict[str, Any], Tensor]:
        """The micro-batch's outputs, and a number whose gradient is their share of the batch loss's."""
        outputs = self.outputs_of(micro, micro.batch) if self.replays else self.kept
        gathered = {} if micro.is_repeat else dict(named_leaves(self.parts[micro.number]))
        used = {name for part in self.parts.values() for name in part if has_gradient(part[name])}
        total = torch.zeros((), device=self.objective.run.world.device)
        for name, value in named_leaves({name: outputs[name] for name in outputs if name in used}):
            if not isinstance(value, Tensor) or not value.requires_grad:
                continue
            first = gathered.get(name)
            if first is not None and self.replays and micro.step % 64 == 0:
                check_repeatable(name, first, value)
            gradient = 0 if first is None or first.grad is None else first.grad
            total = total + (value * gradient).sum()
        return outputs, total * micro.global_size


def as_input(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point():
        return leaf.to(torch.promote_types(leaf.dtype, torch.float32)).requires_grad_()
    return leaf


def has_gradient(value: Any) -> bool:
    return any(getattr(leaf, "grad", None) is not None for _, leaf in named_leaves(value))


def check_repeatable(name: str, first: Tensor, again: Tensor) -> None:
    tolerance = max(1e-3, 10 * torch.finfo(again.dtype).eps) * first.detach().norm()
    if first.shape != again.shape or (first.detach() - again.detach()).norm() > tolerance:
        raise UserError(
            f"batch_loss runs each micro-batch twice when gradients accumulate, and step's output {name} was not the "
            "same again. Draw from the global generators, and keep state in buffers."
        )
