"""Ranks report to the store before torch waits for them, so that a missing, doubled or misinformed one has a name."""

from __future__ import annotations

import fcntl
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch.distributed as dist

from ddp_extras import UserError

SIOCGIFADDR = 0x8915  # asks Linux for an interface's address


class Member(NamedTuple):
    rank: int
    size: int  # of the world, as this process was told
    host: str
    ip: str
    pid: int


def polling(timeout: float, status: Callable[[], str], advice: str) -> Iterator[None]:
    """Yield until the caller leaves its loop, saying now and then what it waits for."""
    start, next_reminder = time.monotonic(), min(10, timeout / 3)
    while (waited := time.monotonic() - start) < timeout:
        yield
        if waited > next_reminder:
            print(f"Waiting ({waited:.0f} s): {status()}.", flush=True)
            next_reminder *= 2
        time.sleep(min(1, 0.005 + waited / 20))
    raise UserError(f"Gave up after {timeout:g} s (--timeout): {status()}.\n{advice}")


def reach_store(address: str, port: int, timeout: float) -> socket.socket:
    """A plain connection, since torch's client prints pages of C++ frames while it cannot connect."""
    errors: list[Exception] = []
    where = f"MASTER_ADDR={address} MASTER_PORT={port}"
    advice = "Check that rank 0 started, that MASTER_ADDR names its host, and that no firewall closes MASTER_PORT."
    waits = polling(timeout, lambda: f"cannot reach rank 0 at {where} ({errors[-1]})", advice)
    while True:
        next(waits)
        try:
            return socket.create_connection((address, port), min(timeout / 2, 5))
        except (OSError, UnicodeError) as error:
            errors.append(error)


def call_roll(server: dist.Store, me: Member, timeout: float, has_met: bool) -> tuple[dist.Store, list[Member]]:
    """Return this attempt's part of the store, and its members. Keys outlive restarts, and a sweep's trials."""
    store: Any = None
    joined = None
    outlives_ranks = has_met or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"

    def members() -> list[Member]:
        return sorted(Member(*json.loads(line)) for line in store.get("members").splitlines())

    def status() -> str:
        present = {member.rank: f"rank {member.rank} from {member.host}" for member in members()}
        missing = [rank for rank in range(me.size) if rank not in present]
        roster = ", ".join(list(present.values())[:16])
        return f"{len(present)} of {me.size} ranks joined ({roster}); missing ranks: {missing[:64]}"

    server.add("attempt", me.rank == 0)
    advice = "They never started, crashed, or got another MASTER_ADDR or MASTER_PORT. Start them all with torchrun."
    for _ in polling(timeout, status, advice):
        attempt = server.add("attempt", 0)
        store = dist.PrefixStore(f"attempt {attempt}", server)
        if attempt != joined:
            if outlives_ranks and store.check(["closed"]):
                continue  # rank 0 has yet to open the new attempt
            store.append("members", json.dumps(me) + "\n")  # JSON, as anyone can write to the store
            joined = attempt
        if me.rank == 0 and (len(present := members()) >= me.size or find_conflict(present, outlives_ranks)):
            store.set("closed", "yes")  # the others read the list only once, now
        if store.check(["closed"]):
            break
    present = members()
    if conflict := find_conflict(present, outlives_ranks):
        raise UserError(conflict)
    return store, present


def find_conflict(members: list[Member], may_repeat: bool) -> str:
    for one, other in pairwise(members):
        if one.size != other.size:
            sides = " and ".join(f"WORLD_SIZE={m.size} for rank {m.rank} on {m.host}" for m in (one, other))
            return f"Ranks disagree: {sides}. Give every rank the same value."
        if one.rank == other.rank and not may_repeat:
            sides = " and ".join(f"pid {m.pid} on {m.host}" for m in (one, other))
            return f"Two processes are rank {one.rank}: {sides}. Use one launcher, and one RANK each."
    return ""


def gloo_interface(members: list[Member]) -> str | None:
    """The interface that reaches the others. Gloo's own guess, from the host name, is often 127.0.1.1."""
    addresses = {member.ip for member in members}
    if len(addresses) == 1:
        return socket.if_indextoname(1)  # loopback
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((min(addresses - {"127.0.0.1"}), 9))  # this picks a route, and sends nothing
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                address = fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24]
                if socket.inet_ntoa(address) == probe.getsockname()[0]:
                    return name
    return None
