"""Starting the ranks, joining them over gloo in place of NCCL, and wrapping the model."""

from __future__ import annotations

import inspect
import json
import multiprocessing.process
import os
import sys
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_smoke.observer import events
from ddp_smoke.observer.inside import gpus
from ddp_smoke.observer.inside.lifetime import report_position
from ddp_smoke.observer.inside.loopback import keep_gloo_here
from ddp_smoke.observer.inside.patching import after_import, wrap

ON_ONE_TENSOR = {"all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"}


def by_name(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(function).parameters, arguments, strict=False)) | keywords


def meeting(given: dict[str, Any]) -> dict[str, Any]:
    """Who this process says it is, and where it looks for the others, by init_process_group's own rules."""
    url = urlparse(given.get("init_method") or ("store://" if given.get("store") else "env://"))
    found: dict[str, Any] = {}
    for name in ("rank", "world_size"):
        fallback = dict(parse_qsl(url.query)).get(name, os.environ.get(name.upper(), "-1"))
        found[name] = int(fallback if given.get(name, -1) in (-1, None) else given[name])
    if url.scheme == "env":
        return found | {"host": os.environ.get("MASTER_ADDR"), "port": os.environ.get("MASTER_PORT")}
    return found | {"host": url.hostname, "port": url.port and str(url.port)}


def on_gloo(given: dict[str, Any]) -> dict[str, Any]:
    keep_gloo_here()
    if (index := gpus.index_of(given.get("device_id"))) is not None:
        gpus.name_of(index)
    return {name: value for name, value in given.items() if name not in ("device_id", "pg_options")} | {
        "backend": "gloo"
    }


def join(old: Any, *arguments: Any, **keywords: Any) -> None:
    given = by_name(old, arguments, keywords)
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    settings = on_gloo(given)
    report_position(os.getpid())
    events.record(
        "joining",
        **meeting(given),
        **gpus.launcher(),
        is_child=multiprocessing.parent_process() is not None,
        is_nccl="nccl" in str(given.get("backend") or "nccl").lower(),
        agent_port=gpus.AT_THE_START.get("MASTER_PORT") if has_agent else None,
    )
    old(**settings)
    gpus.provide(dist.get_world_size())
    events.record("joined", rank=dist.get_rank(), size=dist.get_world_size())


def flattened(old: Any, *arguments: Any, **keywords: Any) -> Any:
    """NCCL takes any shapes with the right numbers of elements, and gloo does not."""
    given = by_name(old, arguments, keywords)
    output, input = list(inspect.signature(old).parameters)[:2]
    return old(**given | {output: given[output].view(-1), input: given[input].reshape(-1)})


def patch_groups() -> None:
    c10d = dist.distributed_c10d
    wrap(c10d, "init_process_group")(join)
    wrap(c10d, "new_group")(lambda old, *arguments, **keywords: old(**on_gloo(by_name(old, arguments, keywords))))
    for module in filter(None, [dist, sys.modules.get("torch.distributed.device_mesh")]):
        vars(module).update(init_process_group=c10d.init_process_group, new_group=c10d.new_group)

    @wrap(c10d, "barrier")
    def _(old: Any, *arguments: Any, **keywords: Any) -> Any:
        return old(**by_name(old, arguments, keywords) | {"device_ids": None})

    @wrap(c10d, "all_gather")
    def _(old: Any, tensor_list: Any, tensor: Any, *arguments: Any, **keywords: Any) -> Any:
        outputs = [each.view_as(tensor) if each.numel() == tensor.numel() else each for each in tensor_list]
        return old(outputs, tensor, *arguments, **keywords)

    @wrap(c10d, "all_reduce")
    def _(old: Any, tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        if op == dist.ReduceOp.AVG and tensor.is_floating_point():  # an older gloo has no average
            tensor.data.div_(abs(dist.get_world_size(group)))
            op = dist.ReduceOp.SUM
        return old(tensor, op, group, async_op)

    vars(dist).update(barrier=c10d.barrier, all_gather=c10d.all_gather, all_reduce=c10d.all_reduce)
    for name in vars(c10d).keys() & ON_ONE_TENSOR:
        wrap(c10d, name)(flattened)
        setattr(dist, name, getattr(c10d, name))
    gpus.for_scripts(dist, "is_nccl_available", lambda: True)
    if is_available := getattr(dist, "is_backend_available", None):
        gpus.for_scripts(dist, "is_backend_available", lambda name: name == "nccl" or is_available(name))


def patch_spawn() -> None:
    spawn: Any = sys.modules["torch.multiprocessing.spawn"]

    @wrap(spawn, "start_processes")
    def _(old: Any, *arguments: Any, **keywords: Any) -> Any:
        count = by_name(old, arguments, keywords).get("nprocs", 1)
        gpus.provide(count)
        os.environ[gpus.SPAWN] = json.dumps({"count": count, "at": next(iter(events.user_lines()), "")})
        try:
            return old(*arguments, **keywords)
        finally:
            os.environ.pop(gpus.SPAWN, None)

    def wait(old: Any, self: Any, timeout: float | None = None, *arguments: Any, **keywords: Any) -> Any:
        if timeout is not None:
            return old(self, timeout, *arguments, **keywords)
        events.record("waits_for_children")
        result = old(self, timeout, *arguments, **keywords)
        events.record("waited_for_children")
        return result

    torch.multiprocessing.start_processes = spawn.start_processes
    wrap(spawn.ProcessContext, "join")(wait)
    wrap(multiprocessing.process.BaseProcess, "join")(wait)


def wrap_model(old: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
    given = by_name(old, (self, *arguments), keywords)
    model = given["module"]
    for device in given.get("device_ids") or []:
        gpus.place(device)
    homes = dict(gpus.state.modules[part] for part in model.modules() if part in gpus.state.modules)
    homes.pop("", None)
    events.record("model_placed", gpus=homes)
    try:
        old(**given | {"device_ids": None, "output_device": None})
    except (RuntimeError, ValueError):
        tensors = [*model.named_parameters(), *model.named_buffers()]
        if names := [name for name, tensor in tensors if torch.nn.parameter.is_lazy(tensor)]:
            events.record("lazy", names=names)
        raise


def patch_lightning(parser: Any) -> None:
    @wrap(parser, "_sanitize_gpu_ids")  # Trainer(devices=4) asks for four
    def _(old: Any, indexes: list[int], *arguments: Any, **keywords: Any) -> Any:
        gpus.provide(max(indexes, default=0) + 1)
        return old(indexes, *arguments, **keywords)


def install() -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.utilities.device_parser", patch_lightning)
    patch_groups()
    patch_spawn()
    wrap(DistributedDataParallel, "__init__")(wrap_model)
    wrap(DistributedDataParallel, "_check_comm_hook")(
        lambda old, self, hook: None if "bf16" in hook.__name__ else old(self, hook)  # it would ask for NCCL's version
    )
