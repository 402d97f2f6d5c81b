"""More in a run's folder: --keep, TensorBoard, and care when the folder is finished, full, or deleted under the job."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import math
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from ddp_extras import UserError
from ddp_extras.checkpoints import Checkpoint, read_checkpoint
from ddp_extras.notices import say
from ddp_extras.task_checks import reloaded
from ddp_extras.timing import StepTimer, stop_during_evaluation
from ddp_extras.weights import SavedWeights, complete_weights, refilled

Row = dict[str, Any]
OUR_EVENTS = ".metrics"  # ends the names of our event files, since the task may write its own beside them


def add_history(run: Any, objective: Any, job: Any) -> None:
    stop_during_evaluation(run, objective, job)
    if run.config.keep:
        run.recent_seconds = 0  # every epoch, however short
    else:
        save_until_validated(run)
    run.saved_weights = SavedWeights(run.model, run.header["omitted"], run.header["unreached"])
    if job.rank == 0:
        StepTimer(run, objective)
        FolderKeeper(run, job)


def save_until_validated(run: Any) -> None:
    """A fault in the task's metrics shows in the first validation. It should lose no step."""
    note_validation, recent_seconds, run.recent_seconds = run.note_validation, run.recent_seconds, 0

    def note_and_relax(row: Row) -> Any:
        run.recent_seconds = recent_seconds
        return note_validation(row)

    run.note_validation = note_and_relax


class FolderKeeper:
    """Stands in front of the folder's own save, write_log and read, on rank 0."""

    def __init__(self, run: Any, job: Any) -> None:
        self.run, self.job, self.folder = run, job, run.folder
        self.plain_save, self.plain_write_log = self.folder.save, self.folder.write_log
        self.folder.save, self.folder.write_log, self.folder.read = self.save, self.write_log, self.read
        self.settings_folder = None  # where this launch has written config.yaml
        self.lock = (self.folder.path / ".lock").stat()
        self.board = Board(self.folder.path, job.cleanup) if importlib.util.find_spec("tensorboard") else None
        if (kept := self.kept()) and not (self.folder.path / "last.pt").exists():
            raise UserError(f"A fresh start would overwrite {kept[0].name} in the folder. Pass another --out-dir.")
        if run.saved_weights.frozen:
            remember = run.saved_weights.remember
            run.parts["optimizer"].register_step_pre_hook(lambda *_: remember(lambda _, x: x.requires_grad))

    def kept(self) -> list[Path]:
        files = [file for file in self.folder.path.glob("step-*.pt") if file.stem[5:].isdecimal()]
        return sorted(files, key=lambda file: int(file.stem[5:]))

    def was_taken_away(self) -> bool:
        """Whether the folder was deleted or moved. Another job may be working at that path now."""
        with suppress(OSError):
            return not os.path.samestat(self.lock, (self.folder.path / ".lock").stat())
        return True

    def save(self, name: str, checkpoint: Checkpoint) -> None:
        checkpoint, keep = self.run.saved_weights.trimmed(checkpoint), self.run.config.keep
        for key in (*self.run.parts, "built_groups"):
            checkpoint[key] = loadable(checkpoint[key], f"the {key}'s state")
        if self.was_taken_away():
            self.save_elsewhere(checkpoint)
        best, aside = self.folder.path / "best.pt", best_before_end(self.run)
        if name == "best.pt" and self.run.is_over() and best.exists():
            best.replace(aside)
        self.write(name, checkpoint)
        if name == "last.pt":  # it comes again only after a regular validation
            aside.unlink(missing_ok=True)
        if keep and name == "last.pt":
            self.write(f"step-{checkpoint['progress']['step']}.pt", checkpoint)
            for file in self.kept()[:-keep]:
                file.unlink()

    def write(self, name: str, checkpoint: Checkpoint) -> None:
        with naming_failure(self.folder.path / name):
            self.plain_save(name, checkpoint)
            if self.settings_folder != self.folder.path:
                draft = self.folder.path / f".{name}.draft"
                draft.write_text(yaml.safe_dump(checkpoint["settings"], sort_keys=False))
                draft.replace(self.folder.path / "config.yaml")
        self.settings_folder = self.folder.path

    def save_elsewhere(self, checkpoint: Checkpoint) -> None:
        lost = self.folder.path
        self.folder.path = lost.with_name(f"{lost.name}-rescued-{os.urandom(2).hex()}")
        self.folder.path.mkdir(parents=True)
        self.write("last.pt", checkpoint | {"settings": checkpoint["settings"] | {"out_dir": str(self.folder.path)}})
        raise UserError(
            f"{lost} was deleted or moved while this job ran, so it stops, and leaves that path alone. "
            f"Its state is saved. To resume, repeat the command with --out-dir {self.folder.path}"
        )

    def write_log(self, start: int, rows: list[Row]) -> int:
        if self.was_taken_away():
            self.job.is_signalled = True  # the save that follows finds the state another place
            return start
        with naming_failure(self.folder.path / "metrics.jsonl"):
            start = self.plain_write_log(start, rows)
        if self.board:
            self.board.plot(rows[-1])
        return start

    def read(self, name: str) -> Checkpoint:
        """Only what the test needs, since it is sent to every rank."""
        if self.was_taken_away():
            raise UserError(f"{self.folder.path} was deleted or moved while this job ran, and its {name} with it.")
        best, originals = read_checkpoint(self.folder.path / name, mmap=True), self.run.saved_weights.originals
        weights = complete_weights(self.run.model, best["model"], best.get("omitted", {}), originals)
        return {"model": weights, "progress": best["progress"]}


