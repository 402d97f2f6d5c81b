"""Predict with a checkpoint, or score it, on one process or many.

    python predict.py runs/NAME/best.pt --data NEW --output predictions.csv     one row per input, in input order
    python predict.py runs/NAME/best.pt --data NEW --output embeddings.pt       tensors of any length; or .npz
    python predict.py runs/NAME/best.pt --score                                 the validation and test scores

The settings are the checkpoint's. Any flag of train.py overrides them, such as --device or --micro-batch-size.
In your own script, `model, make_batch = predict.load("runs/NAME")` gives the trained model.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from engine.base.errors import UserError
from engine.base.seeds import reseed
from engine.batches.loaders import evaluation_loader
from engine.batches.loading import TaskData, load_task_data, make_plain_splits, prepare_graph_splits
from engine.batches.splits import plain_split
from engine.graphs.seam import collate_unsurveyed
from engine.launch.devices import set_arithmetic
from engine.launch.world import World
from engine.model.lazy import settle_lazy_layers
from engine.model.weights import load_weights
from engine.run.checkpoints import Checkpoint, read_file, read_weights, upgraded
from engine.scoring.evaluation import Evaluator, kept_outputs
from engine.settings.reading import settle
from engine.settings.sources import read_flags
from engine.settings.task import Context, Task, load_task
from engine.settings.values import convert
from predictions import columns_for, write_predictions
from train import Config

HERE = Path(__file__).resolve().parent


@dataclass
class Trained:
    """A checkpoint, with its task and settings."""

    checkpoint: Checkpoint
    task: Task
    config: Config
    options: Any

    def model(self) -> nn.Module:
        """Lazy layers take their shapes from the checkpoint, so the new data need not reach them all."""
        reseed(self.config.seed, "model")
        model = self.task.build_model(self.options, self.checkpoint["spec"])
        settle_lazy_layers(model, self.checkpoint)
        load_weights(model, self.checkpoint["model"], self.checkpoint["omitted"])
        return model.eval()

    def inputs(self) -> Any:
        if not self.task.load_inputs:
            raise UserError("To predict, the task needs load_inputs(options, spec) and predict(model, batch).")
        reseed(self.config.seed, "data")
        return self.task.load_inputs(self.options, self.checkpoint["spec"])


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0].startswith("-"):
        raise SystemExit(__doc__)
    with World() as world:
        flags = read_flags(argv[1:])
        only_scores = convert("score", flags.pop("score", False), bool)
        output = convert("output", flags.pop("output", "predictions.csv"), Path)
        world.join(flags.get("device", "auto"), convert("timeout", flags.get("timeout", Config.timeout), float))
        path = checkpoint_file(argv[0])
        trained = with_its_task(read_weights(path, world), path, flags)
        world.say(f"Using {path} with {trained.config.task or 'the built-in demo'}")
        set_arithmetic(trained.config, world.device, world.cleanup)
        if only_scores:
            world.say(json.dumps(score_splits(trained, world)))
        else:
            predict_into(output, trained, world)


def load(path: str | Path, **flags: Any) -> tuple[nn.Module, Callable[[list[Any]], Any]]:
    """The trained model, on the CPU and in evaluation mode, and the function that makes its batch from some samples.

    `flags` override the stored settings, as in load("runs/first", task="my_task.py").
    """
    path = checkpoint_file(path)
    trained = with_its_task(upgraded(read_file(path), path), path, flags)
    task = trained.task

    @cache
    def tasks_collate() -> Any:
        if task.load_inputs and task.build_collate:
            return task.build_collate(trained.options, {"predict": trained.inputs()}, "predict")
        return (
            task.build_collate(trained.options, task.load_data(trained.options), "val") if task.build_collate else None
        )

    def make_batch(samples: list[Any]) -> Any:
        collate = tasks_collate()
        return collate(list(samples)) if collate else collate_unsurveyed(list(samples), trained.checkpoint["schemas"])

    return trained.model(), make_batch


def checkpoint_file(given: str | Path) -> Path:
    return Path(given, "best.pt") if Path(given).is_dir() else Path(given)


def with_its_task(checkpoint: Checkpoint, path: Path, flags: dict[str, Any]) -> Trained:
    stored = checkpoint["settings"]
    if not stored:
        raise UserError(f"{path} holds weights alone. Give a checkpoint of train.py, which has the settings too.")
    task_file = convert("task", flags["task"], Path | None) if "task" in flags else own_task_file(stored["task"], path)
    task = load_task(task_file)
    try:
        config, options = settle(Config, task, stored | {"workers": 0}, flags | {"task": task_file})
    except UserError as error:
        raise UserError(f"{error}\nThe settings are those of {path}. Was it trained with {task_file}?") from None
    progress = checkpoint["progress"]
    epoch = max(0, progress["epoch"] - (progress["step_in_epoch"] == 0))
    lengths = progress["step"], epoch, checkpoint["total_steps"]
    task.context = Context("predict", *lengths, options=options, spec=checkpoint["spec"], out_dir=path.parent)
    return Trained(checkpoint, task, config, options)


def own_task_file(stored: str | None, path: Path) -> Path | None:
    """A checkpoint may be anyone's, so it can choose only among this project's own tasks: here, or in tasks/."""
    if stored is None:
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


def score_splits(trained: Trained, world: World) -> dict[str, Any]:
    task, config, checkpoint = trained.task, trained.config, trained.checkpoint
    data = load_task_data(task, trained.options, config, world, known=checkpoint["schemas"], scans={})
    if repr(data.spec) != repr(checkpoint["spec"]):
        world.say("This data's spec is not the checkpoint's. Scores hold only if labels are numbered in the same way.")
    splits = [data.splits[name] for name in ("val", "test") if name in data.splits]
    if not splits:
        raise UserError("The task has no 'val' or 'test' split to score.")
    with world.watchdog.patience("building the model"):
        model = trained.model().to(world.device)
    evaluator = Evaluator(task, config, world, data.given)
    scores: dict[str, Any] = {}
    for split in splits:
        scores |= evaluator.scores(model, evaluation_loader(split, config, world, bool(task.batch_loss))) or {}
    return scores


def predict_into(output: Path, trained: Trained, world: World) -> None:
    task, config, known = trained.task, trained.config, trained.checkpoint["schemas"]
    if world.rank == 0 and output.exists():
        raise UserError(f"{output} exists. Remove it, or pass another --output.")
    if not task.predict:
        raise UserError("To predict, the task needs load_inputs(options, spec) and predict(model, batch).")
    with world.watchdog.patience("loading inputs"):
        data = TaskData({"predict": trained.inputs()})
        if plain_split("input", data.given["predict"], None).has_lanes:
            raise UserError("Lanes have no order for the predictions to keep. Return a dataset or an IterableDataset.")
        make_plain_splits(data, task, trained.options, config)
    prepare_graph_splits(data, config, world, known, scans={})
    unknown = [key for place in known for key in data.schemas.get(place, {}) if key not in known[place]]
    if unknown:
        raise UserError(f"The model has never seen the types {unknown}. Drop them from the inputs, or train with them.")
    with world.watchdog.patience("building the model"):
        model = trained.model().to(world.device)
    loader = evaluation_loader(data.splits["predict"], config, world)
    own = [
        tuple(kept_outputs(micro, columns_for(output, result, micro.size)))
        for micro, result in Evaluator(task, config, world).outputs(model, task.predict, loader)
    ]
    shares = world.gather(own)
    if world.rank == 0:
        with world.watchdog.patience(f"writing {output}"):
            rows = write_predictions(output, [part for share in shares for part in share])
        world.say(f"Wrote predictions for {rows} inputs to {output}")


if __name__ == "__main__":
    main()
