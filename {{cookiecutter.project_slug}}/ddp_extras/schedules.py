"""The rarer values of --schedule: wsd (warm-up, stable, decay), step and plateau."""

from __future__ import annotations

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LinearLR, LRScheduler, ReduceLROnPlateau

from ddp_extras import UserError

WSD_DECAY_SHARE = 0.2  # of all steps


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
