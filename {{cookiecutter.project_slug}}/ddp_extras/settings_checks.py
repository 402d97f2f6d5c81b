"""Mistakes in the settings, named before any work starts."""

from __future__ import annotations

import math
import sys
from collections import Counter
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import yaml

from ddp_extras import UserError

LARGEST_YAML = 100_000  # bytes
MOST_YAML_VALUES = 10_000
DEEPEST_YAML = 5
AT_LEAST_ONE = """epochs max_steps batch_size micro_batch_size decay_every validate_every validate_every_steps patience
    log_every""".split()
AT_LEAST_ZERO = """max_hours micro_batch_budget skip_bad_steps lr momentum weight_decay clip_norm ema_decay warmup_steps
    min_lr decay_factor checkpoint_every checkpoint_seconds keep seed workers pack_gb timeout""".split()
FINITE = ("lr", "momentum", "weight_decay", "min_lr", "decay_factor")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def defaults_of(settings: Any) -> dict[str, Any]:
    return {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(settings)}


def check_files(source: Path | None, flags: dict[str, Any]) -> None:
    """Check the settings file and the task's path, before they are opened."""
    texts = (read_yaml(source) if source else {}) | flags
    for name in ("task", "out_dir"):
        if texts.get(name) == "":  # an unset shell variable must not mean the default
            raise UserError(f"{flag(name)} takes one path, but got ''.")
    if str(texts.get("task")).lower() in ("none", "null", "~"):
        return
    path = Path(str(texts["task"])).expanduser().absolute()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"--task {path} is not a Python file. Give the path of the task's .py file.")
    imported = sys.modules.get(path.stem)
    if imported and not hasattr(imported, "load_data") and getattr(imported, "__file__", None) != str(path):
        raise UserError(f"The task {path} would hide Python's module '{path.stem}'. Rename the file.")


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_YAML + 1)
        if len(content) > LARGEST_YAML or not is_modest_yaml(content):
            raise UserError(
                f"{path} is too much for a settings file, whose limits are {LARGEST_YAML:,} bytes, "
                f"{MOST_YAML_VALUES:,} values with aliases written out, and {DEEPEST_YAML} levels of nesting."
            )
        texts = yaml.load(content, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the settings in {path}: {error}") from None
    if texts and not isinstance(texts, dict):
        raise UserError(f"{path} must hold lines of the form 'name: value', with a space after the colon.")
    pairs = getattr(yaml.compose(content, yaml.BaseLoader), "value", [])  # YAML itself keeps a repeated key's last
    for name, count in Counter(key.value.replace("-", "_") for key, _ in pairs).items():
        if count > 1:
            raise UserError(f"'{name}' is given twice in {path}. Keep one.")
    return {name.replace("-", "_"): text for name, text in (texts or {}).items()}


def is_modest_yaml(content: bytes) -> bool:
    """Aliases of aliases, or deep nesting, can make a small file take minutes to read."""
    values = 0
    sizes: dict[str | None, int] = {}  # of what each anchor stands for
    opened: list[tuple[str | None, int]] = []  # each open list or mapping's anchor, and the values before it
    for event in yaml.parse(content, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if values > MOST_YAML_VALUES or len(opened) > DEEPEST_YAML:
            return False
    return True


def checked_options(options: Any, config: Any, texts: dict[str, Any]) -> Any:
    """Return the task's Options class, ready to be filled from `texts`."""
    if not is_dataclass(options):
        raise UserError("The task's Options must be a dataclass. Put @dataclass above it, and give each field a type.")
    kinds = get_type_hints(options)
    for name, default in defaults_of(options).items():
        if hasattr(config, name):
            raise UserError(f"The task's option '{name}' is already a setting of train.py. Rename it in Options.")
        if kinds[name] in (list, tuple) and isinstance(default, kinds[name]) and default:
            options.__annotations__[name] = kinds[name][type(default[0])]  # the default shows the items' type
        if name in texts and str(texts[name]).replace("'", "") == str(default).replace("'", ""):
            del texts[name]  # so that a default of any type, such as a dict, survives being stored as text
    for name, kind in (kinds | get_type_hints(config)).items() if texts["config"] else ():
        text, allowed = texts.get(name), (kind, *get_args(kind))
        if kind in (str, str | None) and isinstance(text, list | dict):
            raise UserError(f"{flag(name)} takes one text, but got {text}. If that is the text, put it in quotes.")
        if Path in allowed and isinstance(text, str) and "$" in text and not Path(text).expanduser().exists():
            raise UserError(f"Nothing expands the $ in {text} in {texts['config']}. Write it out, or use {flag(name)}.")
    return options


def check_settings(config: Any, options: Any, task_builds_optimizer: bool) -> None:
    values = {name: getattr(group, name) for group in (config, options) for name in defaults_of(group)}
    for name, value in values.items():
        if isinstance(value, float) and (math.isnan(value) or (math.isinf(value) and name in FINITE)):
            raise UserError(f"{flag(name)} must be finite, not {value}.")
        least = 1 if name in AT_LEAST_ONE else 0 if name in AT_LEAST_ZERO else None
        if least is not None and value is not None and value < least:
            raise UserError(f"{flag(name)} must be at least {least}, not {value}.")
    if (config.ema_decay or 0) > 1:
        raise UserError(f"--ema-decay must be at most 1, not {config.ema_decay}.")
    if config.momentum and config.optimizer != "sgd" and not task_builds_optimizer:
        raise UserError(f"--momentum is for --optimizer sgd, and {config.optimizer} would ignore it.")
    if config.min_lr > config.lr:
        raise UserError(f"--min-lr {config.min_lr} is above --lr {config.lr}. Lower it.")
    if config.sync_batchnorm and config.deterministic:
        raise UserError("--sync-batchnorm adds numbers in an order that follows the ranks. Drop it or --deterministic.")
