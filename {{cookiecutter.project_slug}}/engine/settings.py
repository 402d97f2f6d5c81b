"""Settings: the defaults below, then config.yaml, then flags."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml

from engine.errors import UserError, say
from engine.task import Task, load_task

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def setting(default: Any, text: str, least: float = 0, free: bool = False) -> Any:
    """`least` bounds a number. A `free` setting may change when a run resumes."""
    return field(default=default, metadata={"help": text, "least": least, "free": free})


@dataclass
class Config:
    task: Path | None = setting(None, "the task file (task.py beside train.py)", free=True)
    config: Path | None = setting(None, "the settings file (config.yaml beside train.py)", free=True)
    out_dir: Path | None = setting(None, "the run's folder; a checkpoint in it is resumed (new, in runs/)", free=True)
    init_from: Path | None = setting(None, "a checkpoint whose weights start a new run", free=True)
    epochs: int = setting(10, "passes over the training data", least=1, free=True)
    max_steps: int | None = setting(None, "end after this many steps, if that comes first", least=1, free=True)
    max_hours: float | None = setting(None, "save and stop after this long, to be resumed", free=True)
    batch_size: int = setting(64, "samples per optimizer step, over all ranks", least=1)
    micro_batch_size: int | None = setting(None, "samples per forward pass (the batch / ranks)", least=1, free=True)
    drop_last: bool = setting(False, "leave out each epoch's last, short batch")
    optimizer: Literal["adamw", "adam", "sgd"] = setting("adamw", "unless the task builds its own")
    lr: float = setting(1e-3, "peak learning rate")
    momentum: float = setting(0.0, "for sgd")
    weight_decay: float = setting(0.0, "applied to every parameter")
    schedule: Literal["cosine", "constant", "step"] = setting("cosine", "the learning rate after warm-up")
    warmup_steps: int = setting(0, "steps over which the rate rises to --lr")
    decay_every: int = setting(10, "epochs between the step schedule's drops", least=1)
    decay_factor: float = setting(0.1, "what each drop multiplies the rate by")
    clip_norm: float | None = setting(None, "largest norm of the whole gradient")
    precision: Literal["fp32", "bf16", "fp16"] = setting("fp32", "of the forward pass")
    sync_batchnorm: bool = setting(False, "BatchNorm over all ranks, on accelerators")
    compile: bool = setting(False, "torch.compile the training step", free=True)
    validate_every: int = setting(1, "epochs between validations", least=1)
    validate_every_steps: int | None = setting(None, "steps between validations, in place of epochs", least=1)
    best_by: str = setting("val/loss", "the logged score that picks best.pt")
    best_mode: Literal["min", "max"] | None = setting(None, "which way is better (known for loss and accuracy)")
    patience: int | None = setting(None, "end after this many validations with no new best", least=1)
    checkpoint_every: int | None = setting(None, "steps between checkpoints, besides each epoch's", free=True)
    keep: int = setting(0, "how many of the newest checkpoints to keep as step-N.pt", free=True)
    seed: int = setting(0, "of every random draw")
    device: str = setting("auto", "auto, or a device type such as cpu or cuda", free=True)
    workers: int = setting(0, "loader processes per rank", free=True)
    pack_gb: float = setting(2.0, "largest split of in-memory graphs to copy for fast batching", free=True)
    timeout: float = setting(300.0, "seconds without progress before the run gives up", least=1, free=True)


def read_settings(flags: dict[str, Any], home: Path | None) -> tuple[Task, Config, Any]:
    """Return the task, the engine's settings and the task's options. `home` may hold config.yaml and task.py."""
    source = convert("config", flags.get("config"), Path | None) or existing(home, "config.yaml")
    given = (read_yaml(source) if source else {}) | flags
    given["task"] = convert("task", given.get("task"), Path | None) or existing(home, "task.py")
    task = load_task(given["task"])
    if not is_dataclass(task.Options):
        raise UserError("The task's Options must be a dataclass. Put @dataclass above it, and give each field a type.")
    declared = [*fields(Config), *fields(task.Options)]
    names = [f.name for f in declared]
    if "help" in flags:
        for f in declared:
            say(f"--{f.name.replace('_', '-'):22} {f.metadata.get('help', '')} [{given.get(f.name, f.default)}]")
        raise SystemExit(0)
    for name in [*names, *given]:
        if names.count(name) > 1:
            raise UserError(f"The task's option '{name}' is already a setting of train.py. Rename it in Options.")
        if name.startswith("no_") and name not in names and name[3:] in names and flags.get(name) is True:
            given |= unique([(name[3:], False), *flags.items()], "as a flag")
        elif name not in names:
            where = "" if name in flags else f" in {source}"
            raise UserError(f"Unknown setting '{name}'{where}. {suggest(name, declared)}")
    config = fill(Config, given | {"config": None})  # a run's config.yaml is whole, so it names no other
    if config.best_mode is None and not config.best_by.endswith(("loss", "accuracy")):
        raise UserError(f"Is a higher {config.best_by} better? Pass --best-mode max or --best-mode min.")
    if config.momentum and config.optimizer != "sgd" and not task.build_optimizer:
        raise UserError(f"--momentum is for --optimizer sgd, and {config.optimizer} would ignore it.")
    return task, config, fill(task.Options, given)


def suggest(name: str, declared: list[Field[Any]]) -> str:
    known = {text: f.name for f in declared for text in (f.metadata.get("help", ""), f.name)}
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"The nearest is --{known[nearest[0]].replace('_', '-')}; --help lists all."
    return "--help lists all. To add one, give the task's Options a field with a type."


def existing(folder: Path | None, name: str) -> Path | None:
    return folder / name if folder and (folder / name).exists() else None


def unique(pairs: list[tuple[str, Any]], where: str) -> dict[str, Any]:
    names = [name.replace("-", "_") for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"'{repeated[0]}' is given twice {where}. Keep one.")
    return {name: value for name, (_, value) in zip(names, pairs, strict=True)}


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    """A flag's value is its word, a list of its words, or True if it stands alone."""
    flags: list[tuple[str, list[str]]] = []
    for word in ("--help" if word == "-h" else word for word in argv):
        if word.startswith("--"):
            name, *value = word[2:].split("=", 1)
            flags.append((name, value))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise UserError(f"'{word}' belongs to no flag. Write settings as --name value; --help lists them.")
    return unique([(name, words[0] if len(words) == 1 else words or True) for name, words in flags], "as a flag")


