"""Predict with a checkpoint, or score it, on one process or many.

    python predict.py runs/NAME/best.pt --data NEW --output predictions.csv     one row per input, in input order
    python predict.py runs/NAME/best.pt --score                                 the validation and test scores

The settings are the checkpoint's. Any flag of train.py overrides them, such as --device or --micro-batch-size.
"""

from __future__ import annotations

import csv
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import nn

from engine.batches import Loader, to_device
from engine.checkpoints import read_checkpoint
from engine.data import Split, check_dataset, load_data, make_splits
from engine.devices import autocast, check_precision
from engine.errors import UserError
from engine.evaluation import evaluate, run_split
from engine.seeds import reseed
from engine.settings import Config, convert, read_flags, read_settings
from engine.task import Task
from engine.warmup import lazy_names, load_weights
from engine.world import World


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0].startswith("-"):
        raise SystemExit(__doc__)
    with World() as world:
        flags = read_flags(argv[1:])
        score = convert("score", flags.pop("score", False), bool)
        output = convert("output", flags.pop("output"), Path) if "output" in flags else None
        world.join(flags.get("device", "auto"), convert("timeout", flags.get("timeout", Config.timeout), float))
        path = Path(argv[0], "best.pt") if Path(argv[0]).is_dir() else Path(argv[0])
        checkpoint = read_checkpoint(path, world)
        stored = stored_settings(checkpoint, path)
        given = {name: value for name, value in stored.items() if f"no_{name}" not in flags} | flags
        try:
            task, config, options = read_settings(given, home=None)
        except UserError as error:
            raise UserError(
                f"{error}\nThe settings are those of {path}. Was it trained with {given['task']}?"
            ) from None
        world.say(f"Using {path} with {config.task or 'the built-in demo'}")
        check_precision(config.precision, world.device)
        if score:
            return score_splits(task, config, options, checkpoint, world)
        if world.rank == 0 and (output := output or Path("predictions.csv")).exists():
            raise UserError(f"{output} exists. Remove it, or pass another --output.")
        parts = predict_parts(task, config, options, checkpoint, world)
        if output and world.rank == 0:
            with world.watchdog.patience(f"writing {output}"):
                rows = write_csv(output, parts)
            world.say(f"Wrote {rows} rows to {output}")


def stored_settings(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """The run's settings. A project that was copied or moved with its runs uses its own task file."""
    settings = checkpoint["settings"] | {"workers": 0}
    if settings["task"]:
        stored, here = Path(settings["task"]), Path(__file__).resolve().parent
        same_place = Path(os.path.normpath(path.absolute().parent / os.path.relpath(stored, settings["out_dir"])))
        candidates = [same_place] * same_place.resolve().is_relative_to(here) + [stored, here / stored.name]
        settings["task"] = next((candidate for candidate in candidates if candidate.is_file()), stored)
    return settings


@torch.no_grad()
def restore_model(task: Task, options: Any, checkpoint: Any, call: Any, split: Split, world: World) -> nn.Module:
    """Shapes come from the checkpoint, so the new data need not reach every lazy layer."""
    with world.watchdog.patience("building the model"):
        reseed(checkpoint["settings"]["seed"], "model", device=world.device)
        model = task.build_model(options, checkpoint["spec"]).to(world.device).eval()
        was_lazy = lazy_names(model)
        load_weights(model, checkpoint)
        for module in model.modules():  # torch's lazy norm layers learn their width only if they are not loaded first
            if getattr(module, "num_features", None) == 0 and getattr(module, "weight", None) is not None:
                vars(module)["num_features"] = len(module.get_parameter("weight"))
        if was_lazy:  # a lazy layer may reset itself on its first call, so get that over with and load again
            with autocast(checkpoint["settings"]["precision"], world.device):
                call(model, to_device(split.fetch([0, 0]), world.device))
            load_weights(model, checkpoint)
    return model


def score_splits(task: Task, config: Config, options: Any, checkpoint: dict[str, Any], world: World) -> None:
    data, spec = load_data(task, options, config.seed, world)
    if repr(spec) != repr(checkpoint["spec"]):
        world.say("This data's spec is not the checkpoint's. Scores hold only if labels are numbered in the same way.")
    splits, _ = make_splits(task, options, data, config, world, known=checkpoint["schema"])
    loaders = [Loader(name, splits[name], config, world) for name in ("val", "test") if name in splits]
    if not loaders:
        raise UserError("The task has no 'val' or 'test' split to score.")
    model = restore_model(task, options, checkpoint, task.step, splits[loaders[0].name], world)
    scores: dict[str, float] = {}
    for loader in loaders:
        scores |= evaluate(model, task, loader, config) or {}
    world.say(json.dumps(scores))


def predict_parts(
    task: Task, config: Config, options: Any, checkpoint: dict[str, Any], world: World
) -> list[dict[str, Any]]:
    """On rank 0, the columns of each micro-batch, in input order."""
    if not (task.load_inputs and task.predict):
        raise UserError("To predict, the task needs load_inputs(options, spec) and predict(model, batch).")
    with world.watchdog.patience("loading inputs"):
        reseed(config.seed, "data")
        inputs = task.load_inputs(options, checkpoint["spec"])
    check_dataset("input", inputs)
    splits, schema = make_splits(task, options, {"predict": inputs}, config, world, known=checkpoint["schema"])
    if checkpoint["schema"] and (unknown := [key for key in schema if key not in checkpoint["schema"]]):
        raise UserError(f"The model has never seen the types {unknown}. Drop them from the inputs, or train with them.")
    loader = Loader("predict", splits["predict"], config, world)
    model = restore_model(task, options, checkpoint, task.predict, splits["predict"], world)
    mine = {
        micro.number: columns_of(result, micro.size) for micro, result in run_split(model, task.predict, loader, config)
    }
    shares = world.gather(json.dumps(list(mine.items()), default=str))
    with world.watchdog.patience("joining the predictions"):
        parts = sorted((item for share in shares for item in json.loads(share)), key=lambda item: item[0])
        return [columns for _, columns in parts]


def columns_of(result: Any, size: int) -> dict[str, list[Any]]:
    columns = result if isinstance(result, dict) else {"prediction": result}
    columns = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in columns.items()}
    for name, values in columns.items():
        if not isinstance(values, list | tuple) or len(values) != size:
            raise UserError(f"predict must return one '{name}' for each of the {size} inputs, as a tensor or list.")
    return columns


def cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, so such text gets a leading apostrophe."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        with suppress(ValueError):
            if value[-1].isdigit() and float(value) is not None:
                return value  # a number, such as the label -1
        return "'" + value
    return value


def write_csv(path: Path, parts: list[dict[str, list[Any]]]) -> int:
    names, rows = list(dict.fromkeys(name for part in parts for name in part)), 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, names))
        for part in parts:
            columns = [part.get(name, []) for name in names]
            writer.writerows(zip_longest(*(c if {*map(type, c)} <= {int, float} else map(cell, c) for c in columns)))
            rows += max(map(len, columns))
    return rows


if __name__ == "__main__":
    main()
