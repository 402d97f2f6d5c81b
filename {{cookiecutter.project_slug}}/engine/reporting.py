"""Reporting, on rank 0: a bar on a terminal, plain lines elsewhere, and TensorBoard if it is installed."""

from __future__ import annotations

import importlib.util
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from engine.batches import Loader
from engine.progress import Plan, Progress, add_sums
from engine.world import World


class Reporter:
    def __init__(self, folder: Path, plan: Plan, progress: Progress, loader: Loader, world: World) -> None:
        self.folder, self.plan, self.progress, self.loader, self.world = folder, plan, progress, loader, world
        hidden = True if world.rank else None  # None lets tqdm hide the bar when there is no terminal
        self.bar = tqdm(total=plan.total_steps, initial=progress.step, unit="step", disable=hidden, leave=False)
        world.cleanup.callback(self.bar.close)
        self.board: Any = None
        self.clock = self.last_line = time.perf_counter()

    def step(self, loss: float, rate: float) -> None:
        if self.world.rank:
            return
        sampler, step, now = self.loader.sampler, self.progress.step, time.perf_counter()
        samples = min(sampler.batch_size, sampler.length - (step - 1) % sampler.epoch_steps * sampler.batch_size)
        speed, wait = [samples, now - self.clock], [self.loader.waited, now - self.clock]
        add_sums(self.progress.sums, {"time/samples_per_second": speed, "time/data_wait": wait})
        self.clock, self.loader.waited = now, 0.0
        if not self.bar.disable:
            self.bar.set_postfix_str(f"loss {loss:.4g}, lr {rate:.3g}", refresh=False)
            self.bar.update()
        elif now > self.last_line + 60:
            self.last_line = now
            self.world.say(f"step {step}/{self.plan.total_steps}  loss {loss:.4g}  lr {rate:.3g}")

    def row(self, row: dict[str, Any]) -> None:
        self.world.say("  ".join(f"{name} {value:.{4 if '/' in name else 9}g}" for name, value in row.items()))
        if self.world.rank == 0 and (self.board or importlib.util.find_spec("tensorboard")):
            with self.world.watchdog.patience("writing to TensorBoard"):
                self.plot(row)
        self.clock = self.last_line = time.perf_counter()

    def plot(self, row: dict[str, Any]) -> None:
        rows = [row]
        if self.board is None:  # write the whole history anew, so that a resumed run doubles no point
            from torch.utils.tensorboard import SummaryWriter

            for old in (self.folder / "tensorboard").glob("events.out.tfevents.*"):
                old.unlink()
            self.board = self.world.cleanup.enter_context(SummaryWriter(self.folder / "tensorboard", purge_step=0))
            rows = [*(earlier for earlier in self.progress.rows if earlier is not row), row]
        for each in rows:
            for name in (name for name in each if "/" in name):
                self.board.add_scalar(name, each[name], each["step"])
        self.board.flush()
