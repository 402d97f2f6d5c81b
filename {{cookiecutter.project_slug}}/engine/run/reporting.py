"""Reporting, on rank 0: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import time
from typing import Any

from tqdm import tqdm

from engine.launch.world import World
from engine.run.progress import Row, StepResult
from engine.scoring.outputs import Sums


def cell_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return f"{name} {value[:100]!r}"
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"


class Reporter:
    def __init__(self, step: int, total_steps: int, world: World) -> None:
        self.total_steps, self.world = total_steps, world
        hidden = True if world.rank else None  # None lets tqdm hide the bar when there is no terminal
        self.bar = tqdm(total=total_steps, initial=step, unit="step", disable=hidden, leave=False)
        world.cleanup.callback(self.bar.close)
        self.waited = 0.0  # for data, in this step
        self.clock = self.last_line = time.perf_counter()

    def step(self, step: int, result: StepResult, rate: float | None) -> Sums:
        """Show a step, and return its timings."""
        now = time.perf_counter()
        seconds = now - self.clock
        timings = {"samples_per_second": [result.samples, seconds], "data_wait": [self.waited, seconds]}
        self.clock, self.waited = now, 0.0
        if not self.bar.disable:
            self.bar.set_postfix_str(f"loss {result.loss:.4g}, lr {rate or 0:.3g}", refresh=False)
            self.bar.update()
        elif now > self.last_line + 60:
            self.last_line = now
            self.world.say(f"step {step}/{self.total_steps}  loss {result.loss:.4g}  lr {rate or 0:.3g}")
        return timings

    def row(self, row: Row) -> None:
        self.world.say("  ".join(cell_text(name, value) for name, value in row.items()))
        self.restart_clock()

    def restart_clock(self) -> None:
        """Validating and saving do not count against the training speed."""
        self.clock = self.last_line = time.perf_counter()
