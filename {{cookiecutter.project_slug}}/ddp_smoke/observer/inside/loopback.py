"""Whatever address and port the command names, its processes meet on this machine's loopback, on a free port."""

from __future__ import annotations

import dataclasses
import os
import socket
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ddp_smoke.observer import events
from ddp_smoke.observer.inside.gpus import provide
from ddp_smoke.observer.inside.patching import after_import, wrap

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def port_for(asked: int) -> int:
    """The first process to ask chooses for all. So a busy port does no harm, and its owner is never contacted."""
    folder = Path(os.environ[events.FOLDER])
    port = free_port()
    with suppress(FileExistsError):
        os.symlink(str(port), folder / f"port-{asked or port}")
    port = int(os.readlink(folder / f"port-{asked or port}"))
    with suppress(FileExistsError):
        os.symlink(str(port), folder / f"port-{port}")  # a script may pass on store.port
    return port


def keep_gloo_here() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def open_store(old: Any, self: Any, *arguments: Any, **keywords: Any) -> None:
    names = "host_name port world_size is_master timeout wait_for_workers multi_tenant master_listen_fd use_libuv"
    keywords |= dict(zip(names.split(), arguments, strict=False))
    keywords |= {"host_name": LOOPBACK, "port": port_for(keywords["port"])}
    if keywords.get("is_master"):
        keywords["master_listen_fd"] = None
        if (
            torch.__version__ >= "2.4" and torch.__version__ < "2.8"
        ):  # libuv is the default from 2.4, but cannot take a socket until 2.8
            keywords["use_libuv"] = False
        with suppress(OSError):  # the command serves this port already, and torch shares it or refuses
            keywords["master_listen_fd"] = socket.create_server((LOOPBACK, keywords["port"])).detach()
    old(self, **keywords)


def open_file_store(old: Any, self: Any, file_name: str, *arguments: Any, **keywords: Any) -> None:
    """The script's own file may be one that a real job is using."""
    name = f"store-{zlib.crc32(os.fsencode(os.path.abspath(file_name)))}"
    old(self, os.path.join(os.environ[events.FOLDER], name), *arguments, **keywords)


def patch_torchrun(api: Any) -> None:
    @wrap(api, "launch_agent")
    def _(old: Any, config: Any, *arguments: Any, **keywords: Any) -> Any:
        events.record("torchrun", nodes=config.min_nodes, processes=config.nproc_per_node)
        provide(config.nproc_per_node)
        events.record("waits_for_children")
        port = config.rdzv_endpoint.rpartition(":")[2]
        is_static = config.rdzv_backend == "static"
        one_node = dataclasses.replace(
            config,
            min_nodes=1,
            max_nodes=1,
            max_restarts=0,
            local_addr=LOOPBACK,
            rdzv_backend="static" if is_static else "c10d",
            rdzv_endpoint=f"{LOOPBACK}:{port if port.isdigit() else 29400}",
            rdzv_configs={"rank": 0} if is_static else {"is_host": True},
        )
        return old(one_node, *arguments, **keywords)


def install() -> None:
    keep_gloo_here()
    wrap(dist.TCPStore, "__init__")(open_store)
    wrap(dist.FileStore, "__init__")(open_file_store)
    after_import("accelerate.utils.other", lambda other: wrap(other, "is_port_in_use")(lambda *_, **__: False))
    after_import("torch.distributed.launcher.api", patch_torchrun)
