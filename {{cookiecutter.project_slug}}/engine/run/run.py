"""A run: it keeps the recipe's place in the data, says what is due, and logs, evaluates and saves when asked."""

from __future__ import annotations

import math
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.base.errors import Stopped, UserError, listed
from engine.base.seeds import reseed
from engine.batches.loaders import Loader, evaluation_loader
from engine.batches.loading import TaskData
from engine.batches.sampler import MicroBatch
from engine.launch.devices import release_memory, take_share_of_cores
from engine.launch.world import World
from engine.model.modes import leaving_no_trace
from engine.model.optimizers import evaluation_weights, has_two_modes
from engine.model.weights import load_weights
from engine.run.agreement import Agreement
from engine.run.checkpoints import Checkpoint, read_weights
from engine.run.folder import RunFolder
from engine.run.guards import Guards
from engine.run.progress import Progress, Row, StepResult, Timetable, deciding_score, update_best
from engine.run.reporting import Reporter
from engine.run.resuming import resume
from engine.run.saving import Saver
from engine.run.state import RunState
from engine.scoring.evaluation import Evaluator, Scores, checked_metrics
from engine.scoring.outputs import add_sums, means
from engine.settings.task import Task
from engine.settings.values import Settings, all_settings


@dataclass
class Run:
    """`open_run` makes it. A method that is a collective says so: every rank must call it."""

    task: Task
    config: Settings
    options: Any
    world: World
    data: TaskData
    folder: RunFolder
    agreement: Agreement  # it holds the checkpoint to resume from, until that is restored
    progress: Progress
    total_steps: int
    epoch_steps: int | None  # None for a stream of unknown length
    constants: Checkpoint  # what every checkpoint of this launch holds
    kept_in_eval: dict[str, nn.Module] = field(default_factory=dict)
    as_built: dict[str, Tensor] = field(default_factory=dict)  # the checksums of frozen weights that need not be saved
    stop_requested: bool = False  # the same on every rank
    passes: int = 0  # over the present step's batch

    def __post_init__(self) -> None:
        self.due = Timetable(self.config, self.progress, self.total_steps, has_val="val" in self.data.splits)
        self.has_score = self.due.has_val or not self.config.best_by.startswith("val/")  # or the last weights are best
        self.evaluator = Evaluator(self.task, self.config, self.world, self.data.given)
        self.loaders: dict[str, Loader] = {}
        self.first_step = self.progress.step  # of this launch
        self.is_in_step = False
        self.upcoming: list[list[MicroBatch] | None] = []  # the next step, if it was read ahead; None after the last

    @property
    def step(self) -> int:
        """Optimizer steps done."""
        return self.progress.step

    @property
    def settings(self) -> SimpleNamespace:
        """The `config` that the task's builders get."""
        lengths = {"total_steps": self.total_steps, "epoch_steps": self.epoch_steps}
        return SimpleNamespace(**all_settings(self.config, self.options) | lengths)

    def restore(self, state: dict[str, Any]) -> None:
        """A collective. From now on `state` is what is saved. If the folder holds a checkpoint, load it."""
        world = self.world
        self.state = RunState(state)
        with world.watchdog.patience("restoring the state"):
            resume(self.state, self.agreement, self.progress, self.total_steps)
        release_memory()
        self.guards = Guards(self.state, self.kept_in_eval, self.config, world)
        self.guards.check_start()
        self.saver = Saver(self.state, self.progress, self.folder, self.constants, world)
        self.saver.as_built = self.as_built
        self.saver.check_loadable()
        for optimizer in filter(has_two_modes, self.state.optimizers.values()):
            optimizer.train()
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)`")  # after a skipped first step
        logbook, has_test = self.saver.logbook, "test" in self.data.splits
        is_trained = self.due.is_over and not self.due.row
        self.was_finished = is_trained and world.share(logbook and logbook.is_complete(has_test) and self.has_best())
        if not world.share(self.has_best()):
            self.progress.best = None
        length = f"{self.total_steps} steps of {self.config.batch_size} samples"
        world.say(f"{length}, from step {self.step}, in {self.folder.path}")
        self.reporter = Reporter(self.step, self.total_steps, world)
        if world.rank == 0:
            world.watchdog.rescue = self.saver.rescue
        if world.device.type == "cpu":
            take_share_of_cores(world.neighbours, world.me)  # only now, so that preparing data had them all
        world.catch_stop_signals()

    def has_best(self) -> bool:
        return self.world.rank == 0 and (self.folder.path / "best.pt").exists()

    def try_validation(self, model: nn.Module) -> None:
        """A collective. Score a few samples, so that a fault in step, metrics or --best-by shows before training."""
        if self.due.is_over or not self.has_score:
            return
        scores: Scores | None = {}
        if self.due.has_val:
            with leaving_no_trace(model):
                scores = self.evaluator.scores(model, self.loader("val"), most_micro_batches=1)
                if scores is None or not (self.config.best_by in scores or self.config.best_by.startswith("train/")):
                    scores = self.evaluator.scores(model, self.loader("val"))  # perhaps the few samples were too few
        if scores is not None and not self.config.best_by.startswith("train/"):
            deciding_score({"train/loss": 0.0} | scores, self.config)
        self.reporter.restart_clock()

    def loader(self, split: str) -> Loader:
        if split not in self.loaders:
            in_batches = self.task.batch_loss is not None
            self.loaders[split] = evaluation_loader(self.data.splits[split], self.config, self.world, in_batches)
        return self.loaders[split]

    def epochs(self) -> Iterator[int]:
        while not self.due.is_over:
            yield self.progress.epoch

    def steps(self, loader: Loader) -> Iterator[list[MicroBatch]]:
        """A collective. This rank's micro-batches for each step that is left of the epoch."""
        sampler, progress = loader.sampler, self.progress
        sampler.first_step, sampler.total_steps = progress.step, self.total_steps
        sampler.done_in_epoch = progress.step_in_epoch
        self.source, self.upcoming = loader.steps(), []
        epoch = progress.epoch
        while progress.epoch == epoch and not self.due.is_over:
            self.saver.enter_safe_point()
            micro_batches = self.read_ahead()
            self.upcoming.clear()
            if micro_batches is None:
                raise UserError(f"The train data has no whole batch left in epoch {epoch}. Was it changed, or used up?")
            self.begin_step(micro_batches)
            yield micro_batches
            if self.is_in_step:
                raise UserError("A step ended without run.count_step. Call it even for a step that updates nothing.")

    def read_ahead(self) -> list[MicroBatch] | None:
        """A collective. Fetch the next step now, while the device may still be busy with this one."""
        if not self.upcoming:
            start = time.perf_counter()
            with self.world.watchdog.timing("fetching train data"):
                self.upcoming.append(next(self.source, None))
            self.reporter.waited += time.perf_counter() - start
        return self.upcoming[0]

    def begin_step(self, micro_batches: list[MicroBatch]) -> None:
        task, progress = self.task, self.progress
        self.check_readable(micro_batches)
        task.context = replace(task.context, split="train", step=progress.step, epoch=progress.epoch, samples=())
        point = self.saver.safe_point
        assert point
        if task.before_step and not progress.has_begun_step:
            self.saver.leave_safe_point()
            reseed(self.config.seed, "before step", progress.step, device=self.world.device)
            task.before_step(self.state.model, task.context)
            progress.has_begun_step = True
            before, point = point, self.saver.enter_safe_point()
            if before.flags.is_training != point.flags.is_training:  # statistics that are now frozen must be equal
                self.guards.statistics.share(self.world)
        if self.guards.follow_thaws(point.flags):
            point = self.saver.enter_safe_point()
        self.step_start, self.is_in_step, self.passes = point, True, 0
        reseed(self.config.seed, "recipe", progress.step, device=self.world.device)

    def check_readable(self, micro_batches: list[MicroBatch]) -> None:
        """A step that may be skipped gets its error on all ranks."""
        errors = [micro.error for micro in micro_batches if micro.error]
        if not self.may_skip_bad_step():
            if errors:
                raise UserError(f"{errors[0]} Mend it, or pass {self.skipping_flag()} to leave out such steps.")
            return
        count = torch.tensor(len(errors))
        with self.world.waiting():
            dist.all_reduce(count)
        if count:
            first = next(error for share in self.world.all_gather(errors) for error in share)
            for micro in micro_batches:
                micro.error = first

    def may_skip_bad_step(self) -> bool:
        return bool(self.progress.bad_steps < self.config.skip_bad_steps)

    def skipping_flag(self) -> str:
        return f"--skip-bad-steps {self.progress.bad_steps + 100}"

    def count_step(self, result: StepResult, rate: float | None) -> None:
        """A collective: now and then, and whenever a save is due, it compares the replicas."""
        progress = self.progress
        self.saver.leave_safe_point()
        is_stream = self.data.splits["train"].is_stream
        ends_epoch = self.read_ahead() is None if is_stream else progress.step_in_epoch + 1 == self.epoch_steps
        progress.step += 1
        progress.epoch += ends_epoch
        progress.step_in_epoch = 0 if ends_epoch else progress.step_in_epoch + 1
        progress.has_begun_step = self.is_in_step = False
        add_sums(progress.sums, result.sums, "train/")
        add_sums(progress.sums, self.reporter.step(progress.step, result, rate), "time/")
        if rate is not None:
            progress.sums["train/lr"] = [rate, 1]
        if self.step == self.first_step + 1:
            self.after_first_step()
        if (self.step - self.first_step).bit_count() == 1 or self.due.save or self.stop_requested:
            self.guards.check_replicas()

    def after_first_step(self) -> None:
        if self.config.best_by.startswith("train/") and "train/loss" in self.progress.sums:
            deciding_score(means(self.progress.sums), self.config)
        if self.config.max_hours is not None:  # only from now on, or a short budget could allow no progress at all
            seconds_left = self.world.started + self.config.max_hours * 3600 - time.monotonic()
            timer = threading.Timer(min(seconds_left, 1e9), setattr, (self.world.watchdog, "stop", True))
            timer.start()
            self.world.cleanup.callback(timer.cancel)

    def evaluate(self, model: nn.Module, split: str) -> Scores:
        """A collective. If a stop is requested meanwhile, it saves and stops."""
        self.guards.statistics.share(self.world)  # running statistics are rank 0's
        self.task.context = replace(self.task.context, step=self.step, epoch=self.latest_epoch())
        with evaluation_weights(list(self.state.optimizers.values())):
            self.saver.enter_safe_point()
            scores = self.evaluator.scores(model, self.loader(split))
            self.saver.leave_safe_point()
        if scores is None:
            self.save_and_stop()
        reseed(self.config.seed, "recipe", self.step, split, device=self.world.device)
        return scores

    def latest_epoch(self) -> int:
        """That of the latest step, from 0."""
        return max(0, self.progress.epoch - (self.progress.step_in_epoch == 0))

    def log(self, scores: Scores) -> Row:
        """Add a row to the log: these scores, and the means since the previous row."""
        progress = self.progress
        figures = means(progress.sums)
        timings = {name: figures.pop(name) for name in list(figures) if name.startswith("time/")}
        row = {"epoch": self.latest_epoch() + 1, "step": self.step, **figures, **checked_metrics(scores), **timings}
        self.refuse_bad_score(row)
        if progress.end_row_step not in (0, progress.best_step):
            progress.rows = [each for each in progress.rows if each["step"] != progress.end_row_step]
            progress.end_row_step = 0
        progress.rows = [*progress.rows, row] if self.world.rank == 0 else [row]
        if self.due.is_at_end and not self.due.is_regular_row:
            progress.end_row_step = self.step
        else:
            progress.sums = {}
        self.reporter.row(row)
        if not self.due.save:
            self.saver.write_log()
        return row

    def score_of(self, row: Row) -> float | None:
        """The row's --best-by score, or None if this row decides nothing."""
        is_validation = self.due.is_validation_time or self.due.is_at_end
        decides = is_validation if self.due.has_val else self.due.is_milestone
        return deciding_score(row, self.config) if decides and self.has_score else None

    def refuse_bad_score(self, row: Row) -> None:
        self.saver.enter_safe_point()
        score = self.score_of(row)
        if score is not None and not math.isfinite(score):
            culprits = listed(self.evaluator.culprits, most=64)
            cause = f"The loss of val sample {culprits} is not finite." if culprits else "Look in step and metrics."
            raise UserError(
                f"{self.config.best_by} is {score} at step {self.step}, so no weights can be called the best. "
                f"{cause} Mend that, or choose another --best-by; then resume with --accept-changes."
            )
        self.saver.leave_safe_point()

    def update_best(self, score: float) -> bool:
        """Return whether this score is the best so far."""
        return update_best(self.progress, score, self.config)

    def save(self, best: bool = False) -> None:
        """Not a collective: rank 0 writes, and on any other rank it does nothing."""
        if self.is_in_step and not self.saver.safe_point:
            raise UserError(
                "run.save came in the middle of a step, so a resume would repeat it. Put it after count_step."
            )
        self.saver.save(best or (not self.has_score and self.due.is_milestone))
        self.reporter.restart_clock()

    def save_and_stop(self) -> NoReturn:
        self.save()
        with self.world.watchdog.patience("saving"):
            self.folder.finish()
        raise Stopped(
            f"Stopped and saved at step {self.step}. To resume, repeat the command with --out-dir {self.folder.path}"
        )

    def finish(self, model: nn.Module) -> None:
        """A collective. Load the best weights into the model, test them, and end the log."""
        world, folder = self.world, self.folder
        if self.was_finished:
            why = (
                "Raise --epochs or --max-steps to extend it."
                if self.due.is_at_end
                else "It stopped early, by --patience."
            )
            world.say(f"The run in {folder.path} is finished. {why}")
            return
        with world.watchdog.patience("saving"):
            folder.wait()
            if world.rank == 0 and not self.has_best():
                world.say(f"{folder.path} has no best.pt, so the last weights take its place.")
            if world.rank == 0 and (self.saver.saved_step < self.step or not self.has_best()):
                self.save(best=not self.has_best())
            folder.finish()
        test_row = self.test(model) if "test" in self.data.splits else None
        with world.watchdog.patience("saving"):
            self.saver.write_log(test_row)
        world.say(f"Done. The weights and the log are in {folder.path}")

    def test(self, model: nn.Module) -> Row:
        best = read_weights(self.folder.path / "best.pt", self.world)
        load_weights(model, best["model"], best["omitted"])
        self.task.context = replace(self.task.context, step=self.step, epoch=self.latest_epoch())
        scores = self.evaluator.scores(model, self.loader("test"))
        if scores is None:
            raise Stopped(f"Stopped while testing. To finish, repeat the command with --out-dir {self.folder.path}")
        row = {"step": best["progress"]["step"], **scores}
        self.reporter.row(row)
        return row
