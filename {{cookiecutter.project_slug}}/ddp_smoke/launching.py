"""Running the project's train.py as a program, on a probe: in this process, or on two ranks under the observer."""

from __future__ import annotations

import gc
import io
import json
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_extras import sizes
from ddp_smoke import Failure, NotChecked
from ddp_smoke.observer.command import observe
from ddp_smoke.observer.findings import Finding
from ddp_smoke.probes import Probe, Tracer
from ddp_smoke.settings import PROJECT, as_flags, made_small, read_task
from ddp_smoke.traces import Stage
from ddp_smoke.wrapping import SlicedTask
from train import distributed

RANK_FOLDER = "SMOKE_FOLDER"  # set in the two ranks' environment
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --".split()
AnyProbe = TypeVar("AnyProbe", bound=Probe)


def run_program(name: str, argv: list[str]) -> str:
    """As `python NAME ARGV` would, without the seconds that importing torch again takes. Return what it prints."""
    output, errors = io.StringIO(), io.StringIO()
    shown_errors = sys.stderr if RANK_FOLDER in os.environ else errors  # a rank that fails ends at once
    try:
        with patch.object(sys, "argv", [name, *argv]), redirect_stdout(output), redirect_stderr(shown_errors):
            runpy.run_path(str(PROJECT / name), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            text = ending.code if isinstance(ending.code, str) else errors.getvalue()
            raise Failure(text.strip().removeprefix("error: ")) from None
    return output.getvalue()


class Lab:
    """The settings, the runs that the checks share, and what those found on the way."""

    def __init__(self, folder: Path, argv: list[str]) -> None:
        self.folder, self.has_edited_gradient = folder, "--edited-gradient" in argv
        self.argv = [word for word in argv if word != "--edited-gradient"]
        self.task, self.real = read_task(self.argv)
        self.small = made_small(self.real)
        self.rows: dict[str, list[int]] = {}  # of each split's slice, once a run has picked them
        self.notes: set[str] = set()
        self.observed: list[Finding] = []  # by the observer, and not yet printed
        self.one: Tracer | None = None  # once one process has trained

    def probe(self, kind: type[AnyProbe], **changes: Any) -> AnyProbe:
        probe = SlicedTask.current = kind(self.argv, replace(self.small, **changes), self.rows)
        return probe

    def train(self, name: str, probe: Probe) -> None:
        flags = [*self.argv, *as_flags(probe.small, self.real), f"--out-dir={self.folder / name}"]
        before, after = probe.before_update, probe.after_update
        with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
            run_program("train.py", flags)
        self.notes |= probe.notes
        probe.names = {}  # they hold the model
        gc.collect()

    def traced(self, name: str, **changes: Any) -> Tracer:
        tracer = self.probe(Tracer, **changes)
        self.train(name, tracer)
        for row in self.log(name) if os.environ.get("RANK", "0") == "0" else []:
            for score in (key for key in row if key.startswith("val") and isinstance(row[key], float)):
                tracer.note(row["step"], Stage.SCORE, f"the score {score}", torch.tensor(row[score]))
        return tracer

    def log(self, name: str) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines()))

    def trained(self) -> Tracer:
        if self.one is None:
            raise NotChecked("one process does not train")
        return self.one

    @contextmanager
    def opened(self) -> Iterator[Tracer]:
        """For calling the task's step directly, on the model that one process trained: zeros could hide a fault."""
        tracer = self.trained()
        if "train" not in tracer.first_batches:
            raise NotChecked("the loop does not call the task's step")
        with redirect_stdout(io.StringIO()), distributed("cpu"):  # step may use a collective
            tracer.tell(replace(tracer.now, step=tracer.now.total_steps - 1))
            yield tracer

    def launch_two_ranks(self) -> None:
        # The ranks must not read samples to pick a slice: their loader workers would share the files that this opens.
        changes = {name: getattr(self.small, name) for name in ("deterministic", "batch_size", "micro_batch_size")}
        (self.folder / "plan.json").write_text(json.dumps([self.rows, changes]))
        with patch.dict(os.environ, {RANK_FOLDER: str(self.folder), "OMP_NUM_THREADS": "1"}):
            for name in ("PYTHONHASHSEED", "CUDA_VISIBLE_DEVICES"):  # let set orders differ, and show the pretend GPUs
                os.environ.pop(name, None)
            command = [sys.executable, "-B", *TORCHRUN, str(PROJECT / "smoke.py"), *self.argv]
            self.observed = observe(command, gpus=2, folder=self.folder, shortens=False).findings


def run_as_rank(folder: Path, argv: list[str]) -> None:
    sizes.ACCELERATOR_PASS_COST = sizes.CPU_PASS_COST  # so that batches are split as one process on the CPU splits them
    lab = Lab(folder, argv)
    lab.rows, changes = json.loads((folder / "plan.json").read_text())
    tracer = lab.traced("two", **changes, workers=min(lab.real.workers, 2), device="auto")
    torch.save(tracer.trace, folder / f"two-{os.environ['RANK']}.pt")
