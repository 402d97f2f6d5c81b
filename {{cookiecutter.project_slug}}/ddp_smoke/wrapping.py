"""The user's task on a slice of its data. Its own functions still see the whole data and the whole run's steps."""

from __future__ import annotations

import importlib.util
import inspect
import math
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn

from ddp_smoke import Failure
from ddp_smoke.settings import PROJECT, Settings
from ddp_smoke.slices import Split, open_split, pick_rows, repeated, sliced_source, spread

Context = Any  # what train.py tells a task. It is None where an edited loop calls a function without it.
WRAPPED = [
    "load_data",
    "describe",
    "build_model",
    "sample_weights",
    "sample_sizes",
    "build_optimizer",
    "build_scheduler",
    "step",
    "batch_loss",
    "metrics",
]


def import_task(path: Path) -> Any:
    """Anew for each run, so that its globals start as they do in a real one."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or not spec or not spec.loader:
        raise Failure(f"--task {path} is not a Python file. Give the path of the task's .py file.")
    imported = sys.modules.get(path.stem)
    if imported and not hasattr(imported, "load_data") and getattr(imported, "__file__", None) != str(path):
        raise Failure(f"The task {path} would hide Python's module '{path.stem}'. Rename the file.")
    sys.path.insert(0, str(path.parent))
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if missing := [name for name in ("load_data", "build_model", "step") if not hasattr(module, name)]:
        raise Failure(f"{path} does not define {', '.join(missing)}. A task needs load_data, build_model and step.")
    return module


class SlicedTask:
    """Each method stands in for the task's function of its name."""

    current: ClassVar[SlicedTask]  # the one that sliced_task.py offers to train.py

    def __init__(self, real: Settings, small: Settings) -> None:
        self.task = import_task(real.task or PROJECT / "train.py")
        self.real, self.small = real, small
        self.notes: set[str] = set()
        size = small.batch_size
        self.counts = {
            "train": 3 * size + size // 2,
            "val": 2 * size + (small.micro_batch_size or size),
            "test": size - size // 4,
        }
        self.rows: dict[str, list[int]] = {}  # of each split's slice. Those set beforehand are used.
        self.splits: dict[str, Split] = {}
        self.context: Context = None  # the latest, as the task is told it
        self.repeats_one_batch = False
        self.steps_so_far: int | None = None  # of the whole run, as the task has been told

    def has(self, name: str) -> bool:
        return callable(getattr(self.task, name, None))

    def call(self, name: str, *arguments: Any) -> Any:
        function = getattr(self.task, name)
        wants_context = "context" in inspect.signature(function).parameters
        return function(*arguments, context=self.context) if wants_context else function(*arguments)

    def load_data(self, options: Any) -> Any:
        given = self.task.load_data(options)
        if not isinstance(given, dict) or "train" not in given or not given.keys() <= {*self.counts, "validation"}:
            return given  # for train.py to refuse
        sources = {name.replace("validation", "val"): source for name, source in given.items() if source is not None}
        self.data = given  # not a copy: it may be a subclass with attributes that describe reads
        self.data.clear()
        self.data.update(sources)
        for name, source in self.data.items():
            collate = self.task.build_collate(options, self.data, name) if self.has("build_collate") else None
            split = self.splits[name] = open_split(name, source, collate, self.small.shuffle)
            rows = self.rows[name] if name in self.rows else pick_rows(split, self.counts[name])
            self.rows[name] = [row for row in rows if row < len(split.dataset)]  # a faulty task's ranks may differ
        train, size = self.rows["train"], self.small.batch_size
        if len(train) % size == 1 and len(train) > 1:  # BatchNorm needs two
            train.pop()
        if self.small.drop_last and train and len(train) < size:
            raise Failure(f"--drop-last leaves none of the {len(train)} samples.")
        if self.repeats_one_batch:
            self.rows = {"train": repeated(train[:size], self.counts["train"])}
        return {name: sliced_source(self.splits[name], rows, self.counts[name]) for name, rows in self.rows.items()}

    def describe(self, data: Any) -> Any:
        return self.task.describe(self.data)

    def build_model(self, options: Any, spec: Any) -> Any:
        return self.task.build_model(options, spec)

    def build_collate(self, options: Any, data: Any, split: str) -> Any:
        return self.splits[split].collate

    def sample_weights(self, data: Any) -> Any:
        return torch.as_tensor(self.task.sample_weights(self.data))[self.rows["train"]] + 1e-9

    def sample_sizes(self, data: Any, split: str) -> Any:
        sizes = self.task.sample_sizes(self.data, split)
        return None if sizes is None else torch.as_tensor(sizes)[self.rows[split]]

    @property
    def real_epoch_steps(self) -> int | None:
        length = self.splits["train"].length
        return None if length is None else max(1, math.ceil(length / self.real.batch_size))

    @property
    def real_total_steps(self) -> int:
        if self.real_epoch_steps is None and self.real.max_steps is None:
            raise Failure("The train stream has no length, so the schedule has no end. Pass --max-steps.")
        epochs = self.real.epochs or (math.inf if self.real.max_steps else 10)
        return int(min(epochs * (self.real_epoch_steps or math.inf), self.real.max_steps or math.inf))

    def with_real_lengths(self, config: Any) -> Any:
        lengths = {"total_steps": max(self.real_total_steps, config.total_steps), "epoch_steps": self.real_epoch_steps}
        return SimpleNamespace(**vars(config) | lengths | {"warmup_steps": self.real.warmup_steps})

    def build_optimizer(self, model: nn.Module, config: Any) -> Any:
        return self.task.build_optimizer(model, self.with_real_lengths(config))

    def build_scheduler(self, optimizer: Any, config: Any) -> Any:
        return self.task.build_scheduler(optimizer, self.with_real_lengths(config))

    def tell(self, context: Context) -> None:
        """The first half of the short run stands for the real one's first steps, and the second for its last."""
        if context is None:
            return
        total = max(self.real_total_steps, context.total_steps)
        is_late = context.step >= context.total_steps // 2
        step = context.step + total - context.total_steps if is_late else context.step
        epoch = min(step, total - 1) // self.real_epoch_steps if self.real_epoch_steps else context.epoch
        rows = self.rows.get(context.split)
        samples = [rows[sample] for sample in context.samples] if rows else ()
        data = None if context.data is None else self.data
        self.context = replace(context, step=step, epoch=epoch, total_steps=total, samples=samples, data=data)

    def before_step(self, model: nn.Module, context: Context) -> None:
        self.tell(context)
        now = self.context
        left_out = range(now.step if self.steps_so_far is None else self.steps_so_far + 1, now.step)
        self.steps_so_far = now.step
        if self.has("before_step"):
            for step in [left_out[place] for place in spread(len(left_out), 50)] + [now.step]:
                epoch = step // self.real_epoch_steps if self.real_epoch_steps else now.epoch
                self.task.before_step(model, replace(now, step=step, epoch=epoch))

    def step(self, model: nn.Module, batch: Any, context: Context = None) -> Any:
        self.tell(context)
        return self.call("step", model, batch)

    def batch_loss(self, outputs: Any, context: Context = None) -> Any:
        self.tell(context)
        return self.call("batch_loss", outputs)

    def metrics(self, outputs: Any, context: Context = None) -> Any:
        self.tell(context)
        try:
            return self.call("metrics", outputs)
        except (ValueError, ZeroDivisionError) as error:  # such as an AUROC on a slice with one class
            self.notes.add(f"metrics() failed on the slice, and was left out: {error}")
            return {}
