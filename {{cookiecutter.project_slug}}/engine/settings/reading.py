"""Settings: the defaults of Config and of the task's Options, then config.yaml, then flags."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.base.errors import UserError, say
from engine.settings.sources import each_once, read_flags, read_yaml
from engine.settings.task import Task, load_task
from engine.settings.values import (
    Settings,
    convert,
    defaults_of,
    fill,
    flag,
    help_texts,
    plain_defaults,
    plain_settings,
)


def read_settings(cls: Any, argv: Sequence[str] | None, home: Path | None) -> tuple[Task, Settings, Any]:
    """Return the task, an instance of `cls` and the task's options. `home` may hold config.yaml and task.py."""
    flags = read_flags(sys.argv[1:] if argv is None else argv)
    source = convert("config", flags.get("config"), Path | None) or existing(home, "config.yaml")
    from_file = read_yaml(source) if source else {}
    task_file = convert("task", (from_file | flags).get("task"), Path | None) or existing(home, "task.py")
    task = load_task(task_file)
    if "help" in flags:
        values = plain_defaults(cls, task.Options) | from_file
        for name, text in (help_texts(cls) | help_texts(task.Options)).items():
            say(f"{flag(name):24} {text} [{values[name]}]")
        raise SystemExit(0)
    refuse_unknown(from_file, cls, task, f" in {source}")
    return task, *settle(cls, task, from_file, flags | {"task": task_file, "config": source})


def settle(cls: Any, task: Task, stored: dict[str, Any], flags: dict[str, Any]) -> tuple[Settings, Any]:
    """Lay the flags over stored values, and return the settings and the task's options."""
    for name in defaults_of(cls).keys() & defaults_of(task.Options).keys():
        raise UserError(f"The task's option '{name}' is already a setting of train.py. Rename it in Options.")
    names = list(plain_defaults(cls, task.Options))
    flags = each_once([without_no(name, value, names) for name, value in flags.items()], "as a flag")
    refuse_unknown(flags, cls, task, "")
    config = fill(cls, stored | flags)
    refuse_contradictions(config, task)
    return config, fill(task.Options, stored | flags)


def without_no(name: str, value: Any, names: list[str]) -> tuple[str, Any]:
    """--no-drop-last means --drop-last false."""
    is_negated = value is True and name not in names and name.removeprefix("no_") in names
    return (name.removeprefix("no_"), False) if is_negated else (name, value)


def refuse_unknown(given: dict[str, Any], cls: Any, task: Task, where: str) -> None:
    known = plain_defaults(cls, task.Options)
    for name in given:
        if name in known:
            continue
        texts = help_texts(cls) | help_texts(task.Options)
        meanings = {text: setting for setting in texts for text in (texts[setting], setting)}
        advice = "--help lists all. To add one, give the task's Options a field with a type."
        if nearest := difflib.get_close_matches(name, meanings, n=1):
            advice = f"The nearest is {flag(meanings[nearest[0]])}; --help lists all."
        raise UserError(f"Unknown setting '{name}'{where}. {advice}")


def refuse_contradictions(config: Settings, task: Task) -> None:
    if config.best_mode is None and not config.best_by.endswith(("loss", "accuracy")):
        raise UserError(f"Is a higher {config.best_by} better? Pass --best-mode max or --best-mode min.")
    if config.momentum and config.optimizer != "sgd" and not task.build_optimizer:
        raise UserError(f"--momentum is for --optimizer sgd, and {config.optimizer} would ignore it.")
    if config.min_lr > config.lr:
        raise UserError(f"--min-lr {config.min_lr} is above --lr {config.lr}. Lower it.")
    if config.sync_batchnorm and config.deterministic:
        raise UserError("--sync-batchnorm adds numbers in an order that follows the ranks. Drop it or --deterministic.")


def best_mode(config: Settings) -> str:
    return config.best_mode or ("min" if config.best_by.endswith("loss") else "max")


def settings_summary(config: Settings, options: Any) -> str:
    """Every setting that is not a default, since a file that was made for another task can do harm unseen."""
    defaults = plain_defaults(config, options)
    changed = {name: value for name, value in plain_settings(config, options).items() if value != defaults[name]}
    shown = [f"{name} {value}" for name, value in changed.items() if name not in ("task", "config", "out_dir")]
    source = f"{config.config} and flags" if config.config else "flags"
    return f"Settings from {source}: {', '.join(shown) or 'all are defaults'}"


def existing(folder: Path | None, name: str) -> Path | None:
    return folder / name if folder and (folder / name).exists() else None
