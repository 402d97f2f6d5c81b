"""Predict with a checkpoint, or score it, on one process or many.

    python predict.py runs/NAME/best.pt --data NEW --output predictions.csv     one row per input, in input order
    python predict.py runs/NAME/best.pt --data NEW --output embeddings.pt       tensors of any length; or .npz
    python predict.py runs/NAME/best.pt --score                                 the validation and test scores

The settings are the checkpoint's. Any flag of train.py overrides them, such as --device or --micro-batch-size.
In your own script, `model, make_batch = predict.load("runs/NAME")` gives the trained model.
"""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

import train
from ddp_extras import adapting, batch_loss, graphs, streams, weights
from train import Row, UserError, job, on_rank_zero, say, seed_everything

HERE = Path(__file__).resolve().parent
FOR_PREDICTING = {"workers": 0, "compile": False, "init_from": None, "init_partial": False}  # over the stored settings
CANNOT_PREDICT = "To predict, the task needs load_inputs(options, spec) and predict(model, batch)."


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0].startswith("-"):
        raise SystemExit(__doc__)
    parser = ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--output", default="predictions.csv")
    parser.add_argument("--score", nargs="?", const=True, default=False)
    parser.add_argument("--device", default="auto")  # not the checkpoint's, which was trained on another machine
    parser.add_argument("--timeout", type=float, default=train.Config.timeout)
    own, flags = parser.parse_known_args(argv[1:])
    with train.distributed(own.device, own.timeout) as device:
        path, checkpoint = on_rank_zero(read_checkpoint, argv[0])  # so the other nodes need not see the file
        trained = with_its_task(path, checkpoint, flags)
        say(f"Using {trained.path} with {trained.config.task or 'the task in train.py'}")
        if train.convert("score", own.score, bool):
            say(json.dumps(score_splits(trained, device)))
        else:
            predict_into(train.convert("output", own.output, Path), trained, device)


def load(path: str | Path, **settings: Any) -> tuple[nn.Module, Callable[[list[Any]], Any]]:
    """The trained model, on the CPU and in evaluation mode, and the function that makes its batch from some samples.

    `settings` override the stored ones, as in load("runs/first", task="my_task.py").
    """
    flags = []
    for name, value in settings.items():
        flags += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    trained = with_its_task(*read_checkpoint(path), flags)
    task, options = trained.task, trained.options

    @cache
    def tasks_collate() -> Any:
        if task.build_collate and task.load_inputs:
            return task.build_collate(options, {"predict": trained.inputs()}, "predict")
        return task.build_collate(options, task.load_data(options), "val") if task.build_collate else None

    def make_batch(samples: list[Any]) -> Any:
        if collate := tasks_collate():
            return collate(list(samples))
        known = trained.checkpoint["batching"].get("graph_types", {})
        return graphs.collate_unscanned(list(samples), train.GraphCollate, known)

    return trained.model(), make_batch


# ---- The checkpoint and its task


@dataclass
class Trained:
    """A checkpoint, with its task and settings."""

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
    own = HERE / folder / original.name
    is_task = own.suffix == ".py" and own.is_file() and re.search(rb"load_data|import \*", own.read_bytes())
    was_in_a_project = (original.parents[1 if folder else 0] / "predict.py").exists()
    is_namesake = is_task and original.is_file() and not was_in_a_project and original.read_bytes() != own.read_bytes()
    if not is_task or is_namesake or own.stem in ("train", "predict", "smoke"):
        raise UserError(
            f"{path} was trained with {stored}, which is not one of this project's own tasks. "
            "If you trust that file to be run, name it with --task."
        )
    return own


# ---- Running the model. Every rank calls these.


def score_splits(trained: Trained, device: torch.device) -> Row:
    task, config, options = trained.task, trained.config, trained.options
    data = train.load_on_every_rank(task.prepare_data, task.load_data, options, config.seed)
    if repr(task.describe(data) if task.describe else {}) != repr(trained.checkpoint["spec"]):
        say("This data's spec is not the checkpoint's. Scores hold only if labels are numbered in the same way.")
    splits, _ = train.open_splits(task, data, options, config, known_types(trained))
    names = [name for name in ("val", "test") if name in splits]
    if not names:
        raise UserError("The task has no 'val' or 'test' split to score.")
    objective = trained.objective(task.step, device)
    if task.batch_loss:
        objective.batch_loss = batch_loss.WholeBatchLoss(task.batch_loss, objective, seed_everything)
    scores: Row = {}
    for name in names:
        job.seconds_left = job.timeout
        scores |= train.evaluate(task, objective, splits[name], config, trained.context(name, data, objective.model))
    return scores


