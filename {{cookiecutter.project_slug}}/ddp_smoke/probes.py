"""Sliced tasks that watch the run from inside, through nothing but what any task is given."""

from __future__ import annotations

import copy
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ddp_extras.task_checks import PARAMETERS, check_parameters, parameters_of
from ddp_smoke.settings import Settings
from ddp_smoke.tensors import has_running_statistics, identity, joined, reseed, sketch, summed_loss
from ddp_smoke.traces import Stage, Trace
from ddp_smoke.wrapping import Context, SlicedTask

AMPLIFIED = 2.0**20  # times the loss, so that noise or a penalty that the loop adds to its gradient vanishes beside it


def loss_term(result: Any) -> Tensor:
    """Of what batch_loss returns."""
    return result["loss"] if isinstance(result, Mapping) else result


class SettingsProbe(SlicedTask):
    """Ends the run as soon as its settings are accepted."""

    def load_data(self, options: Any) -> Any:
        for name in filter(self.has, PARAMETERS):  # train.py sees only the wrappers' parameters
            check_parameters(name, getattr(self.task, name))
        raise SystemExit(0)


class Probe(SlicedTask):
    def __init__(self, real: Settings, small: Settings) -> None:
        super().__init__(real, small)
        self.now: Context = None  # of the step under way
        self.names: dict[Tensor, str] = {}

    def before_step(self, model: nn.Module, context: Context) -> None:
        self.now = context
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        super().before_step(model, context)

    def trains(self, context: Context) -> bool:
        """Whether this call of step counts in training, and is not the warm-up, evaluation or a repeat."""
        return bool(self.now and context and context.split == "train" and not context.is_repeat)

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Called as any optimizer is about to step."""


class Tracer(Probe):
    def __init__(self, real: Settings, small: Settings, stops: bool = False) -> None:
        super().__init__(real, small)
        self.stops = stops  # in the middle of the second epoch, by a signal to rank 1
        self.trace: Trace = {}
        self.loss_shapes: set[tuple[int, tuple[int, ...]]] = set()  # with the number of samples
        self.is_weighted = False
        self.lazy: list[str] = []
        self.has_statistics = self.has_shared_norms = self.buffers_move = False
        self.buffers = 0
        self.first_batches: dict[str, Any] = {}  # by split

    def build_model(self, options: Any, spec: Any) -> Any:
        model = self.model = self.task.build_model(options, spec)
        tensors = [*model.named_parameters(), *model.named_buffers()] if isinstance(model, nn.Module) else []
        self.lazy = [name for name, tensor in tensors if is_lazy(tensor)]
        return model

    def note(self, step: int, stage: Stage, what: str, value: Any) -> None:
        self.trace.setdefault((step, int(stage), what), sketch(value) if isinstance(value, Tensor) else value)

    def before_step(self, model: nn.Module, context: Context) -> None:
        for name, parameter in model.named_parameters():
            self.note(context.step + 1, Stage.WEIGHTS, f"the weights of {name}", parameter)
        saved = model.state_dict().keys()
        named = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        owners = dict(model.named_modules())
        buffers = identity({n: b for n, b in named.items() if not has_running_statistics(owners[n.rpartition(".")[0]])})
        self.buffers_move |= self.now is not None and buffers != self.buffers
        norms = [module for module in model.modules() if has_running_statistics(module) and module.training]
        self.has_statistics |= any("BatchNorm" in type(norm).__name__ or norm.track_running_stats for norm in norms)
        self.has_shared_norms |= any(re.search("Sync|Shared", type(norm).__name__) for norm in norms)
        self.buffers = buffers
        if self.stops and context.step + 1 == max(1, context.total_steps * 3 // 4) and os.environ.get("RANK") == "1":
            signal.raise_signal(signal.SIGTERM)
        super().before_step(model, context)

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        if self.now and context and context.split not in self.first_batches:
            self.first_batches[context.split] = copy.deepcopy(batch)
        if not context or not self.trains(context):
            return super().step(model, batch, context)
        step, micro = context.step + 1, f"micro-batch {context.micro_batch}"
        self.note(step, Stage.SAMPLES, f"the samples of {micro}", (context.epoch, list(context.samples)))
        self.note(step, Stage.BATCH, f"the content of {micro}", identity(batch))
        outputs = super().step(model, batch, context)
        if not self.has("batch_loss") and (loss := summed_loss(outputs)):
            self.note(step, Stage.LOSS, f"{micro}'s loss", loss[0])
            self.inspect_loss(outputs, len(context.samples))
        return outputs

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

    def __init__(self, real: Settings, small: Settings) -> None:
        super().__init__(real, small)
        self.outputs: dict[int, dict[str, Any]] = {}  # of the latest pass, by micro-batch
        self.expected: dict[Tensor, Tensor] = {}
        self.items = 0.0
        self.sums = torch.zeros(3, dtype=torch.float64)  # given times expected, expected squared, difference squared

    def before_step(self, model: nn.Module, context: Context) -> None:
        self.outputs, self.expected, self.items = {}, {}, 0.0
        super().before_step(model, context)

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        outputs = super().step(model, batch, context)
        if not context or not self.trains(context):
            return outputs
        if self.has("batch_loss"):
            self.outputs[context.micro_batch] = outputs
            return outputs
        if context.micro_batch in self.outputs:  # the loop goes over the batch again, as SAM does
            self.outputs, self.expected, self.items = {}, {}, 0.0
        self.outputs[context.micro_batch] = {}
        if (loss := summed_loss(outputs)) and loss[1]:
            self.items += loss[1]
            self.add_gradient(loss[0] * AMPLIFIED)
        return {**outputs, "loss": outputs["loss"] * AMPLIFIED}

    def batch_loss(self, outputs: Any, context: Context = None) -> Any:
        if self.trains(context):
            own = joined([self.outputs[number] for number in sorted(self.outputs)])
            self.outputs, self.expected, self.items = {}, {}, 1.0
            with torch.random.fork_rng():
                self.add_gradient(loss_term(super().batch_loss(own, context)) * AMPLIFIED)
        return loss_term(super().batch_loss(outputs, context)) * AMPLIFIED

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
            if parameter.grad is not None:
                parameter.grad /= AMPLIFIED


class LearningProbe(Probe):
    """Gives every step the first batch, with the same draws, so that only the weights can change the loss."""

    def __init__(self, real: Settings, small: Settings) -> None:
        super().__init__(real, small)
        self.repeats_one_batch = True
        self.counts["train"] = (small.max_steps or 1) * small.batch_size
        self.batches: dict[int, Any] = {}
        self.losses: dict[int, dict[int, tuple[float, float]]] = {}  # step -> micro-batch -> total and count
        self.largest_rate = 0.0
        self.has_other_objective = False  # an optimizer stepped on something other than the task's loss

    def tell(self, context: Context) -> None:
        """An annealed term stays at its last weight."""
        super().tell(context and replace(context, step=context.total_steps - 1))

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        if not context or not self.trains(context):
            return super().step(model, batch, context)
        reseed(context.micro_batch)
        batch = self.batches.setdefault(context.micro_batch, batch)
        outputs = super().step(model, copy.deepcopy(batch), context)
        if not self.has("batch_loss") and (loss := summed_loss(outputs)):
            self.record(context, context.micro_batch, loss[0].item(), loss[1])
        return outputs

    def batch_loss(self, outputs: Any, context: Context = None) -> Any:
        reseed(0)
        terms = super().batch_loss(outputs, context)
        if context and self.trains(context):
            self.record(context, 0, loss_term(terms).item(), 1)
        return terms

    def record(self, context: Context, number: int, total: float, count: float) -> None:
        self.losses.setdefault(context.step, {}).setdefault(number, (total, count))

    def before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.has_other_objective |= bool(self.now and self.now.step not in self.losses)
        self.largest_rate = max(self.largest_rate, *(float(group["lr"] or 0) for group in optimizer.param_groups))
