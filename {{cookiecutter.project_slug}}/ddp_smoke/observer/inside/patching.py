"""Replacing the functions of libraries, now or when they are imported."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator. The function takes the place of `owner.name`, and gets the old one as its first argument."""

    def decorate(new: Callable[..., Any]) -> None:
        old = getattr(owner, name)
        setattr(owner, name, functools.wraps(old)(lambda *arguments, **keywords: new(old, *arguments, **keywords)))

    return decorate


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call action(module) as soon as it is imported, if it ever is."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, AfterImport(name, action))


class AfterImport:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self.name, self.action, self.is_searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader:

            @wrap(spec.loader, "exec_module")
            def _(execute: Callable[[Any], None], module: Any) -> None:
                execute(module)
                self.action(module)

        return spec
