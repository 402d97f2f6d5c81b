"""A loss over the whole batch, with one process's gradient, in the memory of one micro-batch.

All micro-batches run forward, their outputs are gathered, and the loss is differentiated with respect to those. Then
each micro-batch sends its own share of that gradient backward through the model.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, zip_longest
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ddp_extras import UserError
from ddp_extras.buffers import copies_of, saved_buffers, using_buffers
from ddp_extras.gathering import JoinedOutputs, as_one_process, gather_in_order, map_tensors, tensors_in, widened
from ddp_extras.workers import leaves

Outputs = dict[str, Any]


@dataclass
class WholeBatchLoss:
    function: Callable[..., Any]  # the task's batch_loss
    objective: Any
    seed_everything: Callable[..., None]

    def __post_init__(self) -> None:
        self.objective.outputs = partial(with_count, self.objective.outputs)

    def __call__(self, micro_batches: Sequence[Any], context: Any) -> WholeBatch:
        def seeded(outputs: Outputs) -> Any:
            self.seed_everything(self.objective.seed, "batch loss", context.step)  # all ranks must get the same loss
            return self.function(outputs, context=context)

        return WholeBatch(seeded, self.objective, micro_batches)

    def scores(self, parts: Sequence[Any], context: Any) -> dict[str, float]:
        """The means over a split's batches. Each part is a micro-batch's (batch, number, size, outputs), in order."""
        totals, counts = defaultdict[str, float](float), defaultdict[str, int](int)
        for _, group in groupby(parts, key=lambda part: part[0]):
            *_, sizes, outputs = zip(*group, strict=True)
            joined = JoinedOutputs(map_tensors(lambda x: widened(x.to(self.objective.device)), outputs))
            for name, term in compute_terms(partial(self.function, context=context), joined).items():
                totals[name] += float(term) * sum(sizes)
                counts[name] += sum(sizes)
        return {name: total / counts[name] for name, total in totals.items()}


class WholeBatch:
    """Stands in for `objective.outputs` during one batch, and gives the whole batch's loss. Every rank must call it."""

    def __init__(self, batch_loss: Callable[[Outputs], Any], objective: Any, micro_batches: Sequence[Any]) -> None:
        self.batch_loss, self.objective, self.micro_batches = batch_loss, objective, micro_batches
        self.parts: dict[int, Outputs] = {}  # of all ranks, by the micro-batch's number
        # The replay works on copies, so the buffers end as the first passes and batch_loss have left them.
        self.replay_buffers = copies_of(saved_buffers(objective.model)) if len(micro_batches) > 1 else {}

    def __call__(self, micro: Any, context: Any) -> Outputs:
        if len(self.micro_batches) == 1:  # its graph is kept, so it needs no replay
            outputs = self.objective.outputs(micro, context)
            self.differentiate({} if micro.is_repeat else {micro.number: outputs})
        else:
            if not self.parts:
                own = [(each, self.first_pass(each, context)) for each in self.micro_batches]
                self.differentiate({each.number: outputs for each, outputs in own if not each.is_repeat})
            with using_buffers(self.objective.model, self.replay_buffers):
                outputs = self.objective.outputs(micro, context)
            if micro.step % 64 == 0 and not micro.is_repeat:
                check_repeatable(self.parts[micro.number], outputs)
        logged = {name: value for name, value in outputs.items() if name != "weight"}
        return logged | self.terms | {"loss": self.loss_with_share(micro, outputs).expand(micro.size)}

    def first_pass(self, micro: Any, context: Any) -> Outputs:
        """On a copy of the batch, since step may change it in place. Pinned tensors are copied by their transfer."""
        tensors = [] if self.objective.device.type == "cpu" else filter(torch.is_tensor, leaves(micro.batch))
        pinned = {id(tensor): tensor for tensor in tensors if tensor.layout is torch.strided and tensor.is_pinned()}
        micro = micro._replace(batch=copy.deepcopy(micro.batch, memo=pinned))
        return dict(map_tensors(Tensor.detach, self.objective.outputs(micro, context)))

    def differentiate(self, own: dict[int, Outputs]) -> None:
        self.parts = map_tensors(as_input, gather_in_order(map_tensors(Tensor.detach, own), self.objective.device))
        joined = JoinedOutputs(list(self.parts.values()))
        terms = compute_terms(self.batch_loss, joined)
        inputs = [tensor for tensor in tensors_in(self.parts) if tensor.requires_grad]
        trained = self.objective.trained
        self.gradients: dict[Tensor, Tensor] = {}
        if terms["loss"].requires_grad:
            found = torch.autograd.grad(terms["loss"], inputs + trained, allow_unused=True)
            self.gradients = {x: each for x, each in zip(inputs + trained, found, strict=True) if each is not None}
        if any(parameter in self.gradients for parameter in trained):
            raise UserError("batch_loss uses a parameter of the model directly. Return it from step, as an output.")
        named = chain(*map(dict.items, self.parts.values()))
        self.used = {name for name, value in named if any(x in self.gradients for x in tensors_in(value))}
        if "loss" in joined.names and "loss" not in self.used | joined.names_read:
            raise UserError(
                'step returns a "loss" that batch_loss never reads, and only the result of batch_loss is minimised. '
                'Add outputs["loss"].mean() to that result. Or, if it is only to be logged, give it another name.'
            )
        self.terms = map_tensors(Tensor.detach, terms)

    def loss_with_share(self, micro: Any, outputs: Outputs) -> Tensor:
        """Its value is the whole loss. Its gradient, once counted for each sample, is this micro-batch's share."""
        share = torch.zeros((), device=self.objective.device)
        for name in (name for name in outputs if name in self.used):
            firsts = [] if micro.is_repeat else tensors_in(self.parts[micro.number].get(name))
            for value, first in zip_longest(tensors_in(outputs[name]), firsts):
                if value.requires_grad:
                    share = share + (value * self.gradients.get(first, 0)).sum()
        loss = share * (micro.global_size / micro.size)
        loss.data = self.terms["loss"].to(loss)  # an output of -inf, as of a mask, would make the share's value NaN
        return loss


