"""What a task's step returns: check it, add it up, and join it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.base.errors import UserError
from engine.base.walk import map_leaves, to_device

Sums = dict[str, list[float]]  # name -> [total, count]


class Figure(NamedTuple):
    """One micro-batch's part of a mean. Its tensors stay on the device, since each transfer waits for that."""

    name: str
    total: Tensor | float
    items: Tensor | float


def checked_outputs(outputs: Any) -> dict[str, Any]:
    if not isinstance(outputs, Mapping):
        raise UserError('step must return a dict of tensors with a "loss", as in {"loss": losses, "accuracy": hits}.')
    for name, value in outputs.items():
        if not isinstance(value, Tensor | Real) and not (name.startswith("_") and isinstance(value, list | tuple)):
            raise UserError(
                f"step's '{name}' is a {type(value).__name__}. Return a tensor or a number to log, "
                "or hand a list to metrics under a name that starts with _."
            )
    return dict(outputs)


def loss_figure(outputs: dict[str, Any]) -> Figure:
    """The sum of the items' losses, with its graph, and how many items there are."""
    loss, weight = outputs.get("loss"), outputs.get("weight")
    if not isinstance(loss, Tensor):
        raise UserError('step must return a tensor as its "loss", unless the task has batch_loss(outputs).')
    total = loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))
    if loss.dim() == 0:
        count = mean_count(outputs)
        return Figure("loss", total * count if count else torch.zeros_like(total), count)  # a mean of nothing is NaN
    if weight is None:
        return Figure("loss", total, loss.numel())
    if getattr(weight, "shape", None) != loss.shape:
        shape = list(getattr(weight, "shape", []))
        raise UserError(f"step's \"weight\" has shape {shape}; give it the loss's, {list(loss.shape)}.")
    return Figure("loss", total, weight.detach().sum(dtype=torch.float32))


def mean_count(outputs: dict[str, Any]) -> float:
    if "count" not in outputs:
        raise UserError(
            "step returned a scalar loss. A mean per rank weighs items wrongly, so return one loss per item: pass "
            'reduction="none" to the loss function. Or say how many items it averages: {"loss": mean, "count": n}.'
        )
    count = outputs["count"]
    if math.prod(getattr(count, "shape", [])) != 1 or not 0 <= float(count) < math.inf:
        raise UserError('step\'s "count" must be one number from 0: how many items the scalar loss averages.')
    return float(count)


def logged_figures(outputs: dict[str, Any], samples: int) -> list[Figure]:
    """A single number is taken for a mean over the micro-batch's items, or else over its samples."""
    has_count = "count" in outputs and getattr(outputs.get("loss"), "ndim", None) == 0
    items = mean_count(outputs) if has_count else samples
    figures = []
    for name, value in outputs.items():
        if name in ("loss", "weight") or name.startswith("_") or (name == "count" and has_count):
            continue
        if getattr(value, "ndim", 0) > 0:
            figures.append(Figure(name, value.detach().sum(dtype=torch.float32), value.numel()))
        elif items:
            mean = value.detach().float() if isinstance(value, Tensor) else float(value)
            figures.append(Figure(name, mean * items, items))
    return figures


def added_up(figures: list[Figure], names: list[str], device: torch.device) -> Tensor:
    """Each name's total and count, one after the other. Nothing here waits for the device."""
    places = {name: 2 * number for number, name in enumerate(names)}
    numbers, pending, pending_places = [0.0] * (2 * len(names)), [], []
    for name, *values in figures:
        for place, value in enumerate(values, places[name]):
            if isinstance(value, Tensor) and not value.is_cpu:
                pending.append(value.detach())
                pending_places.append(place)
            else:
                numbers[place] += value.item() if isinstance(value, Tensor) else value
    dtype = torch.float32 if device.type == "mps" else torch.float64
    vector = to_device(torch.tensor(numbers, dtype=dtype), device)
    if pending:
        vector.index_add_(0, to_device(torch.tensor(pending_places), device), torch.stack(pending).to(dtype))
    return vector


