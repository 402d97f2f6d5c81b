"""The run's folder. Only rank 0 touches it, and every file in it is replaced whole or not at all."""

from __future__ import annotations

import json
import math
import os
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from engine.errors import UserError
from engine.seeds import seed_for
from engine.settings import Config
from engine.world import World, encode, reloaded

if sys.platform != "win32":
    import fcntl

CHECKPOINT_FORMAT = 1
RUN_FILES = ("last.pt", "best.pt", "step-*.pt", "config.yaml", "metrics.jsonl", "tensorboard")


def read_checkpoint(path: Path | None, world: World) -> Any:
    """Rank 0 reads the checkpoint, if there is one, and hands it to the others."""
    checkpoint = None
    if path and world.rank == 0:
        with world.watchdog.patience(f"reading {path}"):
            try:
                with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
                    if damaged := archive.testzip():
                        raise ValueError(f"bad checksum in {damaged}")
                checkpoint = torch.load(path, map_location="cpu", weights_only=True)
                version = checkpoint["format"]
            except Exception as error:
                raise UserError(
                    f"{path} is missing, damaged or not from train.py ({type(error).__name__}: {str(error)[:100]}). "
                    "Nothing was changed. Put a whole checkpoint, such as best.pt, in its place, or use another folder."
                ) from None
        if version > CHECKPOINT_FORMAT:
            raise UserError(f"{path} has format {version}, which is newer than this train.py. Update train.py.")
    return world.share(checkpoint)


def write_whole(path: Path, content: bytes | memoryview) -> None:
    draft = path.with_name(".draft")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Earlier files are whole; mend that, and rerun."
        ) from None


def default_folder(settings: dict[str, Any], world: World) -> Path:
    """A new folder, unless this job was restarted: then the one that it made for these settings."""
    tag = f"{seed_for(world.job, settings) % 16**6:06x}"
    earlier = sorted(Path("runs").glob(f"*-{tag}")) if world.restarted else []
    new = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}-{tag}")
    return (earlier[-1] if earlier else new).absolute()


class RunFolder:
    def __init__(self, config: Config, settings: dict[str, Any], world: World) -> None:
        self.path = config.out_dir = Path(world.share(str(config.out_dir or default_folder(settings, world))))
        self.keep, self.world, self.locked, self.settings_written = config.keep, world, False, False

    def resume(self) -> Any:
        """The checkpoint to go on from, or None for a fresh start. Nothing is created until there is work to save."""
        resumable = self.world.rank == 0 and (self.path / "last.pt").exists()
        if self.world.rank == 0 and self.path.exists():
            self.claim(fresh=not resumable)
        return read_checkpoint(self.path / "last.pt" if resumable else None, self.world)

    def claim(self, fresh: bool) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.world.cleanup.enter_context((self.path / ".lock").open("a"))
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error.strerror}. Pass another --out-dir.") from None
        try:
            if sys.platform != "win32":
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system releases it, however the job ends
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another job is running in {self.path}. End it, or pass another --out-dir.") from None
        except OSError:
            self.world.say(f"{self.path} cannot be locked. Take care to run only one job in it.")
        if fresh and (found := [file.name for pattern in RUN_FILES for file in self.path.glob(pattern)]):
            raise UserError(f"A fresh start would overwrite {', '.join(found)} in {self.path}. Pass another --out-dir.")
        self.locked = True

    def save(self, checkpoint: dict[str, Any], best: bool) -> None:
        content, progress = encode({"format": CHECKPOINT_FORMAT, **checkpoint}), checkpoint["progress"]
        if not self.settings_written:  # the first save of this launch
            reloaded(content, "the model's or optimizer's state")
        if not self.locked:
            self.claim(fresh=True)
        if best:  # first, so that last.pt never speaks of a best that is not on disk
            write_whole(self.path / "best.pt", content)
        write_whole(self.path / "last.pt", content)
        if self.keep:
            write_whole(self.path / f"step-{progress['step']}.pt", content)
            steps = sorted(int(file.stem[5:]) for file in self.path.glob("step-*.pt") if file.stem[5:].isdecimal())
            for step in steps[: -self.keep]:
                (self.path / f"step-{step}.pt").unlink()
        self.write_log(checkpoint["settings"], progress["rows"])

    def write_log(self, settings: dict[str, Any], rows: list[dict[str, Any]]) -> None:
        """The checkpoint holds the rows, so the log never has more or fewer than the run that it describes."""
        if not self.settings_written:
            write_whole(self.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False, encoding="utf-8"))
            self.settings_written = True
        finite = ({name: value if math.isfinite(value) else None for name, value in row.items()} for row in rows)
        write_whole(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in finite).encode())
        with suppress(OSError):  # make the renames durable, where the file system can
            folder = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def logged_rows(self) -> int:
        log = self.path / "metrics.jsonl"
        return self.world.share(len(log.read_bytes().splitlines()) if self.world.rank == 0 and log.exists() else 0)
