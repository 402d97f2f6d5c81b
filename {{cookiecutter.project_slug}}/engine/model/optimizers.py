"""Optimizers and schedules: what the recipe's own builders need, and what is checked of the task's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR, LRScheduler, ReduceLROnPlateau

from engine.base.errors import UserError
from engine.settings.reading import best_mode
from engine.settings.values import Settings

WSD_DECAY_SHARE = 0.2  # of all steps
RATE_HAS_TWO_OWNERS = (
    "Something other than the scheduler sets the learning rate, and the two would undo each other. "
    "Return the scheduler from the task's build_scheduler(optimizer, config)."
)


def decay_groups(model: nn.Module, config: Settings) -> list[dict[str, Any]]:
    """Frozen parameters are included. They get no gradient, and so no update, until they thaw."""
    if config.weight_decay_on == "all":
        return [{"params": list(model.parameters())}]
    matrices = [parameter for parameter in model.parameters() if parameter.dim() >= 2]
    norms_and_biases = [parameter for parameter in model.parameters() if parameter.dim() < 2]
    return [{"params": matrices}, {"params": norms_and_biases, "weight_decay": 0.0}]


def can_fuse(model: nn.Module) -> bool | None:
    """Whether Adam can update all parameters in one kernel. None leaves the choice to torch."""
    return (
        all((p.is_cpu or p.is_cuda) and p.is_floating_point() and p.is_contiguous() for p in model.parameters()) or None
    )


def checked_optimizers(built: Any) -> list[Optimizer]:
    optimizers = list(built) if isinstance(built, list | tuple) else [built]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise UserError(
            "build_optimizer must return one optimizer or a list of them. A scheduler goes in build_scheduler."
        )
    parameters = [id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)]
    if len(set(parameters)) < len(parameters):
        raise UserError(
            "build_optimizer gives a parameter to two optimizers, which would step it twice. Give it to one."
        )
    for optimizer in optimizers:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UserError(
                f"{type(optimizer).__name__} needs a closure that computes the loss anew. Use another optimizer, "
                "or pass optimizer.step a closure around compute_gradients in train.py."
            )
        if any("initial_lr" in group for group in optimizer.param_groups):
            raise UserError(RATE_HAS_TWO_OWNERS)
    return optimizers


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def checked_scheduler(built: Any, optimizer: Optimizer) -> LRScheduler:
    if not isinstance(built, LRScheduler) or built.optimizer is not optimizer:
        found = type(built).__name__
        raise UserError(
            f"build_scheduler must return a torch scheduler of the optimizer that it is given, not {found}."
        )
    return built


def sets_its_own_rate(optimizer: Optimizer) -> bool:
    """As Hugging Face's Adafactor can."""
    return any(group.get("lr") is None for group in optimizer.param_groups)


def rate_factor(step: int, config: Settings, total_steps: int, epoch_steps: int | None) -> float:
    """What --lr is multiplied by, after this many steps."""
    if step < config.warmup_steps:
        return (step + 1) / config.warmup_steps
    floor = config.min_lr / config.lr if config.lr else 0.0
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "step":
        assert epoch_steps
        return float(max(floor, config.decay_factor ** (step // epoch_steps // config.decay_every)))
    decay_steps = max(1, total_steps - config.warmup_steps)
    if config.schedule == "wsd":
        decay_steps = min(decay_steps, math.ceil(WSD_DECAY_SHARE * total_steps))
    left = min(1.0, max(0, total_steps - step) / decay_steps)
    height = (1 - math.cos(math.pi * left)) / 2 if config.schedule == "cosine" else left
    return floor + (1 - floor) * height


def plateau_schedulers(optimizer: Optimizer, config: Settings) -> list[LRScheduler]:
    """The two multiply the rate in turn."""
    mode: Any = best_mode(config)
    plateau = ReduceLROnPlateau(optimizer, mode, config.decay_factor, config.decay_every, min_lr=config.min_lr)
    if config.warmup_steps < 2:
        return [plateau]
    return [plateau, LinearLR(optimizer, 1 / config.warmup_steps, total_iters=config.warmup_steps - 1)]


def rate_used(optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler]) -> float | None:
    """The first optimizer's rate. Call it before the schedulers step, which would hide that another had set it."""
    for optimizer in optimizers:
        rates = [group["lr"] for group in optimizer.param_groups]
        scheduled = [scheduler.get_last_lr() for scheduler in schedulers if scheduler.optimizer is optimizer]
        if scheduled and rates not in scheduled:
            raise UserError(RATE_HAS_TWO_OWNERS)
    rate = optimizers[0].param_groups[0].get("lr")
    return None if rate is None else float(rate)


def has_two_modes(optimizer: Any) -> bool:
    """A schedule-free optimizer trains at one point, and its result is another."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


@contextmanager
def evaluation_weights(optimizers: Sequence[Any]) -> Iterator[None]:
    switching = list(filter(has_two_modes, optimizers))
    parameters = [parameter for optimizer in switching for parameter in parameters_of(optimizer)]
    values = [parameter.detach().clone() for parameter in parameters]
    for optimizer in switching:
        optimizer.eval()
    yield
    for optimizer in switching:
        optimizer.train()
    with torch.no_grad():
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(value)  # the way there and back rounds, and may have been taken by one rank alone
