"""Sliced tasks that watch the run from inside, through nothing but what any task is given."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parameter import is_lazy

from ddp_extras import UserError
from ddp_extras.buffers import STATISTICS, saved_buffers
from ddp_extras.gathering import JoinedOutputs, tensors_in
from ddp_extras.task_checks import parameters_of
from ddp_smoke.observer.findings import shown
from ddp_smoke.observer.inside import gpus
from ddp_smoke.tensors import attributes_of, copied, has_running_statistics, identity, sketch, summed_loss, task_line
from ddp_smoke.traces import Stage, Trace
from ddp_smoke.wrapping import Context, SlicedTask
from train import seed_everything

HALF_PRECISION = (torch.float16, torch.bfloat16)


def loss_term(result: Any) -> Tensor:
    """Of what batch_loss returns."""
    return result["loss"] if isinstance(result, Mapping) else result


def learned_buffers(model: nn.Module) -> int:
    return identity({name: x for name, x in saved_buffers(model).items() if not name.endswith(STATISTICS)})


def only_own_gpu(index: int) -> str:
    """The observer calls it for each use of a pretend GPU. Within step, another rank's cannot be right."""
    if str(index) != (own := os.environ["LOCAL_RANK"]):
        seen = f"step puts a tensor on cuda:{index}, but this rank's model is on cuda:{own}."
        raise UserError(f"{seen} The batch is there already. For other tensors, use x.device.\n{shown(task_line())}")
    return own


class Probe(SlicedTask):
    now: Context = None  # of the step under way
    names: dict[Tensor, str]  # of the parameters

    def before_step(self, model: nn.Module, context: Context) -> None:
        self.now = context
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        super().before_step(model, context)

    def trains(self, context: Context) -> bool:
        """Whether this call of step counts in training, and is not the warm-up, evaluation or a repeat."""
        return bool(self.now and context and context.split == "train" and not context.is_repeat)

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Called as any optimizer is about to step."""

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Called when it has."""