def best_before_end(run: Any) -> Path:
    """An extended run goes back to this best.pt, if the validation that replaced it only marked the old end."""
    return run.folder.path / f"best-before-{run.progress.step}.pt"


@contextmanager
def naming_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the second for a full disk
        with suppress(OSError):
            path.with_name(f".{path.name}.draft").unlink()
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", error)
        raise UserError(f"Cannot write {path}: {cause}. Earlier files are whole; fix that, and rerun.") from None


def loadable(value: Any, what: str) -> Any:
    """NumPy's numbers become Python's. Whatever else torch.load would refuse is refused now, before it is saved."""
    if isinstance(value, Tensor) or type(value) in (int, float, str, bool, type(None)):
        return value
    if type(value) in (dict, OrderedDict, Counter):
        return refilled(value, {loadable(key, what): loadable(part, what) for key, part in value.items()})
    if type(value) in (list, tuple):
        return type(value)(loadable(part, what) for part in value)
    return value.item() if type(value).__module__ == "numpy" and value.shape == () else reloaded(value, what)


def read_log(folder: Path, start: int = 0) -> list[Row]:
    rows = []
    with suppress(OSError, ValueError), (folder / "metrics.jsonl").open("rb") as file:  # a kill may cut a line short
        file.seek(start)
        for line in file:
            rows.append(json.loads(line))
    return rows


class Board:
    """The log, for TensorBoard. Each launch writes all of it anew, so that a resumed run doubles no point."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder, self.cleanup = folder, cleanup
        self.writer: Any = None

    def plot(self, newest: Row) -> None:
        rows = [newest]
        if self.writer is None:
            from torch.utils.tensorboard import SummaryWriter

            events, rows = self.folder / "tensorboard", read_log(self.folder)
            for old in events.glob(f"events.out.tfevents.*{OUR_EVENTS}"):
                old.unlink()
            self.writer = self.cleanup.enter_context(SummaryWriter(str(events), filename_suffix=OUR_EVENTS))
        for row in rows:
            for name, value in row.items():
                if isinstance(value, str):
                    self.writer.add_text(name, value, row["step"])
                elif "/" in name and value is not None:
                    self.writer.add_scalar(name, value, row["step"])
        self.writer.flush()


def fit_the_end(run: Any, on_rank_zero: Callable[..., Any], has_new_test: bool) -> None:
    """For a resumed run. A finished one returns its best row, but validates, tests and writes nothing."""
    path, progress = run.folder.path, run.progress
    if run.is_over() and not has_new_test and (row := on_rank_zero(final_row, run)):
        is_early = progress.validations_since_best >= (run.config.patience or math.inf)
        advice = "It stopped early, by --patience." if is_early else "Raise --epochs or --max-steps to extend it."
        say(f"The run in {path} is finished. {advice}")
        run.validate_and_save, run.finish = lambda score: None, lambda score: row | {"out_dir": path}
    elif not on_rank_zero(restore_best, run) and progress.validated_step:
        say(f"{path} has no best.pt, so the next weights to be validated take its place.")
        progress.best = None
        progress.validated_step = 0 if run.is_over() else progress.validated_step


def restore_best(run: Any) -> bool:
    """Return whether there is a best.pt."""
    if run.progress.validated_step < run.progress.step and best_before_end(run).exists():
        best_before_end(run).replace(run.folder.path / "best.pt")
    return (run.folder.path / "best.pt").exists()


def final_row(run: Any) -> Row:
    """The best row with the test scores, or nothing if work is left. Only the log can tell: last.pt comes earlier."""
    folder, progress, config = run.folder.path, run.progress, run.config
    rows = read_log(folder, progress.log_size)
    test = rows.pop() if rows and "epoch" not in rows[-1] else {}
    has_test = any(name.startswith("test") for name in run.header["facts"]["splits"])
    if not rows or rows[-1]["step"] != progress.step or has_test != bool(test) or not (folder / "best.pt").exists():
        return {}
    best = read_checkpoint(folder / "best.pt", mmap=True)["progress"]
    sign, score = 1 if config.best_mode == "max" else -1, rows[-1].get(config.best_by)
    is_beaten = score is None or best["best"] is None or sign * score > sign * best["best"]
    is_best_unsaved = progress.validated_step < progress.step and best["step"] < progress.step and is_beaten
    return {} if is_best_unsaved else best["rows"][-1] | test


def keep_over_restarts(name: str, config: Any, options: Any, attempt: int = 1) -> str:
    """The new folder's name, unless torchrun or Slurm restarted this job: then the one that it made before."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    job = os.environ.get("SLURM_JOB_ID") or (os.getppid() if run_id == "none" else run_id)
    tag = hashlib.blake2b(repr((job, config, options)).encode(), digest_size=3).hexdigest()
    counts = [os.environ.get(f"{launcher}_RESTART_COUNT", "0") for launcher in ("SLURM", "TORCHELASTIC")]
    earlier = sorted(Path(name).parent.glob(f"*-{tag}")) if attempt > 1 or counts != ["0", "0"] else []
    return str(earlier[-1]) if earlier else f"{name}-{tag}"
