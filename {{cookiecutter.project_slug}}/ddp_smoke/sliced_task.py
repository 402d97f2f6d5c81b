"""The task file that smoke.py gives to train.py."""

from typing import Any

from ddp_smoke.wrapping import SlicedTask
from train import TASK_FUNCTIONS

before_step, build_collate = SlicedTask.current.before_step, SlicedTask.current.build_collate


def __getattr__(name: str) -> Any:
    """Every name of the real task, since an edited loop may use any."""
    value = getattr(SlicedTask.current.task.module, name)
    return getattr(SlicedTask.current, name, value) if name in TASK_FUNCTIONS and callable(value) else value