def as_sums(names: list[str], numbers: list[float]) -> Sums:
    return {name: numbers[2 * place : 2 * place + 2] for place, name in enumerate(names)}


def read_sums(figures: list[Figure], device: torch.device) -> Sums:
    names = list(dict.fromkeys(figure.name for figure in figures))
    return as_sums(names, added_up(figures, names, device).tolist())


def add_sums(sums: Sums, more: Sums, prefix: str = "") -> None:
    for name, (total, count) in more.items():
        pair = sums.setdefault(prefix + name, [0.0, 0.0])
        pair[0] += total
        pair[1] += count


def means(sums: Sums) -> dict[str, float]:
    return {name: total / count if count else math.nan for name, (total, count) in sorted(sums.items())}


def host_copy(value: Any) -> Any:
    """A copy even on the CPU: a tensor from a loader worker holds an open file, and one with a graph holds that."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True)
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf  # from NumPy

    return map_leaves(copied, value)


class JoinedOutputs(dict[str, Any]):
    """The outputs of many micro-batches, joined along the first dimension. What cannot be is refused if asked for."""

    def __init__(self, parts: list[dict[str, Any]]) -> None:
        super().__init__()
        self.refusals: dict[str, str] = {}
        self.scalars: set[str] = set()  # these have one entry a micro-batch, in no order that matters
        for name in dict.fromkeys(name for part in parts for name in part):
            self.join(name, [part[name] for part in parts if name in part])

    def join(self, name: str, values: list[Any]) -> None:
        if isinstance(values[0], list | tuple):
            self[name] = [item for value in values for item in value]
            return
        if getattr(values[0], "ndim", 0) == 0:
            self.scalars.add(name)
        tensors = [torch.atleast_1d(torch.as_tensor(value)) for value in values]
        if len({tensor.shape[1:] for tensor in tensors}) > 1:
            self.refusals[name] = (
                f"step's '{name}' has another width in each micro-batch, so its shape would depend on the ranks. "
                "Reduce it to one row a sample, keep only the real items (values[mask]), or return a list of rows."
            )
            return
        joined = torch.cat(tensors)
        self[name] = joined.float() if joined.dtype in (torch.bfloat16, torch.float16) else joined

    def unsort(self, samples: list[int]) -> None:
        """Put rows that are those of these samples back into the split's order."""
        order = torch.tensor(samples).argsort()
        for name, rows in [item for item in self.items() if item[0] not in self.scalars]:
            if len(rows) == len(samples):
                self[name] = rows[order] if isinstance(rows, Tensor) else [rows[place] for place in order.tolist()]
                continue
            del self[name]
            self.refusals[name] = (
                f"With sample_sizes, samples are computed out of order, and '{name}' cannot be put back: it has not "
                "one entry a sample. Return a list with one for each, or let sample_sizes return None for this split."
            )

    def __missing__(self, name: str) -> Any:
        if name in self.refusals:
            raise UserError(self.refusals[name])
        raise KeyError(name)


def checked_batch_loss(result: Any) -> dict[str, Any]:
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    are_scalars = all(isinstance(term, Real) or getattr(term, "ndim", 1) == 0 for term in terms.values())
    if not are_scalars or not isinstance(terms.get("loss"), Tensor):
        raise UserError('batch_loss must return a scalar tensor, or a dict of scalars with a "loss". Take the mean.')
    return terms


def batch_figures(terms: dict[str, Any], samples: int) -> list[Figure]:
    """batch_loss's terms, each of which stands for this many samples."""
    return [Figure(name, torch.as_tensor(term).detach().float() * samples, samples) for name, term in terms.items()]


def non_finite_samples(loss: Tensor, samples: Sequence[int]) -> list[int]:
    """Those whose loss is not finite or, if that cannot be told, all."""
    if loss.dim() == 0 or len(loss) != len(samples) or loss.isfinite().all():
        return list(samples)
    return list(compress(samples, loss.isfinite().logical_not().reshape(len(loss), -1).any(1).tolist()))
