"""Cutting a global batch into micro-batches. However it is cut, its gradient is the same, so cut it for speed."""

from __future__ import annotations

import heapq
import math
from itertools import pairwise
from typing import Any

# What a forward pass costs beside its samples, in units of size such as tokens. On a GPU a small one is waste.
CPU_PASS_COST, ACCELERATOR_PASS_COST = 150, 4000
Pairs = list[tuple[float, int]]  # sizes and sample numbers


def cut_evenly(samples: Any, most_samples: int) -> list[Any]:
    """Keep the order, and make the parts differ by at most one sample."""
    return in_parts(samples, math.ceil(len(samples) / most_samples))


def in_parts(samples: Any, parts: int) -> list[Any]:
    return [samples[len(samples) * number // parts : len(samples) * (number + 1) // parts] for number in range(parts)]


def cut_in_order(pairs: Pairs, most_samples: int, budget: float, is_padded: bool) -> list[list[int]]:
    """Begin a new part whenever the next sample would not fit."""
    parts: list[list[int]] = [[]]
    total = largest = 0.0
    for size, sample in pairs:
        total, largest = total + size, max(largest, size)
        cost = largest * (len(parts[-1]) + 1) if is_padded else total
        if parts[-1] and (cost > budget or len(parts[-1]) == most_samples):
            parts.append([])
            total = largest = size
        parts[-1].append(sample)
    return parts


def deal_by_size(largest_first: Pairs, most_samples: int, budget: float) -> list[list[int]]:
    """For graphs, which cost the sum of their sizes. Each part gets about the same work, and a mix of sizes."""
    count = len(largest_first)
    least_parts = math.ceil(count / most_samples)  # by default, one a rank. A multiple keeps the ranks even.
    parts = least_parts * max(1, math.ceil(sum(size for size, _ in largest_first) / budget / least_parts))
    quotas = sorted(map(len, in_parts(range(count), parts)))
    while True:
        hands, loads = deal(largest_first, quotas if parts == least_parts else [most_samples] * min(parts, count))
        if all(load <= budget or len(hand) == 1 for hand, load in zip(hands, loads, strict=True)):
            return hands
        parts += least_parts * math.ceil(parts / least_parts / 8)


def deal(largest_first: Pairs, quotas: list[int]) -> tuple[list[list[int]], list[float]]:
    """Give each sample to the part that has the least work so far, of those that have room."""
    hands: list[list[int]] = [[] for _ in quotas]
    loads = [0.0] * len(quotas)
    with_room = [(0.0, 0, number) for number in range(len(quotas))]
    for size, sample in largest_first:
        load, count, number = heapq.heappop(with_room)
        hands[number].append(sample)
        loads[number] = load + size
        if count + 1 < quotas[number]:
            heapq.heappush(with_room, (load + size, count + 1, number))
    return hands, loads


def cut_sorted(largest_first: Pairs, most_samples: int, budget: float, pass_cost: float) -> list[list[int]]:
    """For padded samples, of which a part costs its largest size for each. Sorted parts of equal cost pad least."""
    ordered = [max(size, 1e-9) for size, _ in largest_first]
    least_parts = math.ceil(len(ordered) / most_samples)
    best_cost, best_ends = math.inf, cut_under(ordered, budget, most_samples)
    fewest = least_parts * math.ceil(len(best_ends) / least_parts)
    for parts in range(fewest, min(fewest + 16 * least_parts, len(ordered) + 1), least_parts):
        limit = least_limit(ordered, parts, most_samples, budget)
        cost = parts * (limit + pass_cost)
        if cost < best_cost:
            best_cost, best_ends = cost, cut_under(ordered, limit, most_samples)
        if parts * pass_cost + sum(ordered) > best_cost:  # more parts cannot win
            break
    return [[sample for _, sample in largest_first[start:end]] for start, end in pairwise([0, *best_ends])]


def cut_under(ordered: list[float], limit: float, most_samples: int) -> list[int]:
    """Where the parts end, if none may cost more than the limit. A sample that does so alone gets a part to itself."""
    ends = [0]
    while ends[-1] < len(ordered):
        ends.append(min(len(ordered), ends[-1] + int(max(1, min(most_samples, limit / ordered[ends[-1]])))))
    return ends[1:]


def least_limit(ordered: list[float], parts: int, most_samples: int, budget: float) -> float:
    """The lowest cost of a part with which so many are enough, by bisection."""
    low, high = 0.0, min(budget, ordered[0] * most_samples)
    for _ in range(12):
        middle = (low + high) / 2
        if len(cut_under(ordered, middle, most_samples)) <= parts:
            high = middle
        else:
            low = middle
    return high
