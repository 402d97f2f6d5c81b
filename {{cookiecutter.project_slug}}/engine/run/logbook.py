"""The log, on rank 0: metrics.jsonl, and TensorBoard if it is installed.

The file only grows. A checkpoint says how long it was, so that a resumed run neither repeats nor loses a row.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
from itertools import takewhile
from typing import Any

from engine.base.errors import UserError
from engine.launch.world import World
from engine.run.folder import RunFolder
from engine.run.progress import Progress, Row


def as_lines(rows: list[Row]) -> bytes:
    def for_json(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return "".join(json.dumps({name: for_json(row[name]) for name in row}) + "\n" for row in rows).encode()


class Logbook:
    def __init__(self, folder: RunFolder, progress: Progress, world: World) -> None:
        self.folder, self.progress, self.world = folder, progress, world
        self.board: Any = None
        self.has_tensorboard = importlib.util.find_spec("tensorboard") is not None
        self.plotted: Row | None = None  # the newest row that TensorBoard has
        if self.size() < progress.log_size:
            world.say(f"{self.folder.path} lacks the log's earlier rows, so the log begins anew.")
            progress.log_size = 0

    def size(self) -> int:
        path = self.folder.path / "metrics.jsonl"
        return path.stat().st_size if path.exists() else 0

    def is_complete(self, with_test_row: bool) -> bool:
        """Only the log can tell whether the test is done, since testing never changes last.pt."""
        extra = self.size() - self.progress.log_size - len(as_lines(self.progress.rows))
        return extra > 0 if with_test_row else extra >= 0

    def write(self, test_row: Row | None = None) -> None:
        progress = self.progress
        rows = [*progress.rows, test_row] if test_row else progress.rows
        try:
            self.write_tail(as_lines(rows))
        except OSError as error:
            raise UserError(
                f"Cannot write the log in {self.folder.path}: {error.strerror}. Mend that, and rerun."
            ) from None
        if self.has_tensorboard and rows and rows[-1] is not self.plotted:
            self.plot(rows[-1])
        settled = list(takewhile(lambda row: row["step"] != progress.end_row_step, progress.rows[:-1]))
        progress.log_size += len(as_lines(settled))
        del progress.rows[: len(settled)]

    def write_tail(self, lines: bytes) -> None:
        with (self.folder.path / "metrics.jsonl").open("a+b") as file:
            file.seek(self.progress.log_size)
            present = file.read()
            if not lines.startswith(present):  # rows from after the checkpoint, or the test row of a shorter run
                present = os.path.commonprefix([lines, present])  # type: ignore[assignment]
                file.truncate(self.progress.log_size + len(present))
            file.write(lines[len(present) :])

    def plot(self, row: Row) -> None:
        rows, self.plotted = [row], row
        if self.board is None:  # write the whole history anew, so that a resumed run doubles no point
            from torch.utils.tensorboard import SummaryWriter

            for old in (self.folder.path / "tensorboard").glob("events.out.tfevents.*"):
                old.unlink()
            self.board = self.world.cleanup.enter_context(SummaryWriter(self.folder.path / "tensorboard", purge_step=0))
            rows = [json.loads(line) for line in (self.folder.path / "metrics.jsonl").read_bytes().splitlines()]
        for each in rows:
            for name, value in each.items():
                if isinstance(value, str):
                    self.board.add_text(name, value, each["step"])
                elif "/" in name and value is not None:
                    self.board.add_scalar(name, value, each["step"])
        self.board.flush()
