"""The task and the real settings, as train.py reads them, and the settings of smoke's short runs."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import train
from ddp_smoke import Failure
from ddp_smoke.scripts import refuse_script
from train import Config, load_task

PROJECT = Path(__file__).resolve().parent.parent
SLICED_TASK = PROJECT / "ddp_smoke" / "sliced_task.py"


def read_task(argv: list[str]) -> tuple[SimpleNamespace, Config]:
    """The task is imported anew each time, so that its globals start as they do in a real run."""

    def load(path: Path | None) -> SimpleNamespace:
        if path:
            refuse_script(path)
        return load_task(path or PROJECT / "train.py")

    try:
        with patch.object(train, "load_task", load):
            return train.read_settings(argv)[:2]
    except (Exception, SystemExit) as error:
        raise Failure(str(error) if isinstance(error, Failure) else train.explain(error)) from None


def as_flags(small: Config, real: Config) -> list[str]:
    changed = {name: value for name, value in vars(small).items() if value != vars(real)[name] or name == "best_mode"}
    return [f"--{name}={value}" for name, value in changed.items()]


def made_small(real: Any) -> Any:
    """Each step has at most two micro-batches, and a + b rounds as b + a does, so Adam has no rounding to amplify."""
    micro = min(4 if real.drop_last else 5, real.micro_batch_size or real.batch_size)
    batch = min(real.batch_size, 2 * micro if real.drop_last or micro == 1 else 2 * micro - 1)  # uneven, if it may be
    lr = min(real.lr, 0.01)  # one that is meant for a huge batch must not blow up on a tiny one
    return replace(
        real,
        task=SLICED_TASK,
        batch_size=batch,
        micro_batch_size=(batch + 1) // 2 if batch > 3 else micro,
        micro_batch_budget=None,
        epochs=2,
        max_steps=8,  # a stream needs it
        max_hours=None,
        lr=lr,
        min_lr=min(real.min_lr, lr),
        warmup_steps=min(real.warmup_steps, 2),
        validate_every=1,
        validate_every_steps=None,
        best_by="train/loss",
        patience=None,
        checkpoint_every=6,  # in the middle of the second epoch
        keep=2,  # so that one checkpoint before the last is there to resume
        device="cpu",
        precision="fp32",
        compile=False,
        workers=0,
    )
