"""A trace: everything on the way from samples to scores, small enough to keep and to compare."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from engine.batches.fingerprints import digest_leaves

TOLERANCE = 1e-5
Trace = dict[tuple[int, int, str], Any]  # (step, stage, what) -> value, so that sorting puts causes before effects


class Stage(IntEnum):
    WEIGHTS = 0  # as the step finds them
    SAMPLES = 1
    BATCH = 2
    LOSS = 3
    GRADIENT = 4
    SCORE = 5


def identity(value: Any) -> int:
    """Equal for samples or batches whose tensors, arrays, numbers and text are."""
    return hash(tuple(digest_leaves(value).values()))


def sketch(tensor: Tensor) -> Tensor:
    """Up to 2,000 of a tensor's values, and its mean."""
    flat = tensor.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return torch.cat([flat[:: 1 + len(flat) // 2000].double(), flat.sum().double()[None] / max(1, len(flat))])


def first_difference(one: Trace, other: Trace, stages: list[Stage], since: int = 0) -> str:
    for key in sorted(key for key in one.keys() | other.keys() if key[1] in stages and key[0] >= since):
        step, stage, what = key
        when = f"step {step}"
        if stage == Stage.WEIGHTS:
            when = f"the end of step {step - 1}" if step > 1 else "the start"
        a, b = one.get(key), other.get(key)
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape:
            if not torch.allclose(a, b, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True):
                return f"{when}, in {what} (by {(a - b).abs().max():.2g})"
        elif isinstance(a, Tensor) or isinstance(b, Tensor) or a != b:
            return f"{when}, in {what}"
    return ""
