"""Running the project's train.py on a probe, in this process or on two ranks, with the user's settings made small."""

from __future__ import annotations

import gc
import io
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import train
from checks.probes import Probe, Tracer
from checks.traces import Stage, Trace
from checks.verdicts import Failure, NotChecked
from checks.wrapping import SlicedTask
from engine.launch.world import STOPPED_STATUS, World
from engine.run.run import Run
from engine.run.starting import new_model, open_run, warm_up
from engine.settings.reading import read_settings
from engine.settings.values import plain_settings

PROJECT = Path(train.__file__).resolve().parent
SLICED_TASK = PROJECT / "checks" / "sliced_task.py"
RANK_FOLDER = "SMOKE_FOLDER"  # set in the two ranks' environment


def made_small(real: train.Config) -> train.Config:
    """Each step has at most two micro-batches, and a + b rounds as b + a does, so Adam has no rounding to amplify."""
    micro = min(4 if real.drop_last else 5, real.micro_batch_size or real.batch_size)
    batch = min(real.batch_size, 2 * micro if real.drop_last or micro == 1 else 2 * micro - 1)  # uneven, if it may be
    rate = min(real.lr, 0.01)  # a rate that is meant for a huge batch must not blow up on a tiny one
    return replace(
        real,
        **{"task": SLICED_TASK, "config": None, "device": "cpu", "precision": "fp32", "compile": False},  # type: ignore[arg-type]
        batch_size=batch,
        micro_batch_size=(batch + 1) // 2 if batch > 3 else micro,
        micro_batch_budget=None,
        epochs=2,
        max_steps=None,
        max_hours=None,
        lr=rate,
        min_lr=min(real.min_lr, rate),
        warmup_steps=min(real.warmup_steps, 2),
        validate_every=1,
        validate_every_steps=None,
        best_by="train/loss",
        best_mode=None,
        patience=None,
        checkpoint_every=None,
        keep=0,
        workers=0,
    )


class Lab:
    """The settings, the runs that the checks share, and their notes."""

    def __init__(self, folder: Path, argv: list[str]) -> None:
        self.folder, self.argv = folder, argv
        self.has_edited_gradient = "--edited-gradient" in argv
        flags = [word for word in argv if word != "--edited-gradient"]
        _, self.real, self.options = read_settings(train.Config, flags, home=PROJECT)
        self.small = made_small(self.real)
        self.notes: set[str] = set()
        self.one: Tracer | None = None  # once one process has trained
        self.two_ranks_error = ""

    def settings_file(self, name: str, probe: SlicedTask) -> Path:
        """Also offer the probe as the task."""
        SlicedTask.current = probe
        config = replace(probe.small, out_dir=self.folder / name)
        if config.max_steps is None:  # a stream needs it
            config = replace(config, max_steps=8)
        path = self.folder / f"{name}-{os.getpid()}.yaml"
        path.write_bytes(yaml.safe_dump(plain_settings(config, self.options), encoding="utf-8"))
        return path

    def train(self, name: str, probe: Probe) -> None:
        with register_optimizer_step_pre_hook(probe.before_update), redirect_stdout(io.StringIO()):
            try:
                train.main(["--config", str(self.settings_file(name, probe))])
            except SystemExit as ending:
                if ending.code != STOPPED_STATUS:
                    raise
            finally:
                self.notes |= probe.notes
        probe.names = {}  # they hold the model
        gc.collect()

    def traced(self, name: str, stops: bool = False, **changes: Any) -> Tracer:
        tracer = Tracer(self.real, replace(self.small, **changes), stops)
        self.train(name, tracer)
        log = self.folder / name / "metrics.jsonl"
        if os.environ.get("RANK", "0") == "0" and log.exists():
            for row in map(json.loads, log.read_text().splitlines()):
                for score in (key for key in row if key.startswith("val/") and isinstance(row[key], float)):
                    tracer.note(row["step"], Stage.SCORE, f"the score {score}", torch.tensor(row[score]))
        return tracer

    def trained(self) -> Tracer:
        if self.one is None:
            raise NotChecked("one process does not train")
        return self.one

    @contextmanager
    def opened(self) -> Iterator[tuple[Run, nn.Module, SlicedTask]]:
        """A run that is ready to train, with the weights that one process reached: zeros could hide a fault."""
        self.trained()
        sliced = SlicedTask(
            self.real, replace(self.small, init_from=self.folder / "one" / "last.pt", init_partial=False)
        )
        if self.real.save_trained_only and self.real.init_from:
            sliced.small = self.small
        with redirect_stdout(io.StringIO()), World() as world:
            task, config, options = read_settings(
                train.Config, ["--config", str(self.settings_file("fresh", sliced))], None
            )
            world.join(config.device, config.timeout)
            run = open_run(task, config, options, world)
            model = new_model(task, options, run.data.spec, config.seed, world)
            warm_up(model, run)
            task.context = replace(task.context, split="train", step=run.total_steps - 1)
            yield run, model, sliced

    def launch_two_ranks(self) -> None:
        env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}  # let set orders differ
        env |= {RANK_FOLDER: str(self.folder), "OMP_NUM_THREADS": "1"}
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --"
        command = [sys.executable, "-B", *launcher.split(), str(PROJECT / "smoke.py"), *self.argv]
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
        if done.returncode:
            ours = re.search(
                r"^error.*?(?=^[WE]\d{4} |^Step \d+ is saved|^Rank \d+ stops|\Z)", done.stderr, re.DOTALL | re.M
            )
            self.two_ranks_error = (ours[0] if ours else done.stderr).strip()

    def rank_traces(self, name: str) -> list[Trace]:
        self.trained()
        paths = [self.folder / f"{name}-{rank}.pt" for rank in range(2)]
        if not all(path.exists() for path in paths):
            raise Failure(self.two_ranks_error)
        return [torch.load(path, weights_only=True) for path in paths]


def run_as_rank(folder: Path) -> None:
    """Under torchrun: one whole run, and one that stops in the middle of its second epoch."""
    lab = Lab(folder, sys.argv[1:])
    rank, workers = os.environ["RANK"], min(lab.real.workers, 2)
    whole = lab.traced("two", workers=workers)
    torch.save(whole.trace, folder / f"two-{rank}.pt")
    torch.save(lab.traced("stopped", stops=True, workers=workers).trace, folder / f"stopped-{rank}.pt")
    if whole.has_shared_norms or whole.buffers_move:  # one process may not be able to go on in the same way
        if rank == "0":
            shutil.copytree(folder / "stopped", folder / "resumed")
        torch.save(lab.traced("resumed", workers=workers).trace, folder / f"resumed-{rank}.pt")
