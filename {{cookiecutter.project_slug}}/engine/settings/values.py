"""A setting's value: from the text that was typed to the type that its field declares, and back."""

from __future__ import annotations

import inspect
import math
import re
import sys
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from engine.base.errors import UserError

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
FREE = "may change when a run resumes"


@dataclass(frozen=True)
class Between:
    least: float
    most: float = math.inf


Settings = Any  # the recipe's Config, which the library cannot import
Kind = TypeVar("Kind")
Free = Annotated[Kind, FREE]
Count = Annotated[int, Between(1)]
Whole = Annotated[int, Between(0)]
Amount = Annotated[float, Between(0, sys.float_info.max)]
Limit = Annotated[float, Between(0)]  # inf is allowed
Share = Annotated[float, Between(0, 1)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def defaults_of(cls: Any) -> dict[str, Any]:
    return {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(cls)}


def free_names(cls: Any) -> set[str]:
    return {name for name, kind in get_type_hints(cls, include_extras=True).items() if FREE in get_args(kind)}


def help_texts(cls: Any) -> dict[str, str]:
    """Each field's help: its metadata's, or else the comment on its line."""
    try:
        comments = dict(re.findall(r"^ +(\w+): .*?  # (.*)", inspect.getsource(cls), re.MULTILINE))
    except (OSError, TypeError):  # the class was not written in a file
        comments = {}
    return {field.name: field.metadata.get("help", comments.get(field.name, "")) for field in fields(cls)}


def fill(cls: Any, given: dict[str, Any]) -> Any:
    """An instance of the dataclass, from those of the given texts that it has a field for."""
    values, kinds = {}, get_type_hints(cls, include_extras=True)
    for name, default in defaults_of(cls).items():
        kind = kinds[name]
        if kind in (list, tuple):  # with no item type given, the default shows it
            kind = kind[type(default[0]) if isinstance(default, kind) and default else str]
        if name in given and given[name] != str(default):  # a default of any type survives being stored as text
            values[name] = convert(name, given[name], kind)
        elif default is MISSING:
            raise UserError(f"The task needs {flag(name)}, which has no default.")
    return cls(**values)


def convert(name: str, value: Any, kind: Any) -> Any:
    inner, origin = get_args(kind), get_origin(kind)
    if origin is Annotated:
        return within_bounds(name, convert(name, value, inner[0]), inner[1:])
    if type(None) in inner and origin is not Literal:
        is_blank = value == "" and name not in ("task", "out_dir")  # an unset shell variable must not mean the default
        if is_blank or str(value).lower() in ("~", "null", "none"):
            return None
        return convert(name, value, next(kind for kind in inner if kind is not type(None)))
    if origin in (list, tuple):
        items = value if isinstance(value, list) else [value]
        has_kind_per_item = len(inner) == len(items) and ... not in inner
        kinds = inner if has_kind_per_item else inner[:1] * len(items)
        return origin(convert(name, item, kind) for item, kind in zip(items, kinds, strict=True))
    try:
        return convert_word(value, kind)
    except (KeyError, TypeError, ValueError):
        expected = f"of {', '.join(map(str, inner))}" if origin is Literal else getattr(kind, "__name__", kind)
        seen = "none" if value is True else repr(value)
        raise UserError(f"{flag(name)} takes one {expected}, but got {seen}.") from None


def convert_word(value: Any, kind: Any) -> Any:
    if kind is bool:
        return BOOLEANS[str(value).lower()]
    if get_origin(kind) is Literal:
        return {str(choice): choice for choice in get_args(kind)}[str(value)]
    if isinstance(value, bool | list | dict) or (value == "" and kind is not str):
        raise ValueError("not one word")
    result = kind(str(value))
    if isinstance(result, float) and math.isnan(result):
        raise ValueError("not a number")
    return result.expanduser().absolute() if kind is Path else result


def within_bounds(name: str, value: Any, notes: tuple[Any, ...]) -> Any:
    for bounds in notes:
        if isinstance(bounds, Between) and value < bounds.least:
            raise UserError(f"{flag(name)} must be at least {bounds.least}, not {value}.")
        if isinstance(bounds, Between) and value > bounds.most:
            raise UserError(f"{flag(name)} must be finite, and at most {bounds.most:.3g}, not {value}.")
    return value


def plain_value(value: Any) -> Any:
    """As YAML and checkpoints store it."""
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if isinstance(value, int | float | None):
        return value
    return str(getattr(value, "value", value))  # an Enum has a value


def all_settings(*groups: Any) -> dict[str, Any]:
    return {field.name: getattr(group, field.name) for group in groups for field in fields(group)}


def plain_settings(*groups: Any) -> dict[str, Any]:
    return {name: plain_value(value) for name, value in all_settings(*groups).items()}


def plain_defaults(*groups: Any) -> dict[str, Any]:
    return {name: plain_value(default) for group in groups for name, default in defaults_of(group).items()}
