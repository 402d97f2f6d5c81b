"""What smoke prints: a verdict, the user's line, what goes wrong on real GPUs, and the lines that fix it."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass
from typing import Literal

from ddp_smoke.observer.source import text_at


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "FAIL", "note", "skip"]  # a FAIL is certain, and a guess is a note
    text: str
    at: tuple[str, ...] = ()  # the user's lines, as file:line
    fix: str = ""  # code

    def __str__(self) -> str:
        parts = [self.text, *map(shown, filter(None, self.at))]
        parts += [f"Fix:\n{textwrap.indent(self.fix, '    ')}"] if self.fix else []
        return f"{self.verdict:6}" + "\n".join(parts).replace("\n", "\n      ")


def short_place(place: str) -> str:
    return place if os.path.relpath(place).startswith("..") else os.path.relpath(place)


def shown(place: str) -> str:
    return f"{short_place(place)}: {text_at(place)}"
