"""Mistakes in a task: missing functions, wrong parameters, and results of the wrong kind."""

from __future__ import annotations

import argparse
import inspect
import io
import math
import pickle
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddp_extras import UserError
from ddp_extras.gathering import map_tensors
from ddp_extras.notices import settings_notice, task_notices
from ddp_extras.settings_checks import check_files, check_settings

PARAMETERS = {
    "load_data": "options",
    "build_model": "options, spec",
    "step": "model, batch",
    "describe": "data",
    "metrics": "outputs",
    "batch_loss": "outputs",
    "before_step": "model, context",
    "after_step": "model, outputs, context",
    "prepare_data": "options",
    "build_collate": "options, data, split",
    "sample_weights": "data",
    "sample_sizes": "data, split",
    "sample_order": "data, epoch",
    "build_optimizer": "model, config",
    "build_scheduler": "optimizer, config",
    "load_inputs": "options, spec",
    "predict": "model, batch",
}
MAY_TAKE_CONTEXT = ("step", "batch_loss", "metrics", "predict")
SPLIT = r"train|(val|test)(_[^/]+)?"
LR_HAS_TWO_OWNERS = (
    "Something other than the scheduler sets the learning rate, and the two would undo each other. "
    "Return the scheduler from the task's build_scheduler(optimizer, config)."
)


def check_task(task: Any, config: Any, options: Any) -> None:
    """Check what can be checked now, and make the task's functions check what they return."""
    if missing := [name for name in ("load_data", "build_model", "step") if not getattr(task, name)]:
        raise UserError(
            f"{config.task} does not define {', '.join(missing)}. "
            "A task needs load_data(options), build_model(options, spec) and step(model, batch)."
        )
    for name in PARAMETERS:
        if getattr(task, name, None):
            check_parameters(name, getattr(task.module, name))
    check_settings(config, options, task_builds_optimizer=bool(task.build_optimizer))
    task.notices = [*task_notices(task.module, [*PARAMETERS, "Options"]), settings_notice(config, options)]
    task.load_data = checking(task.load_data, checked_splits)
    task.describe = checking(task.describe, lambda spec: reloaded(spec, "what describe returns"))
    task.build_model = checking(task.build_model, checked_model)
    task.build_optimizer = checking(task.build_optimizer, checked_optimizers)
    task.build_scheduler = task.build_scheduler and partial(checked_scheduler, task.build_scheduler)
    task.step = partial(checked_step, task.step, bool(task.batch_loss))
    task.metrics = checking(task.metrics, checked_scores)


@contextmanager
def checking_files(source: Path | None, flags: dict[str, Any]) -> Iterator[None]:
    """Around reading the settings and the task, where a script's own parser would refuse our flags in our name."""
    check_files(source, flags)
    try:
        yield
    except SystemExit as stop:
        if traceback.extract_tb(stop.__traceback__)[-1].filename != argparse.__file__:
            raise
        raise UserError(
            "The task parses the command line when it is imported. Make its arguments the fields of a dataclass "
            'named Options, or put parse_args() under `if __name__ == "__main__":`.'
        ) from None


def build_despite_download(build: Callable[[], nn.Module], rank: int, all_gather: Callable[[Any], Any]) -> nn.Module:
    """Build on all ranks at once, since build_model may hold a barrier. One that met half a download tries again."""
    model = None
    with suppress(Exception) if rank else nullcontext():
        model = build()
    all_gather(None)
    return build() if model is None else model


