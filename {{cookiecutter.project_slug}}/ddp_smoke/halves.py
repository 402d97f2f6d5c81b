"""A batch must give what its halves give. Otherwise the result depends on how it is cut, and so on the ranks."""

from __future__ import annotations

import copy
import math
import random
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ddp_smoke import Failure, NotChecked
from ddp_smoke.launching import Lab
from ddp_smoke.private import BatchNorm, SteadyDraws
from ddp_smoke.probes import Tracer
from ddp_smoke.tensors import (
    has_running_statistics,
    joined,
    leaving_no_trace,
    named_leaves,
    reseed,
    sketch,
    summed_loss,
)

ALIKE = 1e-3  # the share by which float32 sums may differ


def next_random_numbers() -> tuple[float, Any]:
    """They show whether anything has used Python's or NumPy's generator."""
    numpy = sys.modules.get("numpy")
    return random.random(), numpy and numpy.random.random()


class Cutter:
    """Computes some samples of a split in one piece or in several, with BatchNorm and random draws held still."""

    def __init__(self, tracer: Tracer, split: str) -> None:
        self.tracer, self.model, self.split, self.training = (
            tracer,
            tracer.model,
            tracer.splits[split],
            split == "train",
        )
        self.samples = list(self.split.some_samples(min(tracer.small.batch_size, 8), tracer.rows[split]))
        self.known = [*self.samples, *tracer.splits["train"].some_samples(200, tracer.rows["train"])]
        tracer.context = replace(tracer.context, split=split)
        self.may_mix = False  # something drew a permutation or the like, as mixup does
        self.collate_draws = False

    def outputs(self, samples: list[Any], seed: int) -> dict[str, Any]:
        reseed(seed)
        untouched = next_random_numbers()
        reseed(seed)
        with SteadyDraws() as collating:
            batch = self.split.batch_of(copy.deepcopy(samples), self.known)
        with SteadyDraws() as computing:
            outputs = self.tracer.call("step", self.model, batch)
        self.collate_draws |= bool(collating.seen)
        self.may_mix |= computing.may_mix or next_random_numbers() != untouched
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
                kept.append({name: x.detach() if isinstance(x, Tensor) else x for name, x in outputs.items()})
                if not self.tracer.has("batch_loss") and (loss := summed_loss(outputs)):
                    total, count = loss[0], torch.tensor(loss[1])
                    found["the summed loss"] = found.get("the summed loss", 0) + total.detach().double()
                    found["the number of items"] = found.get("the number of items", 0) + count.double()
                    if self.training and total.requires_grad:
                        total.backward()
        if gradients := [sketch(p.grad) for p in self.model.parameters() if p.grad is not None and p.grad.any()]:
            found["the gradient"] = torch.cat(gradients)
        if self.tracer.has("batch_loss"):
            leaves = named_leaves(joined(kept), "the output ")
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
        middle = len(self.samples) // 2 if self.tracer.small.drop_last else math.ceil(len(self.samples) / 3)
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
    with lab.opened() as tracer:
        splits, training = tracer.splits, Cutter(tracer, "train")
        if len(training.samples) < 2:
            raise NotChecked("a batch has one sample")
        try:
            found = training.difference()
        except NotChecked:
            if not training.may_mix or "val" not in splits:
                raise
            found = "the draws differ"
        if found and training.may_mix and "val" in splits:
            found = Cutter(tracer, "val").difference()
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
