"""Running the project's train.py as a program, on a probe: in this process, or on two ranks under torchrun."""

from __future__ import annotations

import gc
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddp_smoke import Failure, NotChecked
from ddp_smoke.probes import Probe, SettingsProbe, Tracer
from ddp_smoke.settings import PROJECT, SLICED_TASK, SWITCHED_OFF, made_small, read_settings
from ddp_smoke.traces import Stage, Trace
from ddp_smoke.wrapping import SlicedTask
from train import distributed

RANK_FOLDER = "SMOKE_FOLDER"  # set in the two ranks' environment
STOPPED_STATUS = 75  # of a run that was asked to stop, and has saved


def run_program(name: str, argv: list[str]) -> str:
    """As `python NAME ARGV` would, without the seconds that importing torch again takes. Return what it prints."""
    output, errors = io.StringIO(), io.StringIO()
    own_argv, sys.argv = sys.argv, [str(PROJECT / name), *argv]
    try:  # a rank that fails ends at once, so its errors must not be held back
        with redirect_stdout(output), redirect_stderr(sys.stderr if RANK_FOLDER in os.environ else errors):
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (None, 0, STOPPED_STATUS):
            text = ending.code if isinstance(ending.code, str) else errors.getvalue()
            raise Failure(text.strip().removeprefix("error: ")) from None
    finally:
        sys.argv = own_argv
    return output.getvalue()


class Lab:
    """The settings, the runs that the checks share, and their notes."""

    def __init__(self, folder: Path, argv: list[str]) -> None:
        self.folder, self.has_edited_gradient = folder, "--edited-gradient" in argv
        self.argv = [word for word in argv if word != "--edited-gradient"]
        self.real = read_settings(self.argv)
        if RANK_FOLDER not in os.environ:  # train.py judges the real settings, before smoke changes any
            self.run("settings", SettingsProbe(self.real, self.real), [f"--task={SLICED_TASK}"])
        self.small = made_small(self.real)
        self.rows: dict[str, list[int]] = {}  # of each split's slice, once a run has picked them
        self.notes: set[str] = set()
        self.one: Tracer | None = None  # once one process has trained
        self.two_ranks_error = ""

    def run(self, name: str, task: SlicedTask, flags: list[str]) -> None:
        SlicedTask.current = task
        run_program("train.py", [*self.argv, *flags, "--device=cpu", f"--out-dir={self.folder / name}"])

    def train(self, name: str, probe: Probe) -> None:
        with register_optimizer_step_pre_hook(probe.before_update):
            try:
                self.run(name, probe, [*probe.small.flags(), *SWITCHED_OFF])
            finally:
                self.notes |= probe.notes
        probe.names = {}  # they hold the model
        gc.collect()

    def traced(self, name: str, stops: bool = False, **changes: Any) -> Tracer:
        tracer = Tracer(self.real, replace(self.small, **changes), stops)
        tracer.rows = dict(self.rows)
        self.train(name, tracer)
        for row in self.log(name) if os.environ.get("RANK", "0") == "0" else []:
            for score in (key for key in row if key.startswith("val/") and isinstance(row[key], float)):
                tracer.note(row["step"], Stage.SCORE, f"the score {score}", torch.tensor(row[score]))
        return tracer

    def log(self, name: str) -> list[dict[str, Any]]:
        path = self.folder / name / "metrics.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def checkpoint(self, name: str) -> dict[str, Any]:
        return torch.load(self.folder / name / "last.pt", weights_only=True, mmap=True)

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
        plan = {"rows": self.rows, "deterministic": self.small.deterministic}
        (self.folder / "plan.json").write_text(json.dumps(plan))
        env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}  # let set orders differ
        env |= {RANK_FOLDER: str(self.folder), "OMP_NUM_THREADS": "1"}
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --"
        command = [sys.executable, "-B", *launcher.split(), str(PROJECT / "smoke.py"), *self.argv]
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
        if done.returncode:
            ours = re.search(r"^error.*?(?=^[WE]\d{4} |^error|^Rank \d+ stops|\Z)", done.stderr, re.DOTALL | re.M)
            self.two_ranks_error = (ours[0] if ours else done.stderr).strip()

    def rank_traces(self, name: str) -> list[Trace]:
        self.trained()
        paths = [self.folder / f"{name}-{rank}.pt" for rank in range(2)]
        if not all(path.exists() for path in paths):
            raise Failure(self.two_ranks_error)
        return [torch.load(path, weights_only=True) for path in paths]


def run_as_rank(folder: Path) -> None:
    """Under torchrun: one whole run, and one that stops in the middle of its second epoch."""
    lab, plan, rank = Lab(folder, sys.argv[1:]), json.loads((folder / "plan.json").read_text()), os.environ["RANK"]
    lab.rows = plan["rows"]
    lab.small = replace(lab.small, workers=min(lab.real.workers, 2), deterministic=plan["deterministic"])
    whole = lab.traced("two")
    torch.save(whole.trace, folder / f"two-{rank}.pt")
    torch.save(lab.traced("stopped", stops=True).trace, folder / f"stopped-{rank}.pt")
    if whole.has_shared_norms or whole.buffers_move:  # one process may not be able to go on in the same way
        if rank == "0":
            shutil.copytree(folder / "stopped", folder / "resumed")
        torch.save(lab.traced("resumed").trace, folder / f"resumed-{rank}.pt")
