"""Mistakes in the settings, named before any work starts."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any, get_type_hints

import yaml

from ddp_extras import UserError

LARGEST_YAML = 100_000  # bytes
MOST_YAML_VALUES = 10_000
MOST_YAML_ALIASES = 10  # of lists and mappings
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
            limits = f"{LARGEST_YAML:,} bytes, {MOST_YAML_VALUES:,} values and {MOST_YAML_ALIASES} aliases of lists"
            raise UserError(f"{path} is too large for a settings file, whose limits are {limits}.")
        texts = yaml.load(content, yaml.BaseLoader)
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the settings in {path}: {error}") from None
    if texts and not isinstance(texts, dict):
        raise UserError(f"{path} must hold lines of the form 'name: value', with a space after the colon.")
    pairs = getattr(yaml.compose(content, yaml.BaseLoader), "value", [])  # YAML itself keeps a repeated key's last
    for name, count in Counter(key.value.replace("-", "_") for key, _ in pairs).items():
        if count > 1:
            raise UserError(f"'{name}' is given twice in {path}. Keep one.")
    return {name.replace("-", "_"): text for name, text in (texts or {}).items()}


def is_modest_yaml(content: bytes) -> bool:
    """Aliases of aliases can make a small file take minutes to read."""
    events = list(islice(yaml.parse(content, yaml.BaseLoader), MOST_YAML_VALUES + 1))
    lists = {event.anchor for event in events if isinstance(event, yaml.CollectionStartEvent)}
    aliases = [event for event in events if isinstance(event, yaml.AliasEvent) and event.anchor in lists]
    return len(events) <= MOST_YAML_VALUES and len(aliases) <= MOST_YAML_ALIASES


def checked_options(options: Any, config: Any, texts: dict[str, Any], argv: Sequence[str] = ()) -> Any:
    """Return the task's Options class, ready to be filled from `texts` and `argv`."""
    if not is_dataclass(options):
        raise UserError("The task's Options must be a dataclass. Put @dataclass above it, and give each field a type.")
    kinds, flags = get_type_hints(options), {word.partition("=")[0] for word in argv}
    for name, default in defaults_of(options).items():
        if hasattr(config, name):
            raise UserError(f"The task's option '{name}' is already a setting of train.py. Rename it in Options.")
        is_given = name in texts or flags & {flag(name), flag(f"no_{name}"), "-h", "--help"}
        if default is MISSING and options.__dataclass_fields__[name].init and not is_given:
            raise UserError(f"The task's option '{name}' has no default. Pass {flag(name)}, or set it in config.yaml.")
        if kinds[name] in (list, tuple) and isinstance(default, kinds[name]) and default:
            options.__annotations__[name] = kinds[name][type(default[0])]  # the default shows the items' type
        if name in texts and str(texts[name]).replace("'", "") == str(default).replace("'", ""):
            del texts[name]  # so that a default of any type, such as a dict, survives being stored as text
    for name, kind in (kinds | get_type_hints(config)).items() if texts["config"] else ():
        text = None if flag(name) in flags else texts.get(name)
        if kind in (str, str | None) and isinstance(text, list | dict):
            raise UserError(f"{flag(name)} takes one text, but got {text}. If that is the text, put it in quotes.")
        if kind in (Path, Path | None) and "$" in str(text) and not Path(str(text)).expanduser().exists():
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
