"""Records each collective before it is entered, since gloo may abort, or pair the wrong calls, where NCCL hangs."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from ddp_smoke.observer.events import record, user_lines
from ddp_smoke.observer.inside.patching import wrap

# Each collective, with the argument whose size must be the same on all ranks.
COLLECTIVES = {
    **dict.fromkeys(["all_reduce", "broadcast", "reduce", "gather", "scatter"], "tensor"),
    **dict.fromkeys(["all_gather_into_tensor", "all_gather_single", "_all_gather_base"], "input_tensor"),
    **dict.fromkeys(["reduce_scatter_tensor", "reduce_scatter_single", "_reduce_scatter_base"], "input"),
    **dict.fromkeys(["all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"], ""),
    **dict.fromkeys(["barrier", "monitored_barrier", "all_to_all", "all_to_all_single", "all_gather_coalesced"], ""),
    "all_gather": "tensor_list",
    "reduce_scatter": "input_list",
    "all_reduce_coalesced": "tensors",
}
thread = threading.local()
before_each: list[Callable[[], None]] = []


def announce(name: str, group: Any, agreed: str = "", shown: str = "", **fields: Any) -> None:
    """`agreed` must be equal on all ranks of the group, and `shown` is the same in the user's terms."""
    import torch.distributed as dist

    try:
        group = group or dist.distributed_c10d._get_default_group()
        members = dist.get_process_group_ranks(group)
    except (ValueError, RuntimeError, KeyError):  # not in the group, or there is none: torch answers that itself
        return
    is_main = threading.current_thread() is threading.main_thread()
    fields = {"is_async": False, "is_in_main_thread": is_main, "stack": user_lines(), "members": members} | fields
    key = dist.distributed_c10d._world.pg_names.get(group)
    record("collective", name=name, group=f"{key} {members}", agreed=agreed, shown=shown or agreed, **fields)


def describe(name: str, given: dict[str, Any], size: Callable[[Any], Any]) -> str:
    tensors = given.get(COLLECTIVES[name], [])
    tensors = tensors if isinstance(tensors, list | tuple) else [tensors]
    parts = [f"{each.dtype} {size(each)}" for each in tensors if hasattr(each, "is_sparse") and not each.is_sparse]
    parts += [f"{key}={given[key]}" for key in ("src", "dst") if given.get(key)]
    return ", ".join(parts)


def watch(name: str, signature: inspect.Signature) -> Callable[..., Any]:
    def call(collective: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if getattr(thread, "is_inside", False):  # one collective is made of others
            return collective(*arguments, **keywords)
        given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
        for action in before_each:
            action()
        agreed = describe(name, given, lambda tensor: tensor.numel())
        shown = describe(name, given, lambda tensor: list(tensor.shape))
        announce(name, given.get("group"), agreed, shown, is_async=bool(given.get("async_op")))
        thread.is_inside = True
        try:
            return collective(*arguments, **keywords)
        finally:
            thread.is_inside = False

    return call


def install() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    for name in COLLECTIVES:
        if hasattr(dist, name):
            wrap(dist, name)(watch(name, inspect.signature(getattr(dist, name))))
            setattr(dist.distributed_c10d, name, getattr(dist, name))

    @wrap(dist, "destroy_process_group")
    def _(destroy: Callable[..., None], group: Any = None) -> None:
        if group in (None, dist.group.WORLD) and not sys.exc_info()[0]:
            record("ended")
        destroy(group)
