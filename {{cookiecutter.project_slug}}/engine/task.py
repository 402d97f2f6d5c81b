"""The task: the user's data, model and loss, in a file that knows nothing of ranks or devices."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, make_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from engine.errors import UserError


@dataclass
class Task:
    """What a task file defines. The first three are required."""

    load_data: Callable[..., dict[str, Any]]  # (options) -> {"train": dataset, "val": ..., "test": ...}
    build_model: Callable[..., nn.Module]  # (options, spec) -> a model; lazy layers are welcome
    step: Callable[..., dict[str, Tensor]]  # (model, batch) -> {"loss": one element per item, ...}
    Options: Any = make_dataclass("Options", [])  # each field becomes a flag and a config key
    describe: Callable[..., Any] = lambda data: {}  # plain values, stored in checkpoints: the `spec`
    metrics: Callable[..., dict[str, float]] | None = None  # (a whole split's step outputs) -> scores
    prepare_data: Callable[..., None] | None = None  # (options): downloads and caches
    build_collate: Callable[..., Any] | None = None  # (options, data, split) -> a function of a list of samples
    sample_weights: Callable[..., Any] | None = None  # (data) -> how often to draw each training sample
    build_optimizer: Callable[..., torch.optim.Optimizer] | None = None  # (model, config)
    load_inputs: Callable[..., Any] | None = None  # (options, spec) -> unlabelled samples, for predict.py
    predict: Callable[..., Any] | None = None  # (model, batch) -> columns, for predict.py


def load_task(path: Path | None) -> Task:
    if path is None:
        return Task(demo_data, demo_model, demo_step)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"--task {path} is not a Python file. Give the path of the task's .py file.")
    if path.stem in sys.modules and not hasattr(sys.modules[path.stem], "load_data"):
        raise UserError(f"The task {path} would hide Python's module '{path.stem}'. Rename the file.")
    sys.path.insert(0, str(path.parent))  # for its neighbours, and for loader workers that import it afresh
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        if missing := [f.name for f in fields(Task) if f.default is MISSING and not hasattr(module, f.name)]:
            raise UserError(
                f"{path} does not define {', '.join(missing)}. "
                "A task needs load_data(options), build_model(options, spec) and step(model, batch)."
            )
    except BaseException:
        del sys.modules[path.stem]  # as a failed import does, so that a notebook can try again
        raise
    defined = {f.name: getattr(module, f.name, None) for f in fields(Task)}
    return Task(**{name: value for name, value in defined.items() if callable(value)})  # type: ignore[arg-type]


def demo_data(options: Any) -> dict[str, Any]:
    points = torch.randn(2000, 2)
    quadrant = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
    parts = zip(("train", "val", "test"), points.split([1600, 200, 200]), quadrant.split([1600, 200, 200]), strict=True)
    return {split: TensorDataset(x, y) for split, x, y in parts}


def demo_model(options: Any, spec: Any) -> nn.Module:
    return nn.Sequential(nn.LazyLinear(64), nn.ReLU(), nn.LazyLinear(4))


def demo_step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    x, y = batch
    logits = model(x)
    return {"loss": nn.functional.cross_entropy(logits, y, reduction="none"), "accuracy": logits.argmax(1) == y}
