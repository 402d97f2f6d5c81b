"""The user's task on a slice of its data. Its own functions still see the whole data and the whole run's steps."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import train
from ddp_extras.schedules import check_pace
from ddp_smoke.settings import read_task
from ddp_smoke.slices import Split, open_split, pick_rows, sliced_source, spread

Context = Any  # what train.py tells a task. It is None where an edited loop calls a function without it.


class SlicedTask:
    """Each method stands in for the task's function of its name."""

    current: ClassVar[SlicedTask]  # the one that sliced_task.py offers to train.py

    def __init__(self, argv: list[str], small: train.Config, rows: dict[str, list[int]]) -> None:
        self.task, self.real = read_task(argv)
        self.small = small
        if self.task.build_scheduler:  # its pace is judged below, by the length of the real run
            self.small = replace(small, scheduler_every=small.scheduler_every or "step")
        self.rows = dict(rows)  # of each split's slice. One that is not sliced has none.
        self.notes: set[str] = set()
        self.splits: dict[str, Split] = {}
        self.context: Context = None  # the latest, as the task is told it

    def slice_length(self, name: str) -> int:
        size = self.small.batch_size
        if name == "train":
            return 3 * size + size // 2
        return 2 * size + (self.small.micro_batch_size or size) if name.startswith("val") else size - size // 4

    def load_data(self, options: Any) -> Any:
        self.data, sliced = self.task.load_data(options), {}
        for name, source in self.data.items():
            collate = self.task.build_collate and self.task.build_collate(options, self.data, name)
            split = self.splits[name] = open_split(name, source, collate, self.small.shuffle)
            if name == "train" and self.task.sample_order:  # its order is cut short instead
                sliced[name] = source
                continue
            rows = self.rows[name] if name in self.rows else pick_rows(split, self.slice_length(name))
            rows = self.rows[name] = [row for row in rows if row < len(split.dataset)]  # a faulty task's ranks differ
            if name == "train" and len(rows) % self.small.batch_size == 1 and len(rows) > 1:  # BatchNorm needs two
                rows.pop()
            sliced[name] = sliced_source(split, rows, self.slice_length(name))
        self.measure_real_run(self.splits["train"].length or 0)
        return sliced

    def describe(self, data: Any) -> Any:
        return self.task.describe(self.data)

    def build_collate(self, options: Any, data: Any, split: str) -> Any:
        return self.splits[split].collate

    def sample_weights(self, data: Any) -> Any:
        return self.of_slice("train", self.task.sample_weights(self.data)) + 1e-9

    def sample_sizes(self, data: Any, split: str) -> Any:
        sizes = self.task.sample_sizes(self.data, split)
        return None if sizes is None else self.of_slice(split, sizes)

    def of_slice(self, split: str, values: Any) -> torch.Tensor:
        return torch.as_tensor(values)[self.rows.get(split) or slice(None)]

    def sample_order(self, data: Any, epoch: int) -> Any:
        order = list(self.task.sample_order(self.data, min(epoch, self.epochs - 1)))
        if epoch == 0:
            self.measure_real_run(len(order))
        return order[: 4 * self.small.batch_size]

    def measure_real_run(self, samples: int) -> None:
        split = train.Split(range(samples), None, seed=0, workers=0)
        config, lengths = split.choose_lengths(replace(self.real, drop_last=False), {})
        self.epochs: Any = config.epochs
        self.epoch_steps, self.total_steps = lengths["epoch_steps"], lengths["total_steps"]

    def with_real_lengths(self, config: Any) -> Any:
        lengths = {
            "total_steps": max(self.total_steps, config.total_steps),
            "epochs": max(self.epochs, config.epochs),
            "epoch_steps": self.epoch_steps,
            "warmup_steps": self.real.warmup_steps,
        }
        return SimpleNamespace(**vars(config) | lengths)

    def build_optimizer(self, model: nn.Module, config: Any) -> Any:
        return self.task.build_optimizer(model, self.with_real_lengths(config))

    def build_scheduler(self, optimizer: Any, config: Any) -> Any:
        scheduler = self.task.build_scheduler(optimizer, self.with_real_lengths(config))
        if not self.real.scheduler_every and not isinstance(scheduler, ReduceLROnPlateau):
            check_pace(scheduler, self.epochs if self.epoch_steps else 0, self.total_steps)
        return scheduler

    def tell(self, context: Context) -> Context:
        """The first half of the short run stands for the real one's first steps, and the second for its last."""
        if context is None:
            return self.context
        total = max(self.total_steps, context.total_steps)
        is_late = context.step >= context.total_steps // 2
        step = context.step + total - context.total_steps if is_late else context.step
        epoch = min(step, total - 1) // self.epoch_steps if self.epoch_steps else context.epoch
        rows = self.rows.get(context.split)
        samples = [rows[sample] for sample in context.samples] if rows else context.samples
        data = None if context.data is None else self.data
        self.context = replace(context, step=step, epoch=epoch, total_steps=total, samples=samples, data=data)
        return self.context

    def before_step(self, model: nn.Module, context: Context) -> None:
        previous, now = self.tell(replace(context, step=context.step - 1)), self.tell(context)
        left_out = range(previous.step + 1, now.step)
        if self.task.before_step:
            for step in [left_out[place] for place in spread(len(left_out), 50)] + [now.step]:
                epoch = step // self.epoch_steps if self.epoch_steps else now.epoch
                self.task.before_step(model, replace(now, step=step, epoch=epoch))

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        return self.task.step(model, batch, context=self.tell(context))

    def batch_loss(self, outputs: Any, context: Context = None) -> Any:
        return self.task.batch_loss(outputs, context=self.tell(context))

    def after_step(self, model: nn.Module, outputs: Any, context: Context) -> None:
        self.task.after_step(model, outputs, self.tell(context))

    def metrics(self, outputs: Any, context: Context = None) -> Any:
        try:
            return self.task.metrics(outputs, context=self.tell(context))
        except (ValueError, ArithmeticError, LookupError, RuntimeError, AssertionError) as error:
            if isinstance(error, KeyError) and str(error).startswith("'_"):  # an output that step does not return
                raise
            self.notes.add(f"metrics() may need the whole split. It failed on the slice, and was left out: {error}")
            return {}
