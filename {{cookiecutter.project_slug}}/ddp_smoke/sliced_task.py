"""The task file that smoke.py gives to train.py."""

from typing import Any

from ddp_smoke.wrapping import WRAPPED, SlicedTask

before_step, build_collate = SlicedTask.current.before_step, SlicedTask.current.build_collate


def __getattr__(name: str) -> Any:
    """Every name of the real task, since an edited loop may use any."""
    value = getattr(SlicedTask.current.task, name)
    return getattr(SlicedTask.current, name) if name in WRAPPED and callable(value) else value