def compute_terms(batch_loss: Callable[[Outputs], Any], outputs: JoinedOutputs) -> Outputs:
    """It runs outside autocast, since its backward pass has no loss scale, and small fp16 gradients would vanish."""
    with as_one_process():
        result = batch_loss(outputs)
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    are_scalars = all(isinstance(term, Real) or getattr(term, "ndim", 1) == 0 for term in terms.values())
    if not are_scalars or not isinstance(terms.get("loss"), Tensor):
        raise UserError('batch_loss must return a scalar tensor, or a dict of scalars with a "loss". Take the mean.')
    return terms


def with_count(outputs_of: Callable[..., Outputs], micro: Any, context: Any) -> Outputs:
    """Beside batch_loss, a scalar "loss" needs no "count". Evaluation would ask for one."""
    outputs = outputs_of(micro, context)
    needs_count = context.split != "train" and getattr(outputs.get("loss"), "ndim", None) == 0
    return {"count": micro.size} | outputs if needs_count else outputs


def check_repeatable(first: Outputs, again: Outputs) -> None:
    def is_same(one: Tensor, other: Tensor) -> bool:
        tolerance = max(1e-3, 10 * torch.finfo(other.dtype).eps) * one.detach().norm()
        return one.shape == other.shape and not (one.detach() - other.detach()).norm() > tolerance

    for name, value in again.items():
        pairs = zip(tensors_in(first.get(name)), tensors_in(value), strict=False)
        if not all(is_same(one, other) for one, other in pairs if other.requires_grad):
            raise UserError(
                f"batch_loss runs each micro-batch twice when gradients accumulate, and step's output {name} was not "
                "the same again. Use the global random generators, and keep state in buffers."
            )


def as_input(tensor: Tensor) -> Tensor:
    return widened(tensor).requires_grad_(tensor.is_floating_point() or tensor.is_complex())
