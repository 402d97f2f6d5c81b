"""Where settings are typed: flags, and a YAML file. Both give text, which is converted in one way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from engine.base.errors import UserError

LARGEST_YAML = 100_000  # bytes
MOST_YAML_VALUES = 10_000
DEEPEST_YAML = 5


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    """A flag's value is its word, a list of its words, or True if it stands alone."""
    flags: list[tuple[str, list[str]]] = []
    for word in argv:
        if word == "-h":
            flags.append(("help", []))
        elif word.startswith("--"):
            name, *value = word[2:].split("=", 1)
            flags.append((name, value))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise UserError(f"'{word}' belongs to no flag. Write settings as --name value; --help lists them.")
    return each_once([(name, flag_value(words)) for name, words in flags], "as a flag")


def flag_value(words: list[str]) -> Any:
    if not words:
        return True
    return words[0] if len(words) == 1 else words


def each_once(pairs: list[tuple[str, Any]], where: str) -> dict[str, Any]:
    pairs = [(name.replace("-", "_"), value) for name, value in pairs]
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise UserError(f"'{name}' is given twice {where}. Keep one.")
    return dict(pairs)


def read_yaml(path: Path) -> dict[str, Any]:
    """Keep scalars as text, to be converted as flags are: YAML itself reads 1e-3 as text, 010 as 8 and no as false."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_YAML + 1)
        if len(content) > LARGEST_YAML or not is_modest_yaml(content):
            raise UserError(
                f"{path} is too much for a settings file, whose limits are {LARGEST_YAML:,} bytes, "
                f"{MOST_YAML_VALUES:,} values with aliases written out, and {DEEPEST_YAML} levels of nesting."
            )
        root = yaml.compose(content, yaml.BaseLoader)
        if root is None or not root.value:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold lines of the form 'name: value', with a space after the colon.")
        construct = yaml.BaseLoader("").construct_object
        return each_once([(str(key.value), construct(node)) for key, node in root.value], f"in {path}")
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the settings in {path}: {error}") from None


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