def check_parameters(name: str, function: Callable[..., Any]) -> None:
    """Now, rather than hours later at its first call."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # it is built into Python
        return
    keywords = {"context": None} if name in MAY_TAKE_CONTEXT and "context" in signature.parameters else {}
    try:
        signature.bind(*PARAMETERS[name].split(), **keywords)
    except TypeError:
        more = ", and may add a last parameter named context" if name in MAY_TAKE_CONTEXT else ""
        seen = ", ".join(signature.parameters)
        raise UserError(f"The task has {name}({seen}). It must be {name}({PARAMETERS[name]}){more}.") from None


def checking(function: Any, check: Callable[[Any], Any]) -> Any:
    return function and (lambda *arguments, **context: check(function(*arguments, **context)))


def checked_step(step: Any, has_batch_loss: bool, model: nn.Module, batch: Any, context: Any) -> dict[str, Any]:
    is_training = context.split == "train"
    outputs = checked_outputs(step(model, batch, context=context), needs_loss=is_training and not has_batch_loss)
    return outputs if is_training else map_tensors(Tensor.detach, outputs)  # frees any graph


def checked_scheduler(build_scheduler: Any, optimizer: Optimizer, settings: Any) -> LRScheduler:
    built = build_scheduler(optimizer, settings)
    if not isinstance(built, LRScheduler) or built.optimizer is not optimizer:
        found = type(built).__name__
        raise UserError(f"build_scheduler must return a torch scheduler of the optimizer that it gets, not {found}.")
    return built


def checked_splits(data: Any) -> dict[str, Any]:
    if isinstance(data, dict) and "validation" in data and "val" not in data:
        data["val"] = data.pop("validation")
    if not isinstance(data, dict) or "train" not in data or not all(re.fullmatch(SPLIT, str(name)) for name in data):
        found = list(data) if isinstance(data, dict) else type(data).__name__
        raise UserError(
            "load_data must return a dict of 'train', and optionally 'val', 'test', 'val_NAME' and 'test_NAME', "
            f"not {found}."
        )
    for name in [name for name in data if name != "train" and data[name] is None]:
        del data[name]
    return data


def reloaded(value: Any, what: str) -> Any:
    """The value as a checkpoint gives it back. Loading runs no code, so it takes only tensors and plain values."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            f"A checkpoint cannot hold something in {what}. Use tensors, numbers, text, lists and dicts; "
            "convert NumPy's values with .tolist()."
        ) from None


def checked_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UserError(f"build_model must return a torch.nn.Module, not {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("The model has no parameter to train. Keep its layers in attributes or in nn.ModuleDict.")
    return model


def checked_optimizers(built: Any) -> list[Optimizer]:
    optimizers = list(built) if isinstance(built, list | tuple) else [built]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise UserError("build_optimizer must return one optimizer or a list. A scheduler goes in build_scheduler.")
    parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    if len(set(parameters)) < len(parameters):
        raise UserError("build_optimizer gives a parameter to two optimizers, which would both step it. Choose one.")
    if any("initial_lr" in group for optimizer in optimizers for group in optimizer.param_groups):
        raise UserError(LR_HAS_TWO_OWNERS)
    return optimizers


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def checked_outputs(outputs: Any, needs_loss: bool) -> dict[str, Any]:
    if not isinstance(outputs, Mapping):
        raise UserError('step must return a dict of tensors with a "loss", as in {"loss": losses, "accuracy": hits}.')
    outputs = dict(outputs)
    for name, value in outputs.items():
        if isinstance(value, Tensor):
            continue
        if not isinstance(value, Real) and not (name.startswith("_") and isinstance(value, list | tuple)):
            raise UserError(
                f"step's '{name}' is a {type(value).__name__}. Return a tensor or a number to log, "
                "or hand a list to metrics under a name that starts with _."
            )
        outputs[name] = without_numpy(value)
    loss, weight, count = outputs.get("loss"), outputs.get("weight"), outputs.get("count", 0)
    if not isinstance(loss, Tensor):
        if needs_loss or loss is not None:
            raise UserError('step must return a tensor as its "loss", unless the task has batch_loss(outputs).')
    elif loss.dim() == 0:
        is_on_host = getattr(count, "is_cpu", True)  # else reading it would wait for the device
        if math.prod(getattr(count, "shape", [])) != 1 or (is_on_host and not 0 <= float(count) < math.inf):
            raise UserError('step\'s "count" must be one number, 0 or more: how many items the scalar loss averages.')
    elif weight is not None and getattr(weight, "shape", None) != loss.shape:
        shape = list(getattr(weight, "shape", []))
        raise UserError(f"step's \"weight\" has shape {shape}; give it the loss's, {list(loss.shape)}.")
    return outputs


def without_numpy(value: Any) -> Any:
    """Only tensors and plain values can travel between ranks."""
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    if isinstance(value, dict):
        return {key: without_numpy(part) for key, part in value.items()}
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, Tensor) else value


def checked_scores(scores: Any) -> dict[str, Any]:
    try:
        return {name: str(value) if isinstance(value, str) else float(value) for name, value in scores.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"metrics must return a dict in which each value is one number or a text ({error}).") from None
