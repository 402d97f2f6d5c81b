"""Time: the speed in the log, a sign of life where there is no terminal, and leaving a long evaluation to stop."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist


class StepTimer:
    """Logs time/samples_per_second and time/data_wait. Validating and saving count for neither."""

    def __init__(self, run: Any, objective: Any) -> None:
        self.run, self.plain_outputs, self.plain_validate_and_save = run, objective.outputs, run.validate_and_save
        objective.outputs, run.validate_and_save = self.outputs, self.validate_and_save
        self.began = self.said = time.perf_counter()
        self.samples, self.waited = 0, 0.0

    def outputs(self, micro: Any, context: Any) -> Any:
        if not self.samples and context.model is None:  # a step's first forward pass
            self.samples, self.waited = micro.global_size, time.perf_counter() - self.began
        return self.plain_outputs(micro, context)

    def validate_and_save(self, score: Any) -> None:
        progress, now = self.run.progress, time.perf_counter()
        if self.samples:
            seconds = now - self.began
            progress.sums.add({"time/samples_per_second": (self.samples, seconds)})
            progress.sums.add({"time/data_wait": (self.waited, seconds)})
        if now > self.said + 60 and not sys.stderr.isatty():
            total, count = progress.sums.get("train/loss", (0, 0))
            print(f"step {progress.step}/{self.run.header['total_steps']}  loss {total / (count or 1):.4g}", flush=True)
            self.said = now
        self.samples = 0
        self.plain_validate_and_save(score)
        self.began = time.perf_counter()
        self.said = self.began if progress.logged_step == progress.step else self.said


class LeaveEvaluation(Exception):
    """So that a step which is not saved yet is saved with the model in its training modes."""


def stop_during_evaluation(run: Any, objective: Any, job: Any) -> None:
    """A scheduler's notice may be shorter than a validation. The step is saved, and a resume validates again."""
    outputs, validate_and_save, has_trained = objective.outputs, run.validate_and_save, False

    def score_or_stop(score: Any, kind: str) -> Any:
        modes = {module: module.training for module in run.model.modules()}
        with suppress(LeaveEvaluation):
            return score(kind)
        for module, training in modes.items():
            module.train(training)
        return validate_and_save(None)  # this saves and raises

    def outputs_or_stop(micro: Any, context: Any) -> Any:
        nonlocal has_trained
        result = outputs(micro, context)
        job.lifeline.untimed = 0
        has_trained |= context.model is None
        if context.model is not None:
            # --max-hours waits for a step, or a budget shorter than a validation would allow no progress.
            stops = torch.tensor(int(run.requests()[0] if has_trained else job.is_signalled))
            if job.size > 1:
                dist.all_reduce(stops, group=job.patient_group)
            if stops:
                run.must_stop = True
                if run.saved_step["last.pt"] < run.progress.step:
                    raise LeaveEvaluation
                run.validate_and_save(None)  # this raises, on every rank
        return result

    objective.outputs = outputs_or_stop
    run.validate_and_save = lambda score: validate_and_save(partial(score_or_stop, score))