def read_yaml(path: Path) -> dict[str, Any]:
    """Keep scalars as text, to be converted as flags are: YAML itself reads 1e-3 as text, 010 as 8 and no as false."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the settings in {path}: {error}") from None
    if root is not None and root.value and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of the form 'name: value', with a space after the colon.")
    construct, pairs = yaml.BaseLoader("").construct_object, root.value if root else []
    return unique([(str(key.value), construct(node)) for key, node in pairs], f"in {path}")


def fill(cls: Any, given: dict[str, Any]) -> Any:
    values, types = {}, get_type_hints(cls)
    for f in fields(cls):
        default, kind = f.default if f.default_factory is MISSING else f.default_factory(), types[f.name]
        if kind in (list, tuple):  # with no item type given, the default shows it
            kind = kind[type(default[0]) if isinstance(default, kind) and default else str]
        if f.name in given and given[f.name] != str(default):  # a default of any type survives being stored as text
            value = values[f.name] = convert(f.name, given[f.name], kind)
            if isinstance(value, int | float) and value < f.metadata.get("least", -math.inf):
                raise UserError(f"--{f.name.replace('_', '-')} must be at least {f.metadata['least']}, not {value}.")
        elif default is MISSING:
            raise UserError(f"The task needs --{f.name.replace('_', '-')}, which has no default.")
    return cls(**values)


def convert(name: str, value: Any, kind: Any) -> Any:
    inner, origin = get_args(kind), get_origin(kind)
    if type(None) in inner and origin is not Literal:
        kind = next(kind for kind in inner if kind is not type(None))
        blank = value == "" and name not in ("task", "out_dir")  # an unset shell variable must not mean the default
        return None if blank or str(value).lower() in ("~", "null", "none") else convert(name, value, kind)
    if origin in (list, tuple):
        items = value if isinstance(value, list) else [value]
        kinds = inner if len(inner) == len(items) and ... not in inner else inner[:1] * len(items)
        return origin(convert(name, item, kind) for item, kind in zip(items, kinds, strict=True))
    try:
        if kind is bool:
            return BOOLEANS[str(value).lower()]
        if origin is Literal:
            return {str(choice): choice for choice in inner}[str(value)]
        is_one_word = not isinstance(value, bool | list | dict) and (value != "" or kind is str)
        if is_one_word and (result := kind(str(value))) == result:  # NaN is not
            return result.expanduser().absolute() if kind is Path else result
    except (KeyError, TypeError, ValueError):
        pass
    expected = f"one of {', '.join(map(str, inner))}" if origin is Literal else f"one {getattr(kind, '__name__', kind)}"
    raise UserError(f"--{name.replace('_', '-')} takes {expected}, but got {'none' if value is True else repr(value)}.")


def plain_settings(config: Config, options: Any) -> dict[str, Any]:
    """Every setting as YAML and checkpoints store it."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if isinstance(value, int | float | None) else str(getattr(value, "value", value))

    return {f.name: plain(getattr(group, f.name)) for group in (config, options) for f in fields(group)}
