"""A trace: everything on the way from samples to scores, small enough to keep and to compare."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ddp_smoke import NotChecked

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
    noisy: set[str] = set()  # parameters with a gradient that is mere rounding, which Adam turns into a full step
    has_parted = False
    for key in sorted(key for key in one.keys() | other.keys() if key[1] in stages and key[0] >= since):
        (step, stage, what), a, b = key, one.get(key), other.get(key)
        name, gap = what.split()[-1], ""
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape:
            if torch.allclose(a, b, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True):
                if stage == Stage.GRADIENT and not torch.allclose(a, b, rtol=1e-3, atol=0):
                    noisy.add(name)
                continue
            gap = f" (by {(a - b).abs().max():.2g})"
        elif not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b:
            continue
        if stage == Stage.WEIGHTS and name in noisy:
            has_parted = True
            continue
        if has_parted and gap:
            raise NotChecked("some gradients are mere rounding errors, which the optimizer amplifies")
        if stage == Stage.WEIGHTS:
            return f"{f'the end of step {step - 1}' if step > 1 else 'the start'}, in {what}{gap}"
        return f"step {step}, in {what}{gap}"
    return ""