@torch.no_grad()
def predict_into(output: Path, trained: Trained, device: torch.device) -> None:
    task, config = trained.task, trained.config
    if job.rank == 0 and output.exists():
        raise UserError(f"{output} exists. Remove it, or pass another --output.")
    if not task.predict:
        raise UserError(CANNOT_PREDICT)
    data = {"predict": trained.inputs()}
    if streams.has_lanes(data["predict"]):
        raise UserError("Lanes have no order for the predictions to keep. Return a dataset or an IterableDataset.")
    splits, batching = train.open_splits(task, data, trained.options, config, known_types(trained))
    known, found = known_types(trained)["graph_types"], batching.get("graph_types", {})
    if unknown := [key for place in known for key in found.get(place, {}) if key not in known[place]]:
        raise UserError(f"The model has never seen the types {unknown}. Drop them from the inputs, or train with them.")
    objective = trained.objective(task.predict, device)
    context, own = trained.context("predict", data, objective.model), []
    job.seconds_left = job.timeout
    for (micro,) in splits["predict"].evaluation_loader(config):
        if not micro.is_repeat:
            columns = columns_for(output, objective.outputs(micro, context), micro.size)
            own.append((micro.step, micro.number, micro.size, list(micro.samples), columns))
    job.seconds_left = math.inf
    parts = sorted(chain(*train.all_gather(own)))
    on_rank_zero(write_predictions, output, parts)
    say(f"Wrote predictions for {sum(part[2] for part in parts)} inputs to {output}")


def known_types(trained: Trained) -> Row:
    """What training learned of the graphs' types. The rest of its batching holds only for its own data."""
    return {"graph_types": trained.checkpoint["batching"].get("graph_types", {})}


# ---- The output: a table with a row for each input, or tensors of any length

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def is_for_tensors(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth", ".npz")


def columns_for(path: Path, result: Any, size: int) -> Row:
    """What the task's predict returned for `size` inputs, as plain values that can go to rank 0."""
    columns = on_host(result if isinstance(result, dict) else {"prediction": result})
    for name, values in columns.items():
        has_rows = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
        if not has_rows or (len(values) != size and not is_for_tensors(path)):
            raise UserError(
                f"predict must return one '{name}' for each of the {size} inputs, as a tensor or list. "
                "For outputs of other lengths, such as one a node, give --output a .pt or .npz file."
            )
    if is_for_tensors(path):
        return dict(columns)
    return {str(name): as_cells(values) for name, values in columns.items()}


def on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: on_host(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(on_host, value))
    return value.tolist() if hasattr(value, "tolist") else value  # from NumPy


def as_cells(values: Any) -> Any:
    if isinstance(values, Tensor) and values.dim() == 1:
        return values
    return [cell(value) for value in (values.tolist() if isinstance(values, Tensor) else values)]


def cell(value: Any) -> str:
    """A spreadsheet runs text that starts like a formula, so such text gets a leading apostrophe."""
    value = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda part: getattr(part, "tolist", part.__str__)())
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(text)
    return "'" + text if is_formula and not isinstance(value, float) else text


def write_predictions(path: Path, parts: list[Any]) -> None:
    """The file appears whole or not at all."""
    _, _, sizes, samples, outputs = zip(*parts, strict=True)
    joined = train.join_outputs(list(outputs))
    if left_out := [name for part in outputs for name in part if name not in joined]:
        raise UserError(f"predict's '{left_out[0]}' has another width in each batch. Return a list of rows.")
    order = torch.tensor(list(chain(*samples))).argsort()
    is_in_order = order.equal(torch.arange(len(order)))  # not with sample_sizes, which sorts the inputs by size
    uneven = [name for name, values in joined.items() if len(values) != sum(sizes)]
    if uneven and not (is_in_order and is_for_tensors(path)):
        raise UserError(f"predict must return one '{uneven[0]}' for each input, in every batch. A list will do.")
    columns: Row = {"input": torch.arange(sum(sizes))}
    for name, values in joined.items():
        columns[name] = values if is_in_order else in_order(values, order)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, **as_tensors(columns))
        elif is_for_tensors(path):
            torch.save(as_tensors(columns), file)
        else:
            write_table(columns, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def in_order(values: Any, order: Tensor) -> Any:
    return values[order] if isinstance(values, Tensor) else [values[place] for place in order.tolist()]


def as_tensors(columns: Row) -> Row:
    """A list with a tensor for each input is joined, and NAME_input says whose each row is."""
    tensors = {}
    for name, values in columns.items():
        tensors[name] = values
        if isinstance(values, list) and values and isinstance(values[0], Tensor):
            rows = [torch.atleast_1d(value) for value in values]
            tensors[name] = torch.cat(rows)
            tensors[f"{name}_input"] = torch.repeat_interleave(torch.tensor([len(each) for each in rows]))
    return tensors


def write_table(columns: Row, file: IO[bytes]) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="", write_through=True)
    writer = csv.writer(text)
    writer.writerow(map(cell, columns))
    writer.writerows(zip(*(c.tolist() if isinstance(c, Tensor) else c for c in columns.values()), strict=True))
    text.detach()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(f"error: {train.explain(error)}")
