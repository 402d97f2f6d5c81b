"""The rarer values of --schedule: wsd (warm-up, stable, decay), step and plateau. And checks of a task's scheduler."""

from __future__ import annotations

import copy
import math
import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    CosineAnnealingWarmRestarts,
    CyclicLR,
    LambdaLR,
    LinearLR,
    LRScheduler,
    ReduceLROnPlateau,
)

from ddp_extras import UserError
from ddp_extras.notices import say

WSD_DECAY_SHARE = 0.2  # of all steps
LONGEST_TRIAL = 10_000  # steps


def other_schedulers(optimizer: Optimizer, settings: Any, best_mode: Any) -> list[LRScheduler]:
    """`settings` has the flags' values, total_steps and epoch_steps. `best_mode` is "min" or "max"."""
    if settings.schedule == "step" and not settings.epoch_steps:
        raise UserError("--schedule step counts epochs, and the train stream has no length. Choose another schedule.")
    if optimizer.param_groups[0]["lr"] is None:  # it sets its own, as Adafactor can
        return []
    if settings.schedule != "plateau":
        return [LambdaLR(optimizer, lambda step: lr_factor(step, settings))]
    plateau = ReduceLROnPlateau(
        optimizer, best_mode, settings.decay_factor, settings.decay_every, min_lr=settings.min_lr
    )
    if settings.warmup_steps < 2:
        return [plateau]
    # The two multiply the learning rate in turn.
    return [plateau, LinearLR(optimizer, 1 / settings.warmup_steps, total_iters=settings.warmup_steps - 1)]


def lr_factor(step: int, settings: Any) -> float:
    """What --lr is multiplied by, after this many steps."""
    if step < settings.warmup_steps:
        return (step + 1) / settings.warmup_steps
    floor = settings.min_lr / settings.lr if settings.lr else 0.0
    if settings.schedule == "step":
        drops = step // settings.epoch_steps // settings.decay_every
        return max(floor, settings.decay_factor**drops)
    after_warmup = max(1, settings.total_steps - settings.warmup_steps)
    decay_steps = min(after_warmup, math.ceil(WSD_DECAY_SHARE * settings.total_steps))
    left = min(1.0, max(0, settings.total_steps - step) / decay_steps)
    return floor + (1 - floor) * left


def check_schedulers(run: Any, is_tasks_own: bool) -> None:
    """Say what trains the model, and refuse a scheduler that would not do what its author meant."""
    config, splits = run.config, run.header["facts"]["splits"]
    if config.scheduler_every and not is_tasks_own:
        raise UserError("--scheduler-every is for the task's build_scheduler, and it has none. Drop that flag.")
    for scheduler in (part for part in run.parts.values() if isinstance(part, LRScheduler)):
        if isinstance(scheduler, ReduceLROnPlateau):
            if scheduler.mode != config.best_mode and (scheduler.mode == "max" or "val" not in splits):
                seen = f"ReduceLROnPlateau has mode={scheduler.mode!r}, but it follows {config.best_by}."
                raise UserError(f"{seen} Give it mode=config.best_mode, or choose another --best-by.")
        elif is_tasks_own and not config.scheduler_every:
            check_pace(scheduler, config.epochs if run.header["epoch_steps"] else 0, run.header["total_steps"])
    for optimizer in (part for part in run.parts.values() if isinstance(part, Optimizer)):
        own = [part for part in run.parts.values() if getattr(part, "optimizer", None) is optimizer]
        rates = [group.get("max_lr") or group.get("initial_lr") or group["lr"] for group in optimizer.param_groups]
        shown = ", ".join(dict.fromkeys("its own" if rate is None else f"{float(rate):.4g}" for rate in rates))
        schedule = type(own[0]).__name__ if is_tasks_own and own else config.schedule
        unit = f", each {config.scheduler_every or 'step'}" if is_tasks_own and "Plateau" not in schedule else ""
        say(f"Optimizer {type(optimizer).__name__}, learning rate {shown}, schedule {schedule}{unit}")


def check_pace(scheduler: LRScheduler, epochs: int, total_steps: int) -> None:
    """A scheduler that was written for epochs uses up its decay in the first few batches."""
    has_cycles = isinstance(scheduler, CosineAnnealingWarmRestarts | CyclicLR)
    peak = 0.0
    for step, rate in enumerate(trial_rates(scheduler, min(total_steps // 3, LONGEST_TRIAL))):
        peak = max(peak, rate)
        fell_as_by_epochs = step <= epochs and rate < 0.101 * peak
        has_collapsed = not has_cycles and rate < 0.0101 * peak
        if fell_as_by_epochs or has_collapsed:
            raise UserError(
                f"The task's scheduler would lower the learning rate from {peak:.3g} to {rate:.3g} by step {step} of "
                f"{total_steps}. If it counts epochs, pass --scheduler-every epoch. If not, --scheduler-every step."
            )


def trial_rates(scheduler: LRScheduler, steps: int) -> list[float]:
    """Step it, and then rewind it and its optimizer."""
    groups, state = scheduler.optimizer.param_groups, copy.deepcopy(scheduler.state_dict())
    settings = [copy.deepcopy(group | {"params": None}) for group in groups]
    rates = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps):
            rates.append(max(float(group["lr"]) for group in groups))
            scheduler.step()
    scheduler.load_state_dict(state)
    for group, before in zip(groups, settings, strict=True):
        group |= before | {"params": group["params"]}
    return rates
