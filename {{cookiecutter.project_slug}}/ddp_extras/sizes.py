"""Split a batch into micro-batches by the sizes of its samples. All ways give one gradient, so take a fast one."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from ddp_extras import UserError
from ddp_extras.indices import as_index

# What a forward pass costs beside its samples, in units of size such as tokens. On a GPU a small pass is waste.
CPU_PASS_COST, ACCELERATOR_PASS_COST = 150, 4000
Parts = list[list[int]]  # the samples of each micro-batch


def largest_first(sizes: Tensor, samples: Sequence[int]) -> tuple[list[float], list[int]]:
    index = as_index(samples)
    ordered, places = sizes[index].sort(descending=True, stable=True)
    return ordered.tolist(), index[places].tolist()


def cut_whole(size: int, most: int, samples: Sequence[int]) -> Parts:
    """Into parts of just this size, as a loader does."""
    return [list(samples[start : start + size]) for start in range(0, len(samples), size)]


def cut_in_order(sizes: Tensor, budget: float, is_padded: bool, most: int, samples: Sequence[int]) -> Parts:
    """Begin a new part whenever the next sample would pass the budget, or `most` samples."""
    parts: Parts = [[]]
    total = largest = 0.0
    for size, sample in zip(sizes[as_index(samples)].tolist(), samples, strict=True):
        total, largest = total + size, max(largest, size)
        cost = largest * (len(parts[-1]) + 1) if is_padded else total
        if parts[-1] and (cost > budget or len(parts[-1]) == most):
            parts.append([])
            total = largest = size
        parts[-1].append(sample)
    return parts


def cut_largest_first(sizes: Tensor, budget: float, most: int, samples: Sequence[int]) -> Parts:
    """For evaluating padded samples: neighbours in size need the least padding."""
    return cut_in_order(sizes, budget, True, most, largest_first(sizes, samples)[1])


def cut_balanced(sizes: Tensor, budget: float, most: int, samples: Sequence[int]) -> Parts:
    """For graphs, which cost the sum of their sizes. Each part gets about the same work, and a mix of sizes."""
    ordered, samples = largest_first(sizes, samples)
    least = math.ceil(len(samples) / most)  # by default, one for each rank. A multiple keeps the ranks even.
    count = least * max(1, math.ceil(sum(ordered) / budget / least))
    while True:
        quotas = [(len(samples) + n) // count if count == least else most for n in range(min(count, len(samples)))]
        parts: Parts = [[] for _ in quotas]
        with_room, fits = [(0.0, 0, number) for number in range(len(quotas))], True
        for size, sample in zip(ordered, samples, strict=True):
            load, members, number = heapq.heappop(with_room)  # the part that has the least work so far
            parts[number].append(sample)
            fits &= load + size <= budget or members == 0
            if members + 1 < quotas[number]:
                heapq.heappush(with_room, (load + size, members + 1, number))
        if fits:
            return parts
        count += least * math.ceil(count / least / 8)


def cut_padded(sizes: Tensor, budget: float, most: int, samples: Sequence[int], pass_cost: float) -> Parts:
    """For padded samples, of which a part costs its largest size for each. Sorted parts of equal cost pad least."""
    ordered, samples = largest_first(sizes, samples)
    ordered = [max(size, 1e-9) for size in ordered]

    def ends_under(limit: float) -> list[int]:
        """Where the parts end, if none may cost more than the limit. A sample that does so goes alone."""
        ends = [0]
        while ends[-1] < len(ordered):
            ends.append(min(len(ordered), ends[-1] + int(max(1, min(most, limit / ordered[ends[-1]])))))
        return ends[1:]

    least = math.ceil(len(ordered) / most)
    best_cost, best_ends = math.inf, ends_under(budget)
    fewest = least * math.ceil(len(best_ends) / least)
    for count in range(fewest, min(fewest + 16 * least, len(ordered) + 1), least):
        low, limit = 0.0, min(budget, ordered[0] * most)
        for _ in range(12):  # bisect for the lowest cost of a part with which so many parts are enough
            middle = (low + limit) / 2
            low, limit = (low, middle) if len(ends_under(middle)) <= count else (middle, limit)
        if count * (limit + pass_cost) < best_cost:
            best_cost, best_ends = count * (limit + pass_cost), ends_under(limit)
        if count * pass_cost + sum(ordered) > best_cost:  # more parts cannot win
            break
    return [samples[start:end] for start, end in pairwise([0, *best_ends])]


def metrics_in_order(metrics: Any, splits: dict[str, Any], outputs: dict[str, Any], context: Any) -> Any:
    """Call the task's metrics with outputs in the split's order, though they were computed largest first."""
    split = splits[context.split]
    is_sorted = getattr(split.cut_by_size, "func", None) is cut_largest_first
    return metrics(InOrder(outputs, split.sizes, split.passes) if is_sorted else outputs, context=context)


class InOrder(dict[str, Any]):
    def __init__(self, outputs: dict[str, Any], sizes: Tensor, passes: int) -> None:
        self.outputs, places = outputs, sizes.argsort(descending=True, stable=True).argsort()
        for name, rows in outputs.items():
            if len(rows) == len(places):
                self[name] = rows[places] if isinstance(rows, Tensor) else [rows[place] for place in places.tolist()]
            elif len(rows) == passes:  # step returned a single number
                self[name] = rows

    def __missing__(self, name: str) -> Any:
        raise UserError(
            f"With sample_sizes, samples are computed out of order, and '{name}' cannot be put back: it has "
            f"{len(self.outputs[name])} entries, not one for each sample. Return a list with one for each, or let "
            "sample_sizes return None for this split."
        )
