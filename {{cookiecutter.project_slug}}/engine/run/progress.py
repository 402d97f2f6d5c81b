"""Progress: where a run stands, and what is due there. It is the same on every rank."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from engine.base.errors import UserError
from engine.scoring.outputs import Sums
from engine.settings.reading import best_mode
from engine.settings.values import Settings

Row = dict[str, Any]


@dataclass
class StepResult:
    """What one pass over a global batch found."""

    loss: float
    grad_norm: float
    samples: int
    is_usable: bool  # not so if fp16 overflowed, the batch had no item, or it was skipped as bad
    sums: Sums


@dataclass
class Progress:
    step: int = 0  # steps done
    epoch: int = 0  # epochs done
    step_in_epoch: int = 0
    has_begun_step: bool = False  # the task's before_step has run for the next one
    sums: Sums = field(default_factory=dict)  # since the last row
    rows: list[Row] = field(default_factory=list)  # the newest of the log, which metrics.jsonl may not have yet
    log_size: int = 0  # the bytes of metrics.jsonl that come before them
    end_row_step: int = 0  # of a row that only marked the end. In an extended run it stays only while it is the best.
    best: float | None = None
    best_step: int = 0
    validations_since_best: int = 0
    items_per_sample: float = 0.0  # in the first micro-batch
    bad_steps: int = 0  # skipped so far
    changes: list[Row] = field(default_factory=list)  # accepted on resuming


@dataclass
class Timetable:
    """`validation`, `row` and `save` say whether each is due after the latest step."""

    config: Settings
    progress: Progress
    total_steps: int
    has_val: bool

    @property
    def is_at_end(self) -> bool:
        return self.progress.step >= self.total_steps or self.progress.epoch >= self.config.epochs

    @property
    def is_over(self) -> bool:
        return self.is_at_end or self.progress.validations_since_best >= (self.config.patience or math.inf)

    @property
    def has_row(self) -> bool:
        return self.progress.step == 0 or any(row["step"] == self.progress.step for row in self.progress.rows[-1:])

    @property
    def is_validation_time(self) -> bool:
        if self.config.validate_every_steps:
            return bool(self.progress.step % self.config.validate_every_steps == 0)
        return self.progress.step_in_epoch == 0 and self.progress.epoch % self.config.validate_every == 0

    @property
    def is_milestone(self) -> bool:
        """The end of an epoch or of the run, or time to validate."""
        return self.progress.step_in_epoch == 0 or self.is_validation_time or self.is_at_end

    @property
    def is_regular_row(self) -> bool:
        return self.progress.step_in_epoch == 0 or self.is_validation_time or self.is_every(self.config.log_every)

    @property
    def validation(self) -> bool:
        return self.has_val and not self.has_row and (self.is_validation_time or self.is_at_end)

    @property
    def row(self) -> bool:
        return not self.has_row and (self.is_regular_row or self.is_at_end)

    @property
    def save(self) -> bool:
        shows_that_saving_works = self.progress.step == 1
        return shows_that_saving_works or self.is_milestone or self.is_every(self.config.checkpoint_every)

    def is_every(self, steps: int | None) -> bool:
        return bool(steps and self.progress.step % steps == 0)


def deciding_score(row: Row, config: Settings) -> float:
    if not isinstance(row.get(config.best_by), float):
        numbers = [name for name, value in row.items() if isinstance(value, float)]
        raise UserError(f"--best-by {config.best_by} is not logged. Choose one of: {', '.join(numbers)}.")
    return float(row[config.best_by])


def update_best(progress: Progress, score: float, config: Settings) -> bool:
    """Return whether this score is the best so far."""
    sign = -1 if best_mode(config) == "min" else 1
    if progress.best is not None and sign * score <= sign * progress.best:
        progress.validations_since_best += 1
        return False
    progress.best, progress.best_step, progress.validations_since_best = score, progress.step, 0
    return True
