"""A checkpoint, with its task and its settings."""

from __future__ import annotations

import re
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import train
from ddp_extras import adapting, weights
from train import Row, UserError, job, on_rank_zero, seed_everything

PROJECT = Path(__file__).resolve().parents[1]
FOR_PREDICTING = {"workers": 0, "compile": False, "init_from": None, "init_partial": False}  # over the stored settings
CANNOT_PREDICT = "To predict, the task needs load_inputs(options, spec) and predict(model, batch)."


@dataclass
class Trained:
    path: Path
    checkpoint: Row
    task: Any
    config: train.Config
    options: Any

    def model(self) -> nn.Module:
        """Lazy layers take their shapes from the checkpoint, so the new data need not reach them all."""
        seed_everything(self.config.seed, "model")
        model = self.task.build_model(self.options, self.checkpoint["spec"])
        weights.load_weights(model, self.checkpoint)
        return model.eval()

    def inputs(self) -> Any:
        if not self.task.load_inputs:
            raise UserError(CANNOT_PREDICT)
        seed_everything(self.config.seed, "data")
        return self.task.load_inputs(self.options, self.checkpoint["spec"])

    def graph_types(self) -> Row:
        """What training learned of the graphs' types. The rest of its batching holds only for its own data."""
        return self.checkpoint["batching"].get("graph_types", {})

    def objective(self, function: Any, device: torch.device) -> train.Objective:
        """It calls the task's function with the run's precision and seeds."""
        objective = train.Objective(self.model().to(device), function, device, self.config.precision, self.config.seed)
        adapting.adapt_model(objective, self.config, job, on_rank_zero, is_new_run=False)
        return objective

    def context(self, split: str, data: Row, model: nn.Module) -> train.Context:
        progress = train.Progress(**self.checkpoint["progress"])
        run = train.Context(
            self.options, self.checkpoint["spec"], data, self.path.parent, self.checkpoint["total_steps"]
        )
        return replace(run, split=split, step=progress.step, epoch=max(0, progress.latest_epoch()), model=model)


def open_run(path: str | Path, settings: Row) -> Trained:
    flags = []
    for name, value in settings.items():
        flags += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return with_its_task(*read_checkpoint(path), flags)


def with_its_task(path: str, checkpoint: Row, flags: Sequence[str] = ()) -> Trained:
    stored = checkpoint["settings"] | FOR_PREDICTING
    parser = ArgumentParser(add_help=False, allow_abbrev=False, argument_default=SUPPRESS)
    parser.add_argument("--task")
    if "task" not in parser.parse_known_args(flags)[0]:
        stored["task"] = own_task_file(stored["task"], path)
    task, config, options = train.read_settings(flags, stored)
    config = replace(config, micro_batch_size=config.micro_batch_size or config.batch_size)
    return Trained(Path(path), checkpoint, task, config, options)


def read_checkpoint(given: str | Path) -> tuple[str, Row]:
    """A folder stands for its best.pt. The large parts that only a resume needs are left out."""
    path = Path(given, "best.pt") if Path(given).is_dir() else Path(given)
    checkpoint = train.RunFolder(path.parent).read(path.name)
    if not checkpoint.get("settings"):
        raise UserError(f"{path} holds weights alone. Give a checkpoint of train.py, which has the settings too.")
    return str(path), {
        name: part for name, part in checkpoint.items() if not name.startswith(("optimizer", "unaveraged"))
    }


def own_task_file(stored: str | None, path: str) -> Path | None:
    """A checkpoint may be anyone's, so it can choose only among this project's own tasks: here, or in tasks/."""
    if stored is None:  # the task is inside train.py
        return None
    original = Path(stored)
    folder = "tasks" if original.parent.name == "tasks" else ""
    own = PROJECT / folder / original.name
    is_task = own.suffix == ".py" and own.is_file() and re.search(rb"load_data|import \*", own.read_bytes())
    was_in_a_project = (original.parents[1 if folder else 0] / "predict.py").exists()
    is_namesake = is_task and original.is_file() and not was_in_a_project and original.read_bytes() != own.read_bytes()
    if not is_task or is_namesake or own.stem in ("train", "predict", "smoke"):
        raise UserError(
            f"{path} was trained with {stored}, which is not one of this project's own tasks. "
            "If you trust that file to be run, name it with --task."
        )
    return own
