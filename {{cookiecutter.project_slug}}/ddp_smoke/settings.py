"""The settings that smoke must know or change, from config.yaml and the flags. The others pass straight to train.py."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import yaml

import train
from ddp_smoke import Failure

PROJECT = Path(__file__).resolve().parent.parent
SLICED_TASK = PROJECT / "ddp_smoke" / "sliced_task.py"
SWITCHED_OFF = [
    "--precision",
    "fp32",
    "--no-compile",
    "--micro-batch-budget",
    "none",
    "--max-hours",
    "none",
    "--validate-every",
    "1",
    "--validate-every-steps",
    "none",
    "--best-mode",
    "min",
    "--patience",
    "none",
    "--checkpoint-every",
    "none",
    "--keep",
    "0",
]


@dataclass(frozen=True)
class Settings:
    """Each is the flag of that name."""

    task: Path | None
    config: Path | None
    epochs: int | None
    max_steps: int | None
    batch_size: int
    micro_batch_size: int | None
    shuffle: bool
    drop_last: bool
    lr: float
    min_lr: float
    clip_norm: float | None
    schedule: str
    warmup_steps: int
    best_by: str
    deterministic: bool
    allow_local: bool
    sync_batchnorm: bool
    workers: int

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items()]


def read_settings(argv: list[str]) -> Settings:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in (each.name.replace("_", "-") for each in fields(Settings)):
        parser.add_argument(f"--{name}", nargs="?", const="true")
        parser.add_argument(f"--no-{name}", dest=name.replace("-", "_"), action="store_false")
    flags = vars(parser.parse_known_args([re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), w) for w in argv])[0])
    beside = {path.stem: path for path in (PROJECT / "task.py", PROJECT / "config.yaml") if path.exists()}
    source = convert("config", (beside | flags).get("config"), "Path")
    try:
        in_file = dict(yaml.load(source.read_bytes(), yaml.BaseLoader) or {}) if source else {}
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise Failure(f"The settings in {source} cannot be read: {error}") from None
    texts = vars(train.Config()) | beside | {name.replace("-", "_"): text for name, text in in_file.items()}
    texts |= flags | {"config": source}
    return Settings(**{each.name: convert(each.name, texts[each.name], str(each.type)) for each in fields(Settings)})


def convert(name: str, value: Any, annotation: str) -> Any:
    text, kind = str(value), annotation.split()[0]
    if text.lower() in ("", "~", "null", "none"):
        return None
    if kind == "bool":
        return text.lower() in ("true", "yes", "on", "1")
    try:
        return (
            Path(text).expanduser().absolute()
            if kind == "Path"
            else {"int": int, "float": float, "str": str}[kind](text)
        )
    except ValueError:
        raise Failure(f"--{name.replace('_', '-')} takes one {kind}, but got {text!r}.") from None


def made_small(real: Settings) -> Settings:
    """Each step has at most two micro-batches, and a + b rounds as b + a does, so Adam has no rounding to amplify."""
    micro = min(4 if real.drop_last else 5, real.micro_batch_size or real.batch_size)
    batch = min(real.batch_size, 2 * micro if real.drop_last or micro == 1 else 2 * micro - 1)  # uneven, if it may be
    lr = min(real.lr, 0.01)  # one that is meant for a huge batch must not blow up on a tiny one
    return replace(
        real,
        task=SLICED_TASK,
        batch_size=batch,
        micro_batch_size=(batch + 1) // 2 if batch > 3 else micro,
        epochs=2,
        max_steps=8,  # a stream needs it
        lr=lr,
        min_lr=min(real.min_lr, lr),
        warmup_steps=min(real.warmup_steps, 2),
        best_by="train/loss",
        workers=0,
    )
