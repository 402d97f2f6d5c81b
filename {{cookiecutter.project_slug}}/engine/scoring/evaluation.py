"""Evaluation: each sample once, on the plain model, with no collective inside the loop for uneven ranks to hang in."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import nn

from engine.base.errors import UserError
from engine.base.seeds import reseed
from engine.base.walk import to_device
from engine.batches.loaders import Loader
from engine.batches.sampler import MicroBatch
from engine.launch.devices import autocast
from engine.launch.world import World, alone
from engine.model.modes import modes_kept
from engine.scoring.outputs import (
    Figure,
    JoinedOutputs,
    Sums,
    add_sums,
    batch_figures,
    checked_batch_loss,
    checked_outputs,
    host_copy,
    logged_figures,
    loss_figure,
    means,
    non_finite_samples,
    read_sums,
)
from engine.settings.task import Task
from engine.settings.values import Settings

Scores = dict[str, Any]  # numbers, and text from metrics


class KeptOutputs(NamedTuple):
    batch: int
    number: int
    samples: list[int]  # only if they are out of order
    size: int
    outputs: dict[str, Any]


def kept_outputs(micro: MicroBatch, outputs: dict[str, Any]) -> KeptOutputs:
    samples = list(micro.samples) if micro.is_out_of_order else []
    return KeptOutputs(-micro.step, micro.number, samples, micro.size, outputs)


def joined_in_order(kept: list[KeptOutputs]) -> JoinedOutputs:
    kept = sorted(kept, key=lambda part: (part.batch, part.number))
    joined = JoinedOutputs([part.outputs for part in kept])
    if kept[0].samples:
        joined.unsort([sample for part in kept for sample in part.samples])
    return joined


@dataclass
class Evaluator:
    task: Task
    config: Settings
    world: World
    given: Any = None  # what load_data returned
    culprits: list[int] = field(default_factory=list)  # of the latest split: samples whose loss was not finite

    def outputs(self, model: nn.Module, call: Callable[..., Any], loader: Loader) -> Iterator[tuple[MicroBatch, Any]]:
        """What `call` returns for each of this rank's micro-batches, until the split ends or a stop is wished for."""
        name, world, watchdog = loader.split.name, self.world, self.world.watchdog
        watchdog.beat(f"fetching {name} data")
        next_word, samples = time.monotonic() + 60, 0
        for micro in loader.micro_batches():
            if micro.error:
                raise UserError(f"{micro.error} Mend or remove it; a run then resumes with --accept-changes.")
            watchdog.beat(f"evaluating {name} data")
            here = {"split": name, "micro_batch": micro.number, "samples": micro.samples, "is_repeat": False}
            self.task.context = replace(self.task.context, **here)  # type: ignore[arg-type]
            reseed(self.config.seed, "compute", micro.step, micro.number, device=world.device)
            with torch.no_grad(), autocast(self.config.precision, world.device):
                result = call(model, to_device(micro.batch, world.device))
            yield micro, result
            if watchdog.stop:
                break
            samples += micro.size
            if time.monotonic() > next_word:
                world.say(f"Still evaluating: rank 0 has seen {samples} {name} samples.")
                next_word += 60
            watchdog.beat(f"fetching {name} data")

    def scores(self, model: nn.Module, loader: Loader, most_micro_batches: int | None = None) -> Scores | None:
        """A collective. The split's scores, the same on every rank, or None if a rank was asked to stop meanwhile.

        With `most_micro_batches` it is a trial, and None also means that `metrics` failed on so few samples.
        """
        world = self.world
        with modes_kept(model):
            model.eval()
            figures, kept = self.own_share(islice(self.outputs(model, self.task.step, loader), most_micro_batches))
            sums = read_sums(figures, world.device)
            shares = world.gather((sums, [tuple(part) for part in kept], world.watchdog.stop))
            scores = None
            if shares and not any(stopped for *_, stopped in shares):
                try:
                    scores = self.score_shares(model, shares, loader.split.name)
                except Exception:
                    if most_micro_batches is None:
                        raise
        scores = world.share(scores)
        if scores and not math.isfinite(scores.get(f"{loader.split.name}/loss", 0)):
            self.find_culprits(model, loader, most_micro_batches)
        world.watchdog.rest()
        return scores

    def find_culprits(self, model: nn.Module, loader: Loader, most_micro_batches: int | None) -> None:
        """A collective. It goes over the split again: looking at each loss the first time would slow every run."""
        own = []
        with modes_kept(model):
            for micro, outputs in islice(self.outputs(model.eval(), self.task.step, loader), most_micro_batches):
                if "loss" in outputs and not outputs["loss"].isfinite().all():
                    own += non_finite_samples(outputs["loss"].detach(), micro.samples)
        self.culprits = sorted(sample for share in self.world.all_gather(own) for sample in share)

    def own_share(self, results: Iterator[tuple[MicroBatch, Any]]) -> tuple[list[Figure], list[KeptOutputs]]:
        figures, kept = [], []
        for micro, result in results:
            outputs = checked_outputs(result)
            figures += logged_figures(outputs, micro.size)
            if "loss" in outputs and not self.task.batch_loss:
                loss = loss_figure(outputs)
                figures.append(loss._replace(total=torch.as_tensor(loss.total).detach()))
            if self.task.metrics or self.task.batch_loss:
                kept.append(kept_outputs(micro, host_copy(outputs)))
        return figures, kept

    @torch.no_grad()
    def score_shares(self, model: nn.Module, shares: list[Any], name: str) -> Scores:
        """On rank 0."""
        task, device = self.task, self.world.device
        sums: Sums = {}
        for own_sums, *_ in shares:
            add_sums(sums, own_sums)
        kept = sorted((KeptOutputs(*part) for _, parts, _ in shares for part in parts), key=lambda part: part[:2])
        with self.world.watchdog.patience("computing metrics"), alone():
            task.context = replace(task.context, samples=())
            reseed(self.config.seed, "metrics", device=device)
            for _, group in groupby(kept, key=lambda part: part.batch) if task.batch_loss else []:
                add_sums(sums, self.batch_sums(list(group)))
            scores: Scores = means(sums)
            if task.metrics:
                before, task.context = task.context, replace(task.context, model=model, data=self.given)
                scores |= checked_metrics(task.metrics(joined_in_order(kept)))
                task.context = before
        return {f"{name}/{score}": value for score, value in scores.items()}

    def batch_sums(self, parts: list[KeptOutputs]) -> Sums:
        assert self.task.batch_loss
        outputs = JoinedOutputs([to_device(part.outputs, self.world.device) for part in parts])
        terms = checked_batch_loss(self.task.batch_loss(outputs))
        return read_sums(batch_figures(terms, sum(part.size for part in parts)), self.world.device)


def checked_metrics(result: Any) -> Scores:
    try:
        return {name: value if isinstance(value, str) else float(value) for name, value in result.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"metrics must return a dict in which each value is one number or a text ({error}).") from None
