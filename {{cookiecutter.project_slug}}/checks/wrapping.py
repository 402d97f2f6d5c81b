"""The user's task on a slice of its data. Its own functions still see the whole data and the whole run's steps."""

from __future__ import annotations

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn

from checks.slices import pick_rows, repeated, sliced_source
from engine.base.errors import UserError
from engine.base.indices import spread
from engine.batches.loading import tidy_splits
from engine.batches.splits import plain_split
from engine.settings.task import TASK_FUNCTIONS, Context, Task, load_task
from engine.settings.values import Settings


class SlicedTask:
    """Each method stands in for the task's function of its name."""

    current: ClassVar[SlicedTask]  # the one that checks/sliced_task.py offers to train.py

    def __init__(self, real: Settings, small: Settings) -> None:
        self.whole: Task = load_task(real.task)
        self.real, self.small = real, small
        self.notes: set[str] = set()
        size = small.batch_size
        self.counts = {
            "train": 3 * size + size // 2,
            "val": 2 * size + small.micro_batch_size,
            "test": size - size // 4,
        }
        self.repeats_one_batch = False
        self.steps_so_far: int | None = None  # of the whole run, as the task has been told

    def functions(self) -> dict[str, Any]:
        names = [
            name for name in TASK_FUNCTIONS if getattr(self.whole, name) or name in ("before_step", "build_collate")
        ]
        return {name: getattr(self, name, getattr(self.whole, name)) for name in names}

    def load_data(self, options: Any) -> dict[str, Any]:
        self.options, self.data = options, tidy_splits(self.whole.load_data(options))
        self.splits, self.rows = {}, {}
        for name, source in self.data.items():
            collate = self.whole.build_collate(options, self.data, name) if self.whole.build_collate else None
            split = self.splits[name] = plain_split(name, source, collate)
            self.rows[name] = [] if split.is_stream else pick_rows(split, self.counts[name], self.small.workers)
        train, size = self.rows["train"], self.small.batch_size
        if len(train) % size == 1 and len(train) > 1:  # BatchNorm needs two
            train.pop()
        if self.small.drop_last and train and len(train) < size:
            raise UserError(f"--drop-last leaves none of the {len(train)} samples.")
        if self.repeats_one_batch:
            self.rows = {"train": repeated(train[:size], self.counts["train"])}
        return {name: sliced_source(self.splits[name], rows, self.counts[name]) for name, rows in self.rows.items()}

    def describe(self, data: Any) -> Any:
        assert self.whole.describe
        return self.whole.describe(self.data)

    def build_collate(self, options: Any, data: Any, split: str) -> Any:
        return self.splits[split].collate

    def sample_weights(self, data: Any) -> Any:
        assert self.whole.sample_weights
        return torch.as_tensor(self.whole.sample_weights(self.data))[self.rows["train"]] + 1e-9

    def sample_sizes(self, data: Any, split: str) -> Any:
        assert self.whole.sample_sizes
        sizes = self.whole.sample_sizes(self.data, split)
        return None if sizes is None else torch.as_tensor(sizes)[self.rows[split]]

    @property
    def real_epoch_steps(self) -> int | None:
        length = self.splits["train"].length
        return None if length is None else max(1, math.ceil(length / self.real.batch_size))

    @property
    def real_total_steps(self) -> int:
        if self.real_epoch_steps is None and self.real.max_steps is None:
            raise UserError("The train stream has no length, so the schedule has no end. Pass --max-steps.")
        return int(min(self.real.epochs * (self.real_epoch_steps or math.inf), self.real.max_steps or math.inf))

    def with_real_lengths(self, config: Any) -> Any:
        lengths = {"total_steps": max(self.real_total_steps, config.total_steps), "epoch_steps": self.real_epoch_steps}
        return SimpleNamespace(**vars(config) | lengths | {"warmup_steps": self.real.warmup_steps})

    def build_optimizer(self, model: nn.Module, config: Any) -> Any:
        assert self.whole.build_optimizer
        return self.whole.build_optimizer(model, self.with_real_lengths(config))

    def build_scheduler(self, optimizer: Any, config: Any) -> Any:
        assert self.whole.build_scheduler
        return self.whole.build_scheduler(optimizer, self.with_real_lengths(config))

    def tell(self, context: Context | None) -> None:
        """The first half of the short run stands for the real one's first steps, and the second for its last."""
        if context is None:  # an edited recipe has called the function itself
            return
        total = max(self.real_total_steps, context.total_steps)
        is_late = context.step >= context.total_steps // 2
        step = context.step + total - context.total_steps if is_late else context.step
        epoch = min(step, total - 1) // self.real_epoch_steps if self.real_epoch_steps else context.epoch
        rows = self.rows.get(context.split)
        samples = [rows[sample] for sample in context.samples] if rows else ()
        data = None if context.data is None else self.data
        self.whole.context = replace(context, step=step, epoch=epoch, total_steps=total, samples=samples, data=data)

    def before_step(self, model: nn.Module, context: Context) -> None:
        self.tell(context)
        now = self.whole.context
        left_out = range(now.step if self.steps_so_far is None else self.steps_so_far + 1, now.step)
        self.steps_so_far = now.step
        if self.whole.before_step:
            for step in [left_out[place] for place in spread(len(left_out), 50)] + [now.step]:
                epoch = step // self.real_epoch_steps if self.real_epoch_steps else now.epoch
                self.whole.before_step(model, replace(now, step=step, epoch=epoch))

    def step(self, model: nn.Module, batch: Any, context: Context | None = None) -> Any:
        self.tell(context)
        return self.whole.step(model, batch)

    def batch_loss(self, outputs: Any, context: Context | None = None) -> Any:
        assert self.whole.batch_loss
        self.tell(context)
        return self.whole.batch_loss(outputs)

    def metrics(self, outputs: Any, context: Context | None = None) -> Any:
        assert self.whole.metrics
        self.tell(context)
        try:
            return self.whole.metrics(outputs)
        except (ValueError, ZeroDivisionError) as error:  # such as an AUROC on a slice with one class
            self.notes.add(f"metrics() failed on the slice, and was left out: {error}")
            return {}
