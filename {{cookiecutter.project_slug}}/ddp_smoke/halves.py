"""A batch must give what its halves give. Otherwise the result depends on how it is cut, and so on the ranks."""

from __future__ import annotations

import math
import random
import sys
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddp_extras.gathering import JoinedOutputs, tensors_in
from ddp_smoke import Failure, NotChecked
from ddp_smoke.draws import SteadyDraws
from ddp_smoke.launching import Lab
from ddp_smoke.probes import Tracer
from ddp_smoke.slices import spread
from ddp_smoke.tensors import copied, has_running_statistics, leaving_no_trace, sketch, summed_loss, task_line
from train import seed_everything

ALIKE = 1e-3  # the share by which float32 sums may differ
LOSS = "the summed loss"
Piece = list[int]  # places among a Cutter's samples


def next_random_numbers() -> tuple[float, Any]:
    """They show whether anything has used Python's or NumPy's generator."""
    numpy = sys.modules.get("numpy")
    return random.random(), numpy and numpy.random.random()


class Cutter:
    """Computes some samples of a split in one piece or in several, with BatchNorm and random numbers held still."""

    def __init__(self, tracer: Tracer, name: str) -> None:
        self.tracer, self.model, self.split, self.trains = tracer, tracer.model, tracer.splits[name], name == "train"
        count, rows = min(tracer.small.batch_size, 8), tracer.rows.get(name) or range(self.split.length or 8)
        self.samples = list(self.split.some_samples(count, tracer.rows.get(name)))
        self.numbers = [rows[place] for place in spread(len(rows), count)]
        self.known = [*self.samples, *tracer.splits["train"].some_samples(200, tracer.rows.get("train"))]
        self.whole = list(range(len(self.samples)))
        middle = len(self.whole) // 2 if tracer.small.drop_last else math.ceil(len(self.whole) / 3)
        self.halves = [self.whole[:middle], self.whole[middle:]]
        self.may_mix = False  # step drew a permutation or the like, as mixup does
        self.collate_draws = False

    def outputs(self, piece: Piece, seed: int) -> dict[str, Any]:
        """In training, with a backward pass, where activation checkpointing draws its random numbers again."""
        context = replace(self.tracer.context, split=self.split.name, samples=[self.numbers[n] for n in piece])
        seed_everything(seed)
        untouched = next_random_numbers()
        seed_everything(seed)
        with SteadyDraws() as collating:
            batch = self.split.batch_of([copied(self.samples[n]) for n in piece], self.known)
        with SteadyDraws() as computing:
            outputs = self.tracer.task.step(self.model, batch, context=context)
            if not self.tracer.task.batch_loss and (loss := summed_loss(outputs)) and loss[0].requires_grad:
                loss[0].backward()
        self.collate_draws |= bool(collating.seen)
        self.may_mix |= computing.may_mix or next_random_numbers() != untouched
        return outputs

    @torch.no_grad()
    def result(self, pieces: list[Piece], seed: int = 0) -> dict[str, Tensor]:
        """What must not depend on the pieces."""
        kept, found = [], {}
        self.model.zero_grad()
        for piece in pieces:
            with leaving_no_trace(self.model), ExitStack() as hooks, torch.set_grad_enabled(self.trains):
                self.set_modes(hooks)
                kept.append(self.outputs(piece, seed))
        if self.tracer.task.batch_loss:
            joined = {name: x for name, x in JoinedOutputs(kept).items() if isinstance(x, Tensor)}
            return {f"the output {name}": x.double() for name, x in joined.items() if len(x) > len(pieces)}
        if losses := list(filter(None, map(summed_loss, kept))):
            found[LOSS], found["the number of items"] = torch.tensor(losses, dtype=torch.float64).sum(0)
        if gradients := [sketch(p.grad) for p in self.model.parameters() if p.grad is not None and p.grad.any()]:
            found["the gradient"] = torch.cat(gradients)
        return found

    def set_modes(self, hooks: ExitStack) -> None:
        if not self.trains:
            self.model.eval()
        for module in filter(has_running_statistics, self.model.modules()):
            module.training = False
            is_batch_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
            if is_batch_norm and module.running_mean is None:  # it uses the batch in any mode
                hooks.enter_context(module.register_forward_hook(lambda module, inputs, output: inputs[0]))

    def difference(self) -> str:
        """Between the samples in one piece and in two."""
        whole = self.result([self.whole])
        found = first_gap(whole, self.result(self.halves))
        if found and self.tracer.has_half_precision:
            raise NotChecked(f"the model computes in half precision, whose rounding may explain that {found}")
        if found and (self.collate_draws or first_gap(whole, self.result([self.whole], seed=1))):
            raise NotChecked("the task's random numbers could not be held still, so halves differ anyway")
        if found and self.may_mix and not self.compares_all_pairs():
            raise NotChecked("training treats samples by their place in a micro-batch, as mixup does")
        return found

    def compares_all_pairs(self) -> bool:
        """Whether replacing one sample changes what replacing another does. In mixup, each has only one partner."""

        def loss(*replaced: int) -> float:
            return float(self.result([[-1 if n in replaced else n for n in self.whole]]).get(LOSS, 0))

        whole, singles = loss(), [loss(n) for n in range(4)]
        gaps = [abs(whole - singles[a] - singles[b] + loss(a, b)) for a, b in combinations(range(4), 2)]
        return len(self.whole) > 4 and sum(gap > 1e-5 * abs(whole) for gap in gaps) > 4

    def meeting_line(self) -> str:
        """The first line that makes a table of all pairs of samples, or reduces over the samples."""
        pieces, logs = (self.whole, self.halves[1]), (ShapeLog(), ShapeLog())
        for piece, log in zip(pieces, logs, strict=True):
            with log:
                self.result([piece])
        sizes = len(pieces[0]), len(pieces[1])
        for (line, shapes), (other_line, others) in zip(*(log.calls for log in logs), strict=False):
            if line != other_line:
                break
            pairs = zip(shapes, others, strict=False)
            output, *inputs = (list(zip(*pair, strict=False)).count(sizes) for pair in pairs)  # dimensions of samples
            if output > 1 or (any(inputs) and shapes[0] == others[0] and line):
                return line
        return ""


class ShapeLog(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[torch.Size]]] = []  # the line, and the shapes of the result and the inputs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.requires_grad:
            self.calls.append((task_line(), [tensor.shape for tensor in tensors_in([result, args])]))
        return result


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
        cutter = Cutter(tracer, "train")
        if len(cutter.samples) < 2 or cutter.split.is_whole:
            raise NotChecked("a batch is never split")
        try:
            found = cutter.difference()
        except NotChecked:
            if cutter.may_mix:
                lab.notes.add("training mixes samples or draws negatives at random, and only within a micro-batch")
            held = next((name for name in tracer.splits if name.startswith("val")), None)
            if not held or not (found := (cutter := Cutter(tracer, held)).difference()):
                raise
        if not found:
            return "a batch gives the loss and gradient that its halves give (BatchNorm and random numbers held still)"
        if lab.real.allow_local:
            raise NotChecked(f"--allow-local accepts that a batch does not give what its halves give ({found})")
        raise Failure(
            f"a batch does not give what its halves give, so the result depends on the ranks: {found}.\n"
            "BatchNorm and dropout were held still. A loss that compares or averages samples belongs in "
            "batch_loss(outputs).\nOtherwise look for padding without a mask, or nodes pooled into the wrong graph. "
            "If it is local by intent, pass --allow-local.",
            cutter.meeting_line(),
        )
