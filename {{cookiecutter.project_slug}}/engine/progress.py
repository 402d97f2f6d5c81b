"""Progress: where a run stands, and what is due at each step. With the weights and optimizer, it is the whole state."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from engine.errors import UserError
from engine.settings import Config

Sums = dict[str, list[float]]  # name -> [numerator, denominator]


@dataclass
class Progress:
    step: int = 0  # steps done, which is also the position in the data and in the schedule
    rows: list[dict[str, Any]] = field(default_factory=list)  # of metrics.jsonl
    sums: Sums = field(default_factory=dict)  # this rank's, since the last row
    best: float | None = None
    best_step: int = 0
    stale: int = 0  # validations since the best
    unit: float = 0.0  # about how many items a step has
    loss_scale: float = 2.0**16  # for fp16
    calm: int = 0  # steps since the scale last changed


@dataclass
class Plan:
    config: Config
    epoch_steps: int

    @property
    def total_steps(self) -> int:
        return min(self.config.epochs * self.epoch_steps, self.config.max_steps or 2**62)

    def validates_at(self, step: int) -> bool:
        return step % (self.config.validate_every_steps or self.config.validate_every * self.epoch_steps) == 0

    def logs_at(self, step: int) -> bool:
        return step % self.epoch_steps == 0 or self.validates_at(step)

    def needs_row(self, progress: Progress) -> bool:
        logged = bool(progress.rows) and progress.rows[-1]["step"] == progress.step
        return not logged and (self.logs_at(progress.step) or progress.step == self.total_steps)

    def is_over(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps or progress.stale >= (self.config.patience or math.inf)

    def rate_factor(self, step: int, total_steps: int) -> float:
        config = self.config
        if step < config.warmup_steps:
            return (step + 1) / config.warmup_steps
        if config.schedule == "cosine":
            done = (step - config.warmup_steps) / max(1, total_steps - config.warmup_steps)
            return (1 + math.cos(math.pi * done)) / 2
        drops = step // self.epoch_steps // config.decay_every if config.schedule == "step" else 0
        return config.decay_factor**drops


def add_sums(total: Sums, more: Sums) -> Sums:
    for name, (numerator, denominator) in more.items():
        pair = total.setdefault(name, [0.0, 0.0])
        pair[0] += numerator
        pair[1] += denominator
    return total


def means(sums: Sums) -> dict[str, float]:
    return {name: top / bottom if bottom else math.nan for name, (top, bottom) in sorted(sums.items())}


def judge_row(row: dict[str, Any], progress: Progress, config: Config, has_val: bool) -> bool:
    """Whether the row's weights are the best so far. With nothing to validate on, the latest are."""
    if config.best_by.startswith("val/") and not has_val:
        return True
    if config.best_by not in row:
        raise UserError(f"--best-by {config.best_by} is not logged. Choose one of: {', '.join(row)}.")
    sign = -1 if (config.best_mode or ("min" if config.best_by.endswith("loss") else "max")) == "min" else 1
    score = -math.inf if math.isnan(row[config.best_by]) else sign * row[config.best_by]
    if progress.best is None or score > sign * progress.best:
        progress.best, progress.best_step, progress.stale = sign * score, progress.step, 0
        return True
    progress.stale += 1
    return False
