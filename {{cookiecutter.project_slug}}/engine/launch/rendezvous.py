"""Rendezvous: reach the store and hold a roll-call, so that a missing or doubled rank has a name."""

from __future__ import annotations

import json
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from engine.base.errors import UserError, listed, say
from engine.launch.devices import Member
from engine.launch.place import LOOPBACK, Place
from engine.launch.watchdog import Watchdog

FOREVER = timedelta(days=7)  # for torch's own time-outs: the watchdog decides, since it can tell slow from stuck


def polling(watchdog: Watchdog, status: Callable[[], str], advice: str) -> Iterator[None]:
    """Yield until the caller leaves its loop, saying now and then what it waits for."""
    start, next_word = time.monotonic(), min(10, watchdog.timeout / 3)
    while time.monotonic() - start < watchdog.timeout:
        watchdog.beat("meeting the other ranks")
        yield
        waited = time.monotonic() - start
        if waited > next_word:
            say(f"Waiting ({waited:.0f} s): {status()}.")
            next_word *= 2
        time.sleep(min(watchdog.period * 2, watchdog.period / 40 + waited / 20))
    raise UserError(f"Gave up after {watchdog.timeout:g} s (--timeout): {status()}.\n{advice}")


def open_store(place: Place, me: Member, watchdog: Watchdog) -> dist.Store:
    if multiprocessing.parent_process() and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("mp.spawn ran inside torchrun, so ranks are doubled. Drop mp.spawn, and call main() directly.")
    where = f"MASTER_ADDR={place.address} MASTER_PORT={place.port}"
    server = serve_store(place, where) if place.rank == 0 and not place.agent_store else None
    errors: list[Exception] = []
    advice = "Check that rank 0 started, that MASTER_ADDR names its host, and that no firewall closes MASTER_PORT."
    for _ in polling(watchdog, lambda: f"rank {me.rank} cannot reach rank 0 at {where} ({errors[-1]})", advice):
        try:
            with socket.create_connection((place.address, place.port), min(watchdog.timeout / 2, 5)) as probe:
                me.ip = probe.getsockname()[0]
            break
        except (OSError, UnicodeError) as error:
            errors.append(error)
    watchdog.beat(f"waiting for an answer from {where}, where another program may be listening")
    return server or store_client(place)


def serve_store(place: Place, where: str) -> dist.Store:
    """The store has no authentication, so on one machine it listens on loopback alone."""
    interface = LOOPBACK if place.address == LOOPBACK else ""
    with_ipv6 = place.address != LOOPBACK and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if with_ipv6 else socket.AF_INET
    try:
        listener = socket.create_server((interface, place.port), family=family, dualstack_ipv6=with_ipv6).detach()
    except OSError as error:
        advice = "Another job, or a second rank 0, has that port. Choose another MASTER_PORT, and use one launcher."
        raise UserError(f"Rank 0 cannot listen at {where}: {error.strerror}.\n{advice}") from None
    libuv = torch.__version__ >= "2.8" and os.name == "posix"  # before that, it could not take over a socket
    return dist.TCPStore(LOOPBACK, place.port, None, True, FOREVER, master_listen_fd=listener, use_libuv=libuv)


def store_client(place: Place) -> dist.Store:
    return dist.TCPStore(place.address, place.port, timeout=FOREVER)


def roll_call(store: dist.Store, place: Place, me: Member, watchdog: Watchdog) -> tuple[int, list[Member]]:
    """Return this attempt's number and members. Keys outlive torchrun's restarts, so rank 0 opens a new attempt."""
    joined = None
    room: Any = None

    def status() -> str:
        return roll_status(read_members(room), me.size)

    if me.rank == 0:
        store.add("attempt", 1)
    advice = f"They never started, crashed, or were not given {place.address}:{place.port}. Start all with torchrun."
    for _ in polling(watchdog, status, advice):
        attempt = store.add("attempt", 0)
        room = dist.PrefixStore(f"attempt{attempt}", store)
        if attempt != joined and place.agent_store and room.check(["closed"]):
            continue  # that was an earlier attempt
        if attempt != joined:
            room.append("members", json.dumps(asdict(me)) + "\n")  # JSON, as anyone can write to the store
            joined = attempt
        if me.rank == 0:  # the others read the list once, when it is closed
            members = read_members(room)
            if len(members) == me.size or roll_conflict(members, place):
                room.set("closed", "yes")
        if room.check(["closed"]):
            break
    members = read_members(room)
    if conflict := roll_conflict(members, place):
        raise UserError(conflict)
    return attempt, members


def read_members(room: Any) -> list[Member]:
    members = [Member(**json.loads(line)) for line in room.get("members").splitlines()]
    return sorted(members, key=lambda member: member.rank)


def roll_status(members: list[Member], size: int) -> str:
    missing = sorted(set(range(size)) - {member.rank for member in members})
    present = listed((f"rank {member.rank} from {member.host}" for member in members), most=16)
    return f"{len(members)} of {size} ranks joined ({present}); missing ranks: [{listed(missing, most=64)}]"


def roll_conflict(members: list[Member], place: Place) -> str:
    for one, other in pairwise(members):
        if one.size != other.size:
            sides = " and ".join(f"WORLD_SIZE={m.size} for rank {m.rank} on {m.host}" for m in (one, other))
            return f"Ranks disagree: {sides}. Give every rank the same value."
        if one.rank == other.rank and not place.agent_store:
            sides = " and ".join(f"pid {m.pid} on {m.host}" for m in (one, other))
            return f"Two processes are rank {one.rank}: {sides}. Use one launcher, and one RANK each."
    return ""


def gloo_interface(members: list[Member]) -> str | None:
    """The interface that reaches the others. Gloo's own guess, from the host name, is often 127.0.1.1."""
    addresses = {member.ip for member in members}
    if len(addresses) == 1:
        return socket.if_indextoname(1) if os.name == "posix" else None  # loopback
    if sys.platform != "linux":
        return None
    import fcntl

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((min(addresses - {LOOPBACK}), 9))  # this picks a route, and sends nothing
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                address = fcntl.ioctl(probe, 0x8915, name.encode().ljust(40, b"\0"))[20:24]  # SIOCGIFADDR
                if socket.inet_ntoa(address) == probe.getsockname()[0]:
                    return name
    return None
