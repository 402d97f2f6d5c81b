"""Predict with a checkpoint, or score it, on one process or many.

    python predict.py runs/NAME/best.pt --data NEW --output predictions.csv     one row per input, in input order
    python predict.py runs/NAME/best.pt --data NEW --output embeddings.pt       tensors of any length; or .npz
    python predict.py runs/NAME/best.pt --score                                 the validation and test scores
    python predict.py runs/NAME/best.pt --score --data NEW                      the score of a whole outside test set

The settings are the checkpoint's. Any flag of train.py overrides them, such as --device or --micro-batch-size.
In your own script, `model, make_batch = predict.load("runs/NAME")` gives the trained model,
and `predict.predictor("runs/NAME")(samples)` gives the columns that this program writes.
"""

from __future__ import annotations

import json
import math
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

import train
from ddp_extras import batch_loss
from ddp_predict.inputs import BatchMaker, check_batch, is_one_graph, open_inputs
from ddp_predict.outputs import as_columns, columns_for, joined_columns, write_predictions
from ddp_predict.trained import CANNOT_PREDICT, Trained, open_run, read_checkpoint, with_its_task
from train import Row, UserError, job, on_rank_zero, say, seed_everything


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
        if own.score == "splits" or train.convert("score", own.score, bool):
            say(json.dumps(score(trained, device, as_in_training=own.score == "splits")))
        else:
            predict_into(train.convert("output", own.output, Path), trained, device)


def load(path: str | Path, **settings: Any) -> tuple[nn.Module, Callable[[Any], Any]]:
    """The trained model, on the CPU and in evaluation mode, and the function that makes its batch from some samples.

    `settings` override the stored ones, as in load("runs/first", task="my_task.py").
    """
    trained = open_run(path, settings)
    return trained.model(), BatchMaker(trained)


def predictor(path: str | Path, **settings: Any) -> Callable[[Any], Row]:
    """A function from any number of samples to the columns of the task's predict, as tensors and lists."""
    trained = open_run(path, settings)
    if not trained.task.predict:
        raise UserError(CANNOT_PREDICT)
    model, maker, size = trained.model(), BatchMaker(trained), trained.config.micro_batch_size or 1

    @torch.no_grad()
    def predict(samples: Any) -> Row:
        inputs, collate = maker.prepare(samples)
        context, parts = trained.context("predict", {"predict": inputs}, model), []
        for start in range(0, len(inputs), size):
            numbers = range(start, min(start + size, len(inputs)))
            batch = maker.batch(inputs, collate, numbers)
            parts.append(as_columns(trained.task.predict(model, batch, context=replace(context, samples=numbers))))
        return joined_columns(parts)

    return predict


# ---- Running the model. Every rank calls these.


def score(trained: Trained, device: torch.device, as_in_training: bool) -> Row:
    task, config, options = trained.task, trained.config, trained.options
    source = getattr(options, "data", None)
    is_stored = json.dumps(source, default=str) == json.dumps(trained.checkpoint["settings"].get("data"))
    is_outside = source is not None and not is_stored and not as_in_training
    if is_outside and (load_test := getattr(task.module, "load_test", None)):
        say(f"Scoring {source} as a test set. If it is the training data in a new place, pass --score splits.")
        seed_everything(config.seed, "data")
        data = {"test": load_test(options, trained.checkpoint["spec"])}
        splits = {"test": open_inputs(trained, "test", data["test"])}
    else:
        if is_outside:
            say(f"Scoring only the splits that load_data makes of {source}. To score all, define load_test.")
        data = train.load_on_every_rank(task.prepare_data, task.load_data, options, config.seed)
        compare_specs(task.describe(data) if task.describe else {}, trained.checkpoint["spec"])
        splits, _ = train.open_splits(task, data, options, config, {"graph_types": trained.graph_types()})
        del splits["train"]
    if not splits:
        raise UserError("The task has no 'val' or 'test' split to score. Return one from load_data.")
    objective = trained.objective(checking(trained, task.step) if is_outside else task.step, device)
    if task.batch_loss:
        objective.batch_loss = batch_loss.WholeBatchLoss(task.batch_loss, objective, seed_everything)
    scores: Row = {}
    for name, split in splits.items():
        job.seconds_left = job.timeout
        scores |= train.evaluate(task, objective, split, config, trained.context(name, data, objective.model))
    return scores


def compare_specs(spec: Any, stored: Any) -> None:
    now, before = (each.get("classes") if isinstance(each, dict) else None for each in (spec, stored))
    if isinstance(now, list) and now != before:
        raise UserError(
            f"This data's classes are {now!s:.200}, and the model's are {before!s:.200}, so their numbers differ. "
            "Score data with the same classes, or pass an outside test set as --data to a task with load_test."
        )
    if repr(spec) != repr(stored):
        say("This data's spec is not the checkpoint's. Scores hold only if labels are numbered in the same way.")


def checking(trained: Trained, function: Any) -> Any:
    def checked(model: nn.Module, batch: Any, context: train.Context) -> Any:
        check_batch(trained, batch)
        return function(model, batch, context=context)

    return checked


@torch.no_grad()
def predict_into(output: Path, trained: Trained, device: torch.device) -> None:
    if job.rank == 0 and output.exists():
        raise UserError(f"{output} exists. Remove it, or pass another --output.")
    if not trained.task.predict:
        raise UserError(CANNOT_PREDICT)
    inputs = trained.inputs()
    split = open_inputs(trained, "predict", inputs)
    objective = trained.objective(checking(trained, trained.task.predict), device)
    context, own = trained.context("predict", {"predict": inputs}, objective.model), []
    job.seconds_left = job.timeout
    for (micro,) in split.evaluation_loader(trained.config):
        if not micro.is_repeat:
            columns, samples = as_columns(objective.outputs(micro, context)), list(micro.samples)
            if is_one_graph(inputs):  # its rows are nodes or links
                samples = list(range(max(len(x) if getattr(x, "ndim", 1) else 1 for x in columns.values())))
            size = len(samples) if is_one_graph(inputs) else micro.size
            own.append((micro.step, micro.number, size, samples, columns_for(output, columns, size)))
    job.seconds_left = math.inf
    parts = sorted(chain(*train.all_gather(own)))
    on_rank_zero(write_predictions, output, parts)
    say(f"Wrote predictions for {sum(part[2] for part in parts)} inputs to {output}")


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(f"error: {train.explain(error)}")
