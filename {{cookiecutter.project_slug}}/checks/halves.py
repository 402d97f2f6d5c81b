"""A batch must give what its halves give. Otherwise the result depends on how it is cut, and so on the ranks."""

from __future__ import annotations

import copy
import math
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from checks.launching import Lab
from checks.leaks import some_samples
from checks.private import SteadyDraws
from checks.traces import sketch
from checks.verdicts import Failure, NotChecked
from engine.base.private import BatchNorm
from engine.base.seeds import next_draws, reseed
from engine.base.walk import named_leaves
from engine.batches.splits import Split
from engine.model.buffers import has_running_statistics
from engine.model.modes import leaving_no_trace
from engine.run.run import Run
from engine.scoring.outputs import JoinedOutputs, checked_outputs, host_copy, loss_figure

ALIKE = 1e-3  # the share by which float32 sums may differ


class Cutter:
    """Computes some samples of a split in one piece or in several, with BatchNorm and random draws held still."""

    def __init__(self, run: Run, model: nn.Module, split: Split, training: bool) -> None:
        self.run, self.model, self.split, self.training = run, model, split, training
        count = min(run.config.batch_size, 8)
        self.samples = list(islice(some_samples(split, count), count))
        self.may_mix = False  # something drew a permutation or the like, as mixup does
        self.collate_draws = False

    def outputs(self, samples: list[Any], seed: int) -> dict[str, Any]:
        reseed("halves", seed)
        untouched = next_draws()[1:]
        reseed("halves", seed)
        with SteadyDraws() as collating:
            batch = self.split.batch_of(copy.deepcopy(samples))
        with SteadyDraws() as computing:
            outputs = checked_outputs(self.run.task.step(self.model, batch))
        self.collate_draws |= bool(collating.seen)
        self.may_mix |= computing.may_mix or next_draws()[1:] != untouched
        return outputs

    def result(self, pieces: list[list[Any]], seed: int = 0) -> dict[str, Tensor]:
        """What must not depend on the pieces."""
        found: dict[str, Tensor] = {}
        kept = []
        self.model.zero_grad()
        for piece in pieces:
            with leaving_no_trace(self.model), ExitStack() as hooks, torch.set_grad_enabled(self.training):
                self.set_modes(hooks)
                outputs = self.outputs(piece, seed)
                kept.append(host_copy(outputs))
                if "loss" in outputs and not self.run.task.batch_loss:
                    loss = loss_figure(outputs)
                    total, count = torch.as_tensor(loss.total), torch.as_tensor(loss.items)
                    found["the summed loss"] = found.get("the summed loss", 0) + total.detach().double()
                    found["the number of items"] = found.get("the number of items", 0) + count.double()
                    if self.training and total.requires_grad:
                        total.backward()
        if gradients := [sketch(p.grad) for p in self.model.parameters() if p.grad is not None and p.grad.any()]:
            found["the gradient"] = torch.cat(gradients)
        if self.run.task.batch_loss:
            leaves = named_leaves(dict(JoinedOutputs(kept)), "the output ")
            found |= {
                name: leaf.double() for name, leaf in leaves if isinstance(leaf, Tensor) and leaf.shape[0] > len(pieces)
            }
        return found

    def set_modes(self, hooks: ExitStack) -> None:
        if not self.training:
            self.model.eval()
        for module in filter(has_running_statistics, self.model.modules()):
            module.training = False
            if isinstance(module, BatchNorm) and module.running_mean is None:  # it uses the batch in any mode
                hooks.enter_context(module.register_forward_hook(lambda module, inputs, output: inputs[0]))

    def difference(self) -> str:
        """Between the samples in one piece and in two."""
        middle = len(self.samples) // 2 if self.run.config.drop_last else math.ceil(len(self.samples) / 3)
        whole = self.result([self.samples])
        found = first_gap(whole, self.result([self.samples[:middle], self.samples[middle:]]))
        if found and (self.collate_draws or first_gap(whole, self.result([self.samples], seed=1))):
            raise NotChecked("the task's random draws could not be held still, so halves differ anyway")
        return found


def first_gap(whole: dict[str, Tensor], halves: dict[str, Tensor]) -> str:
    for name in (name for name in whole if name in halves):
        one, other = whole[name], halves[name]
        if one.shape != other.shape:
            return f"{name} has the shape {list(one.shape)} in one piece, and {list(other.shape)} in two"
        gap = float((one - other).norm() / one.norm().clamp(min=1e-12))
        if gap > (ALIKE if one.dim() else ALIKE / 10):
            both = f": {float(one):.6g} in one piece, {float(other):.6g} in two" if one.dim() == 0 else ""
            return f"{name} differs by {gap:.2%}{both}"
    return ""


def batch_and_halves(lab: Lab) -> str:
    with lab.opened() as (run, model, _):
        splits = run.data.splits
        training = Cutter(run, model, splits["train"], training=True)
        if len(training.samples) < 2:
            raise NotChecked("a batch has one sample")
        try:
            found = training.difference()
        except NotChecked:
            if not training.may_mix or "val" not in splits:
                raise
            found = "the draws differ"
        if found and training.may_mix and "val" in splits:
            run.task.context = replace(run.task.context, split="val")
            found = Cutter(run, model, splits["val"], training=False).difference()
            if not found:
                lab.notes.add("training mixes samples at random, as mixup does, and only within a micro-batch")
                return "in evaluation, a batch gives what its halves give"
    if found and lab.real.allow_local:
        raise NotChecked(f"--allow-local accepts that a batch does not give what its halves give ({found})")
    if found:
        raise Failure(
            f"a batch does not give what its halves give, so the result depends on the ranks: {found}.\n"
            "BatchNorm and dropout were held still. A loss that compares or averages samples belongs in "
            "batch_loss(outputs).\nOtherwise look for padding without a mask, or nodes pooled into the wrong graph. "
            "If it is local by intent, pass --allow-local."
        )
    return "a batch gives the loss and gradient that its halves give (BatchNorm and random draws held still)"
