"""Saving: at the recipe's wish, and after a failure, when the last good state is rescued."""

from __future__ import annotations

import threading
from dataclasses import asdict
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.base.errors import UserError, listed
from engine.base.walk import map_leaves
from engine.launch.messages import reloaded
from engine.launch.watchdog import wait_until
from engine.launch.world import World
from engine.model.optimizers import evaluation_weights
from engine.model.weights import checksums, untouched_checksums
from engine.run.checkpoints import CHECKPOINT_FORMAT, Checkpoint
from engine.run.folder import RunFolder
from engine.run.logbook import Logbook
from engine.run.progress import Progress
from engine.run.state import Flags, RunState


class SafePoint(NamedTuple):
    """What a forward pass or an evaluation changes. With it, the state can be saved while they go on."""

    flags: Flags
    buffers: dict[str, Tensor]


class Saver:
    """Only rank 0 writes, and it needs nothing from the others."""

    def __init__(
        self, state: RunState, progress: Progress, folder: RunFolder, constants: Checkpoint, world: World
    ) -> None:
        self.state, self.progress, self.folder, self.world = state, progress, folder, world
        self.constants = constants  # what every checkpoint of this launch holds
        self.as_built: dict[str, Tensor] = {}  # the checksums of frozen weights that need not be saved
        self.logbook = Logbook(folder, progress, world) if world.rank == 0 else None
        self.saved_step = progress.step
        self.is_checked = False
        self.safe_point: SafePoint | None = None
        self.lock = threading.RLock()  # a rescue runs beside the main thread, which must not update meanwhile

    def enter_safe_point(self) -> SafePoint:
        self.safe_point = SafePoint(self.state.flags(), self.state.small_buffers.snapshot())
        return self.safe_point

    def leave_safe_point(self) -> None:
        with self.lock:
            self.safe_point = None

    def checkpoint(self, point: SafePoint) -> Checkpoint:
        parts = self.state.dump(point.flags, point.buffers, untouched_checksums(self.state.model, self.as_built))
        return {"format": CHECKPOINT_FORMAT, **parts, "progress": asdict(self.progress), **self.constants}

    def check_loadable(self) -> None:
        """Loading runs no code, so it takes only tensors and plain values."""
        for name, part in self.state.parts.items():
            outline = map_leaves(lambda leaf: None if isinstance(leaf, Tensor) else leaf, part.state_dict())
            reloaded(outline, f"the {name}'s state")

    def save(self, best: bool) -> None:
        if self.world.rank:
            return
        with (
            self.lock,
            self.world.watchdog.patience("saving"),
            evaluation_weights(list(self.state.optimizers.values())),
        ):
            self.write(self.safe_point or SafePoint(self.state.flags(), {}), best)
            self.write_log()

    def write(self, point: SafePoint, best: bool) -> None:
        if not self.is_checked:  # an optimizer has its state only after a step
            self.check_loadable()
            self.is_checked = True
        trained: dict[str, Tensor] = dict(compress(self.state.parameters.items(), point.flags.trains))
        is_broken = checksums(trained).isfinite().all(1).logical_not().tolist()
        if broken := list(compress(trained, is_broken)):
            raise UserError(
                f"After step {self.progress.step}, {listed(broken)} is not finite. No checkpoint has seen it. "
                "Try a lower --lr, with --accept-changes if the run resumes."
            )
        self.folder.save(self.checkpoint(point), best)
        self.saved_step = self.progress.step

    def write_log(self, test_row: dict[str, Any] | None = None) -> None:
        if self.logbook and self.folder.was_taken_away():
            self.world.watchdog.stop = True  # saving will find the state another place
        elif self.logbook:
            self.logbook.write(test_row)

    def rescue(self) -> str:
        """Runs in a thread of its own, after any rank has failed."""
        self.folder.wait()
        wait_until(lambda: self.safe_point is not None or self.saved_step == self.progress.step, seconds=1)
        with self.lock:
            if self.safe_point and self.progress.step > self.saved_step:
                if self.world.device.type == "cuda":  # the usual stream may be waiting for the rank that failed
                    torch.cuda.set_stream(torch.cuda.Stream(self.world.device))
                self.write(self.safe_point, best=False)
            self.folder.finish()
            if not self.saved_step:
                return ""
            return f"Step {self.saved_step} is saved. To resume, repeat the command with --out-dir {self.folder.path}"
