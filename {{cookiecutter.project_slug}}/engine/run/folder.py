"""The run's folder. Only rank 0 touches it, and a checkpoint in it is replaced whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
import yaml
from torch import Tensor

from engine.base.errors import UserError
from engine.base.seeds import seed_for
from engine.base.walk import map_leaves, named_leaves
from engine.launch.devices import release_memory
from engine.launch.world import World
from engine.run.checkpoints import Checkpoint

RUN_FILES = ("last.pt", "best.pt", "step-*.pt", "config.yaml", "metrics.jsonl", "tensorboard")
LARGE_CHECKPOINT = 2**24  # bytes. It is written once, under all its names, while training goes on.


def default_folder(settings: dict[str, Any], world: World) -> Path:
    """A new folder, unless this job was restarted: then the one that it made for these settings."""
    tag = f"{seed_for(world.job, settings) % 16**6:06x}"
    earlier = sorted(Path("runs").glob(f"*-{tag}")) if world.restarted else []
    new = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}-{tag}")
    return (earlier[-1] if earlier else new).absolute()


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save raises the second for a full disk
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", error)
        raise UserError(f"Cannot write {path}: {cause}. Earlier files are whole; mend that, and rerun.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def copy_whole(source: Path, path: Path) -> None:
    with source.open("rb") as original:
        write_whole(path, partial(shutil.copyfileobj, original))


def link_whole(source: Path, path: Path) -> None:
    draft = path.with_name(f".{path.name}.link")
    try:
        draft.unlink(missing_ok=True)
        os.link(source, draft)
        draft.replace(path)
    except OSError:  # this file system has no hard links
        copy_whole(source, path)


class RunFolder:
    """Nothing is created until there is work to save."""

    def __init__(self, path: Path, keep: int, world: World) -> None:
        self.path, self.keep, self.world = path, keep, world
        self.lock: IO[str] | None = None
        self.has_settings = False
        self.writer = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def holds_checkpoint(self) -> bool:
        """Also take the folder, if it exists, or else see that it can be made."""
        resumable = (self.path / "last.pt").exists()
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if self.path.exists():
            self.claim(fresh=not resumable)
        elif not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"Cannot write in {self.path}: {nearest} is not a writable folder. Pass another --out-dir.")
        return resumable

    def claim(self, fresh: bool) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock = self.world.cleanup.enter_context((self.path / ".lock").open("a"))
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error.strerror}. Pass another --out-dir.") from None
        try:
            if sys.platform != "win32":
                import fcntl

                fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system releases it, however the job ends
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another job is running in {self.path}. End it, or pass another --out-dir.") from None
        except OSError:
            self.world.say(f"{self.path} cannot be locked. Take care to run only one job in it.")
        found = [file.name for pattern in RUN_FILES for file in self.path.glob(pattern)]
        if fresh and found:
            raise UserError(f"A fresh start would overwrite {', '.join(found)} in {self.path}. Pass another --out-dir.")

    def was_taken_away(self) -> bool:
        """Whether the folder was deleted or moved under this job. Another may be working at that path now."""
        try:
            return self.lock is not None and not os.path.samestat(
                os.fstat(self.lock.fileno()), os.stat(self.path / ".lock")
            )
        except OSError:
            return True

    def save(self, checkpoint: Checkpoint, best: bool) -> None:
        self.wait()
        if self.was_taken_away():
            self.save_elsewhere(checkpoint)
        if self.lock is None:
            self.claim(fresh=True)
        size = sum(
            leaf.numel() * leaf.element_size() for _, leaf in named_leaves(checkpoint) if isinstance(leaf, Tensor)
        )
        if size < LARGE_CHECKPOINT:
            self.write(checkpoint, best, copy_whole)
        else:
            self.writing = self.writer.submit(self.write_and_free, frozen_copy(checkpoint), best)

    def write_and_free(self, copy: Checkpoint, best: bool) -> None:
        self.write(copy, best, link_whole)
        copy.clear()
        release_memory()

    def save_elsewhere(self, checkpoint: Checkpoint) -> None:
        lost = self.path
        self.path, self.has_settings = lost.with_name(f"{lost.name}-rescued-{os.urandom(2).hex()}"), False
        self.claim(fresh=True)
        self.write(checkpoint | {"settings": checkpoint["settings"] | {"out_dir": str(self.path)}}, False, copy_whole)
        raise UserError(
            f"{lost} was deleted or moved while this job ran, so it stops, and leaves that path alone. "
            f"Its state is saved. To resume, repeat the command with --out-dir {self.path}"
        )

    def write(self, checkpoint: Checkpoint, best: bool, duplicate: Callable[[Path, Path], None]) -> None:
        names = ["best.pt", "last.pt"] if best else ["last.pt"]  # so last.pt never speaks of a best that is not on disk
        names += [f"step-{checkpoint['progress']['step']}.pt"] if self.keep else []
        first, *others = (self.path / name for name in names)
        write_whole(first, partial(torch.save, checkpoint))
        for path in others:
            duplicate(first, path)
        steps = sorted(int(file.stem[5:]) for file in self.path.glob("step-*.pt") if file.stem[5:].isdecimal())
        for step in steps[: -self.keep] if self.keep else []:
            (self.path / f"step-{step}.pt").unlink()
        if not self.has_settings:
            settings = yaml.safe_dump(checkpoint["settings"], sort_keys=False, encoding="utf-8")
            write_whole(self.path / "config.yaml", lambda file: file.write(settings))
            self.has_settings = True
        with suppress(OSError):  # make the renames durable, where the file system can
            folder = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def wait(self) -> None:
        """For the checkpoint that is being written, and raise its error."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def finish(self) -> None:
        """Part best.pt from last.pt, so that a user who overwrites one keeps the other."""
        self.wait()
        best, last = self.path / "best.pt", self.path / "last.pt"
        if self.world.rank == 0 and best.exists() and last.exists() and best.samefile(last):
            copy_whole(last, best)


def frozen_copy(checkpoint: Checkpoint) -> Checkpoint:
    """A copy on the host that training cannot change. Tied weights are copied once."""
    copies: dict[Any, Tensor] = {}

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        is_dense = leaf.layout is torch.strided
        key = (leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype) if is_dense else id(leaf)
        if key not in copies:
            copies[key] = leaf.detach().to("cpu", copy=True)
        return copies[key]

    return dict(map_leaves(copied, checkpoint))
