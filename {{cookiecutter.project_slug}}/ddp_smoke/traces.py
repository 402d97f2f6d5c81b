"""A trace: everything on the way from samples to scores, small enough to keep and to compare."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 1e-5
Trace = dict[tuple[int, int, str], Any]  # (step, stage, what) -> value, so that sorting puts causes before effects


class Stage(IntEnum):
    WEIGHTS = 0  # as the step finds them
    SAMPLES = 1
    BATCH = 2
    LOSS = 3
    GRADIENT = 4
    SCORE = 5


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
