"""Checks on a live run: what the loop would otherwise assume of the model and the optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ddp_extras import UserError
from ddp_extras.bad_steps import BadSteps
from ddp_extras.buffers import STATISTICS, saved_buffers
from ddp_extras.local_state import generator_notices, name_changed_state, refuse_pooled_count, unshared_state
from ddp_extras.notices import listed, model_notices, parts_in_evaluation_mode
from ddp_extras.task_checks import LR_HAS_TWO_OWNERS, parameters_of


def add_guards(run: Any, task: Any, objective: Any, splits: Any, job: Any, all_gather: Callable[[Any], Any]) -> None:
    config, spec = run.config, run.header["spec"]
    scored, choices = config.best_by.partition("/")[0], [name for name in splits if name.startswith("val")]
    has_score = scored in splits or not scored.startswith("val")
    if choices and not has_score:
        raise UserError(f"There is no split named {scored}. Pass --best-by {'/loss or '.join(choices)}/loss.")
    if not has_score and any(isinstance(part, ReduceLROnPlateau) for part in run.parts.values()):
        raise UserError("A plateau schedule needs a score. Add a val split, or pass --best-by train/loss.")
    splits["train"].hands_over_errors = True
    guards = Guards(run, task, BadSteps(run, objective, all_gather), all_gather)
    if job.size > 1 and not config.allow_local:
        refuse_pooled_count(objective)
    for optimizer in guards.optimizers:
        schedulers = [x for x in run.parts.values() if isinstance(x, LRScheduler) and x.optimizer is optimizer]
        optimizer.register_step_post_hook(partial(check_learning_rate, schedulers))
    if task.build_optimizer:  # it may draw random numbers, which must be the same on every rank
        seed = partial(splits["train"].seed_everything, config.seed, "recipe")
        guards.optimizers[0].register_step_pre_hook(lambda *_: seed(run.progress.step, 1))
    summary = [spec["summary"]] if isinstance(spec, dict) and isinstance(spec.get("summary"), str) else []
    notices = chain(model_notices(run.model, guards.optimized, config, job.size), generator_notices(splits["train"]))
    if job.rank == 0:
        print(*getattr(task, "notices", []), *summary, *notices, sep="\n", flush=True)


def check_learning_rate(schedulers: list[LRScheduler], optimizer: Optimizer, *_: Any) -> None:
    """Before the schedulers step, which would hide that something else had set it."""
    rates = [group["lr"] for group in optimizer.param_groups]
    if schedulers and not any(scheduler.get_last_lr() == rates for scheduler in schedulers):
        raise UserError(LR_HAS_TWO_OWNERS)


class Guards:
    """Making one wraps the run's methods, and the task's before_step."""

    def __init__(self, run: Any, task: Any, bad_steps: BadSteps, all_gather: Callable[[Any], Any]) -> None:
        self.run, self.task, self.model, self.bad_steps, self.all_gather = run, task, run.model, bad_steps, all_gather
        self.optimizers: list[Any] = [part for part in run.parts.values() if isinstance(part, Optimizer)]
        self.optimized = set(chain(*map(parameters_of, self.optimizers)))
        self.schedule_free = [each for each in self.optimizers if hasattr(each, "train") and hasattr(each, "eval")]
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters())  # walking a model takes long
        self.norms = [layer for layer in self.model.modules() if hasattr(layer, "track_running_stats")]
        self.frozen_parts = list(filter(is_frozen, parts_in_evaluation_mode(self.model).values()))
        self.frozen: list[str] | None = None  # the parameters' names; known once the run has resumed
        self.checksums: dict[str, float] = {}  # of the weights before this step, now and then
        self.unshared = unshared_state(self.model)  # at the start. What comes later is a cache or a result, as a rule.
        run.validate_and_save = partial(self.between_steps, run.validate_and_save)
        run.is_usable = partial(self.after_backward, run.is_usable)
        for optimizer in self.optimizers:
            optimizer.register_step_post_hook(lambda *_: self.checksums.clear())  # a GAN steps one in mid-step
        run.save = partial(self.with_evaluation_weights, run.save)
        task.before_step = task.before_step and partial(self.before_step, task.before_step)

    def between_steps(self, validate_and_save: Callable[[Any], None], score: Any) -> None:
        progress = self.run.progress
        if self.frozen is None:
            self.frozen = self.frozen_names()
            self.frozen_parts = list(chain(*map(frozen_within, self.frozen_parts)))
            for optimizer in self.schedule_free:
                optimizer.train()
        if self.follow_unfreezing() and not self.task.before_step:  # an optimizer's hook did it
            self.task.before_step = lambda model, context: None  # the loop wraps DDP anew only after a before_step
        if progress.step.bit_count() == 1 or progress.step_in_epoch == 0:
            self.check_same_parameters()
            name_changed_state(self.model, self.unshared)
        if self.run.config.allow_local:
            self.share_buffers(statistics=False)
        validate_and_save(partial(self.with_evaluation_weights, self.bad_steps.checked_scores, score))
        self.begin_step()

    def before_step(self, tasks_own: Callable[..., None], model: nn.Module, context: Any) -> None:
        modes = [layer.training for layer in self.norms]
        tasks_own(model, context)
        self.follow_unfreezing()
        if modes != [layer.training for layer in self.norms]:  # statistics that are now frozen must be equal
            self.share_buffers(statistics=True)
        self.begin_step()

    def begin_step(self) -> None:
        is_due = self.run.progress.step.bit_count() <= 1  # steps 0, 1, 2, 4, 8 and so on
        self.checksums = checksums(self.parameters) if is_due and not self.run.config.allow_local else {}
        self.bad_steps.begin_step()

    def after_backward(self, is_usable: Callable[..., bool], result: Any, grad_norm: Tensor) -> bool:
        if names := [name for name in self.frozen or [] if self.parameters[name].grad is not None]:
            raise UserError(f"{listed(names)} was unfrozen inside step, where DDP cannot follow. Do it in before_step.")
        now = checksums(self.parameters) if self.checksums and len(result.micro_batches) > 1 else {}
        if names := [name for name in now if now[name] != self.checksums[name]]:
            raise UserError(
                f"The forward pass changes {listed(names)}, once for each micro-batch, so the result depends on "
                "their number. Do that in before_step(model, context), where context.data has the samples."
            )
        return is_usable(result, grad_norm)

    def frozen_names(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if not parameter.requires_grad]

    def follow_unfreezing(self) -> bool:
        """Return whether the parameters that train have changed."""
        before, self.frozen = self.frozen or [], self.frozen_names()
        if self.frozen == before:
            return False
        unfrozen = [name for name in before if self.parameters[name].requires_grad]
        if names := [name for name in unfrozen if self.parameters[name] not in self.optimized]:
            advice = "Give build_optimizer the frozen parameters too, and pass a new --out-dir."
            raise UserError(f"{listed(names)} was unfrozen, but no optimizer holds it. {advice}")
        parts, self.frozen_parts = self.frozen_parts, list(chain(*map(frozen_within, self.frozen_parts)))
        still_frozen = {layer for part in self.frozen_parts for layer in part.modules()}
        for layer in {layer for part in parts for layer in part.modules()} - still_frozen:
            layer.training = True
        return True

    def check_same_parameters(self) -> None:
        if names := [name for name, p in self.model.named_parameters() if self.parameters.get(name) is not p]:
            advice = "Make it in build_model, and pass a new --out-dir. To give it new values, use .data.copy_()."
            raise UserError(f"{listed(names)} was made or replaced after the start, so nothing trains it. {advice}")

    def share_buffers(self, statistics: bool) -> None:
        """Give every rank rank 0's: BatchNorm's statistics, or else the others."""
        buffers = {name: x for name, x in saved_buffers(self.model).items() if name.endswith(STATISTICS) == statistics}
        for name, value in self.all_gather({} if torch.distributed.get_rank() else buffers)[0].items():
            buffers[name].data = value.to(buffers[name].device)

    def with_evaluation_weights(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with evaluation_weights(self.schedule_free):
            return function(*arguments)


@contextmanager
def evaluation_weights(optimizers: list[Any]) -> Iterator[None]:
    """A schedule-free optimizer trains at one point, and its result is another."""
    values = {parameter: parameter.detach().clone() for parameter in chain(*map(parameters_of, optimizers))}
    for optimizer in optimizers:
        optimizer.eval()
    try:
        yield
    finally:
        for optimizer in optimizers:
            optimizer.train()
        for parameter, value in values.items():
            parameter.detach().copy_(value)  # the way there and back rounds


def is_frozen(module: nn.Module) -> bool:
    return bool(module.state_dict(keep_vars=True)) and not any(p.requires_grad for p in module.parameters())


def frozen_within(module: nn.Module) -> list[nn.Module]:
    return [module] if is_frozen(module) else list(chain(*map(frozen_within, module.children())))


def checksums(tensors: dict[str, Tensor]) -> dict[str, float]:
    return {name: float(x.detach().abs().sum(dtype=torch.float32).nan_to_num()) for name, x in tensors.items()}
