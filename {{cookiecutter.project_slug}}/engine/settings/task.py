"""The task: the user's data, model and loss, in a file that knows nothing of ranks or devices."""

from __future__ import annotations

import difflib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from engine.base.errors import UserError

TASK_FUNCTIONS = {  # with their arguments
    "load_data": "options",
    "build_model": "options, spec",
    "step": "model, batch",
    "describe": "data",
    "metrics": "outputs",
    "batch_loss": "outputs",
    "before_step": "model, context",
    "prepare_data": "options",
    "build_collate": "options, data, split",
    "sample_weights": "data",
    "sample_sizes": "data, split",
    "build_optimizer": "model, config",
    "build_scheduler": "optimizer, config",
    "load_inputs": "options, spec",
    "predict": "model, batch",
}
MAY_TAKE_CONTEXT = ("step", "batch_loss", "metrics", "predict")


@dataclass(frozen=True)
class Context:
    """Where the run stands. A task's function gets it by naming a last parameter `context`."""

    split: str = "train"
    step: int = 0  # optimizer steps done
    epoch: int = 0
    total_steps: int = 0
    options: Any = None
    spec: Any = None
    out_dir: Path | None = None
    micro_batch: int = 0  # its number within the batch
    samples: Sequence[int] = ()  # the numbers of its samples in their split; none for a stream
    is_repeat: bool = False  # this micro-batch only keeps an idle rank in step, and counts for nothing
    model: Any = None  # in metrics
    data: Any = None  # in metrics: what load_data returned


@dataclass
class Task:
    """What a task file defines. The first three are required."""

    load_data: Callable[..., Any]  # {"train": dataset, "val": ..., "test": ...}
    build_model: Callable[..., nn.Module]  # lazy layers are welcome
    step: Callable[..., Any]  # {"loss": one element per item, ...}
    describe: Callable[..., Any] | None = None  # plain values, stored in checkpoints: the `spec`
    metrics: Callable[..., Any] | None = None  # scores from a whole split's step outputs
    batch_loss: Callable[..., Any] | None = None  # a loss from a whole global batch's step outputs
    before_step: Callable[..., None] | None = None  # freeze or thaw, move a teacher, clamp
    prepare_data: Callable[..., None] | None = None  # downloads and caches
    build_collate: Callable[..., Any] | None = None  # a function from a list of samples to a batch
    sample_weights: Callable[..., Any] | None = None  # how often to draw each training sample
    sample_sizes: Callable[..., Any] | None = None  # of each sample, so that little padding is computed
    build_optimizer: Callable[..., Any] | None = None  # one, or a list
    build_scheduler: Callable[..., Any] | None = None  # in place of --schedule
    load_inputs: Callable[..., Any] | None = None  # unlabelled samples, for predict.py
    predict: Callable[..., Any] | None = None  # columns, for predict.py
    Options: Any = make_dataclass("Options", [])  # each field becomes a flag and a config key
    module: ModuleType | None = None  # the file itself, for names of your own
    context: Context = Context()  # the library keeps it up to date, so callers need not pass it


def load_task(path: Path | None) -> Task:
    if path is None:
        return Task(demo_data, demo_model, demo_step)
    module = import_task_file(path)
    functions: dict[str, Any] = {name: getattr(module, name, None) for name in TASK_FUNCTIONS}
    functions = {name: function for name, function in functions.items() if callable(function)}
    if missing := [name for name in ("load_data", "build_model", "step") if name not in functions]:
        raise UserError(
            f"{path} does not define {', '.join(missing)}. "
            "A task needs load_data(options), build_model(options, spec) and step(model, batch)."
        )
    task = Task(**functions, Options=getattr(module, "Options", Task.Options), module=module)
    if not is_dataclass(task.Options):
        raise UserError("The task's Options must be a dataclass. Put @dataclass above it, and give each field a type.")
    for name, function in functions.items():
        if wants_context(name, function):
            setattr(task, name, given_context(function, task))
    return task


def import_task_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--task {path} is not a Python file. Give the path of the task's .py file.")
    imported = sys.modules.get(path.stem)
    if imported and not hasattr(imported, "load_data") and getattr(imported, "__file__", None) != str(path):
        raise UserError(f"The task {path} would hide Python's module '{path.stem}'. Rename the file.")
    sys.path.insert(0, str(path.parent))  # for its neighbours, and for loader workers that import it afresh
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def wants_context(name: str, function: Callable[..., Any]) -> bool:
    """Check the function's parameters now, rather than hours later at its first call."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # it is built into Python
        return False
    wanted = name in MAY_TAKE_CONTEXT and "context" in signature.parameters
    keywords = {"context": None} if wanted else {}
    try:
        signature.bind(*TASK_FUNCTIONS[name].split(), **keywords)
    except TypeError:
        more = ", and may add a last parameter named context" if name in MAY_TAKE_CONTEXT else ""
        seen = ", ".join(signature.parameters)
        raise UserError(f"The task has {name}({seen}). It must be {name}({TASK_FUNCTIONS[name]}){more}.") from None
    return wanted


def given_context(function: Callable[..., Any], task: Task) -> Callable[..., Any]:
    return lambda *arguments: function(*arguments, context=task.context)


def task_summary(task: Task) -> str:
    """What was found in the task's file, and what looks misspelt."""
    if task.module is None:
        return "Training a built-in demo. For your own data, write task.py (see `Task`), or pass --task FILE."
    lines = [f"{task.module.__file__} defines {', '.join(name for name in TASK_FUNCTIONS if getattr(task, name))}"]
    source = inspect.getsource(task.module)
    absent = [field.name for field in fields(Task) if not hasattr(task.module, field.name)]
    for name in re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE):
        is_unused = name not in TASK_FUNCTIONS and len(re.findall(rf"\b{name}\b", source)) == 1
        for meant in difflib.get_close_matches(name, absent, n=1, cutoff=0.8) if is_unused else []:
            lines.append(f"Nothing calls the task's {name}. Did you mean {meant}?")
    return "\n".join(lines)


def demo_data(options: Any) -> dict[str, Any]:
    points = torch.randn(2000, 2)
    signs = (points > 0).long()
    quadrant = 2 * signs[:, 0] + signs[:, 1]
    rows = {"train": slice(1600), "val": slice(1600, 1800), "test": slice(1800, None)}
    return {split: TensorDataset(points[part], quadrant[part]) for split, part in rows.items()}


def demo_model(options: Any, spec: Any) -> nn.Module:
    return nn.Sequential(nn.LazyLinear(64), nn.ReLU(), nn.LazyLinear(4))


def demo_step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    x, y = batch
    logits = model(x)
    return {"loss": nn.functional.cross_entropy(logits, y, reduction="none"), "accuracy": logits.argmax(1) == y}
