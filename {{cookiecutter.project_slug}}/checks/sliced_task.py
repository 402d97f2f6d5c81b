"""The task file that smoke.py gives to train.py."""

from typing import Any

from checks.wrapping import SlicedTask

Options = SlicedTask.current.whole.Options
globals().update(SlicedTask.current.functions())


def __getattr__(name: str) -> Any:
    """Other names of the real task, which an edited recipe may use."""
    return getattr(SlicedTask.current.whole.module, name)