class Tracer(Probe):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.trace: Trace = {}
        self.loss_shapes: set[tuple[int, tuple[int, ...]]] = set()  # with the number of samples
        self.is_weighted = self.has_statistics = self.has_shared_norms = self.has_half_precision = False
        self.buffers_move = False  # in forward passes
        self.first_batches: dict[str, Any] = {}  # by split, each with its samples

    def build_model(self, options: Any, spec: Any) -> Any:
        model = self.model = self.task.build_model(options, spec)
        self.lazy = [name for name, x in [*model.named_parameters(), *model.named_buffers()] if is_lazy(x)]
        self.unmoved = set(tensors_in(attributes_of(model)))
        return model

    def note(self, step: int, stage: Stage, what: str, value: Any) -> None:
        self.trace.setdefault((step, int(stage), what), sketch(value) if isinstance(value, Tensor) else value)

    def before_step(self, model: nn.Module, context: Context) -> None:
        for name, parameter in model.named_parameters():
            self.note(context.step + 1, Stage.WEIGHTS, f"the weights of {name}", parameter)
        norms = [module for module in model.modules() if has_running_statistics(module) and module.training]
        self.has_statistics |= any("BatchNorm" in type(norm).__name__ or norm.track_running_stats for norm in norms)
        self.has_shared_norms |= any(re.search("Sync|Shared", type(norm).__name__) for norm in norms)
        super().before_step(model, context)

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        if self.now and context and context.split not in self.first_batches:
            self.first_batches[context.split] = copied(batch), self.tell(context).samples
        if not self.trains(context):
            return super().step(model, batch, context)
        step, micro = context.step + 1, f"micro-batch {context.micro_batch}"
        self.note(step, Stage.SAMPLES, f"the samples of {micro}", (context.epoch, list(context.samples)))
        self.note(step, Stage.BATCH, f"the content of {micro}", identity(batch))
        buffers = learned_buffers(model)
        with register_module_forward_hook(self.note_precision), patch.object(gpus, "name_of", only_own_gpu):
            outputs = super().step(model, batch, context)
        self.buffers_move |= learned_buffers(model) != buffers
        if not self.task.batch_loss and (loss := summed_loss(outputs)):
            self.note(step, Stage.LOSS, f"{micro}'s loss", loss[0])
            self.inspect_loss(outputs, len(context.samples))
        return outputs

    def note_precision(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.has_half_precision |= getattr(output, "dtype", None) in HALF_PRECISION

    def inspect_loss(self, outputs: dict[str, Any], samples: int) -> None:
        self.loss_shapes.add((samples, tuple(outputs["loss"].shape)))
        self.is_weighted |= "weight" in outputs or outputs["loss"].dim() == 0
        if "weight" in outputs and outputs["loss"].dim() and outputs["loss"][outputs["weight"] == 0].any():
            self.notes.add('the loss is not 0 where "weight" is. "weight" masks nothing: multiply the loss by it too')

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parameter in parameters_of(optimizer):
            if self.now and parameter.grad is not None and parameter in self.names:
                self.note(self.now.step + 1, Stage.GRADIENT, f"the gradient of {self.names[parameter]}", parameter.grad)


class GradientProbe(Probe):
    """Works out each step's gradient with plain autograd, and compares it with what the optimizer is given."""

    scale = 1.0  # the loss is multiplied by it
    sums: Any = 0  # given times expected, expected squared, and their difference squared

    def before_step(self, model: nn.Module, context: Context) -> None:
        self.start_again()
        self.world = weakref.ref(dist.group.WORLD)
        super().before_step(model, context)

    def start_again(self) -> None:
        self.outputs: dict[int, dict[str, Any]] = {}  # of the latest pass, by micro-batch
        self.expected: dict[Tensor, Tensor] = {}
        self.items = 0.0

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        outputs = super().step(model, batch, context)
        if not self.trains(context):
            return outputs
        if self.task.batch_loss:
            self.outputs[context.micro_batch] = outputs
            return outputs
        if context.micro_batch in self.outputs:  # the loop goes over the batch again, as SAM does
            self.start_again()
        self.outputs[context.micro_batch] = {}
        if (loss := summed_loss(outputs)) and loss[1]:
            self.items += loss[1]
            self.add_gradient(loss[0] * self.scale)
        return {**outputs, "loss": outputs["loss"] * self.scale}

    def batch_loss(self, outputs: Any, context: Context = None) -> Any:
        if self.trains(context):
            own = JoinedOutputs([self.outputs[number] for number in sorted(self.outputs)])
            self.start_again()
            self.items = 1.0
            with torch.random.fork_rng():
                loss = loss_term(super().batch_loss(own, context))
            hidden, dist.group.WORLD = dist.group.WORLD, self.world()  # synchronised BatchNorm's backward needs it
            self.add_gradient(loss * self.scale)
            dist.group.WORLD = hidden
        return loss_term(super().batch_loss(outputs, context)) * self.scale

    def add_gradient(self, loss: Tensor) -> None:
        trained = [parameter for parameter in self.names if parameter.requires_grad]
        found = torch.autograd.grad(loss, trained, retain_graph=True, allow_unused=True) if loss.requires_grad else []
        for parameter, gradient in zip(trained, found, strict=False):
            if gradient is not None:
                self.expected[parameter] = self.expected.get(parameter, 0) + gradient.to_dense()

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parameter in parameters_of(optimizer):
            if parameter in self.expected:
                expected = sketch(self.expected[parameter]) / self.items
                given = torch.zeros_like(expected) if parameter.grad is None else sketch(parameter.grad)
                self.sums += torch.stack([given @ expected, expected @ expected, (given - expected).square().sum()])
        self.scale_gradients(optimizer, 1 / self.scale)

    def after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.scale_gradients(optimizer, self.scale)  # so that it shows if the loop never clears them

    def scale_gradients(self, optimizer: torch.optim.Optimizer, factor: float) -> None:
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None:
                parameter.grad *= factor


class LearningProbe(Probe):
    """Gives every step the first batch, with the same random numbers, so that the weights decide the loss."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.first: Any = None  # the batch, and its samples
        self.losses: dict[int, float] = {}  # by step
        self.rates: list[float | None] = []
        self.has_gradient = False

    def tell(self, context: Context) -> Context:
        """An annealed term stays at its last weight."""
        return super().tell(context and replace(context, step=context.total_steps - 1))

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        if not self.trains(context):
            return super().step(model, batch, context)
        seed_everything(0)
        batch, samples = self.first = self.first or (batch, context.samples)
        outputs = super().step(model, copied(batch), replace(context, samples=samples))
        if not self.task.batch_loss and (loss := summed_loss(outputs)) and loss[1]:
            self.record(loss[0].item() / loss[1])
        return outputs

    def batch_loss(self, outputs: Any, context: Context = None) -> Any:
        seed_everything(0)
        terms = super().batch_loss(outputs, context)
        if self.trains(context):
            self.record(loss_term(terms).item())
        return terms

    def after_step(self, model: nn.Module, outputs: Any, context: Context) -> None:
        """Left out, since a queue of negatives would fill with this batch's positives."""

    def record(self, loss: float) -> None:
        self.losses.setdefault(self.now.step, loss)
        if self.has_fallen_by(0.1):
            raise SystemExit(0)

    def has_fallen_by(self, share: float) -> bool:
        first, *later = self.losses.values()
        return any(loss < first - share * abs(first) for loss in later)

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.rates += [group.get("lr") for group in optimizer.param_groups]
        self.has_gradient |= any(p.grad is not None and sketch(p.grad).any() for p in parameters_of(optimizer))
