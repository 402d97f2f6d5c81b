"""Rendezvous: read this process's place from the launcher, and hold a roll-call, so that a missing rank has a name."""

from __future__ import annotations

import json
import multiprocessing
import os
import re
import socket
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from engine.devices import Member
from engine.errors import UserError, say

if sys.platform != "win32":
    import fcntl

LOOPBACK = "127.0.0.1"
LAUNCHERS = [  # in this order, because torchrun and mpirun inherit Slurm's variables
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # not SLURM_NTASKS, which sbatch sets for its one process
]


@dataclass
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    address: str = ""  # of the store where ranks meet; none for a lone process
    port: int = 0
    agent_store: bool = False  # torchrun serves the store, rather than rank 0


def read_place(env: Mapping[str, str]) -> Place:
    def number(name: str, least: int, most: int) -> int:
        if not env.get(name, "").strip().isdecimal() or not least <= int(env[name]) <= most:
            seen = f"{name}={env[name]!r}" if name in env else f"{name} is not set"
            raise UserError(f"{seen}, but this launch needs a whole number from {least} to {most} on each rank.")
        return int(env[name])

    names = next((pair for pair in LAUNCHERS if all(name in env for name in pair)), LAUNCHERS[0])
    if not any(name in env for name in names):
        return Place()
    size = number(names[1], 1, 1_000_000)
    place = Place(number(names[0], 0, size - 1), size, agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True")
    place.local_rank = number("LOCAL_RANK", 0, 1_000_000) if "LOCAL_RANK" in env else None
    if size == 1 and not place.agent_store:
        return place
    if names != LAUNCHERS[0]:  # mpirun and srun name no meeting place, so derive one that all ranks agree on
        job = [env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")]
        alone = str(size) in (env.get("OMPI_COMM_WORLD_LOCAL_SIZE"), env.get("MPI_LOCALNRANKS"))
        nodes = env.get("SLURM_STEP_NODELIST", "") if env.get("SLURM_PROCID") == str(place.rank) else ""
        first_node = re.sub(r"\[(\d+).*?\]", r"\1", nodes).split(",")[0]
        address = LOOPBACK if alone or (nodes and nodes == first_node) else first_node
        env = {"MASTER_ADDR": address, "MASTER_PORT": str(20000 + zlib.crc32(str(job).encode()) % 10000), **env}
    if not env.get("MASTER_ADDR"):
        raise UserError(f"{names[1]}={size}, but MASTER_ADDR is not set. Set it on each rank to rank 0's host.")
    place.address = LOOPBACK if env["MASTER_ADDR"] == "localhost" else env["MASTER_ADDR"]  # not ::1 for some ranks
    place.port = number("MASTER_PORT", 1, 65535)
    return place


def waiting(timeout: float, status: Callable[[], str], advice: str, beat: Callable[[str], None]) -> Iterator[None]:
    """Poll until the caller leaves the loop, saying now and then what it waits for."""
    start, next_word = time.monotonic(), min(10, timeout / 3)
    while (waited := time.monotonic() - start) < timeout:
        beat("meeting the other ranks")
        yield
        if waited > next_word:
            say(f"Waiting ({waited:.0f} s): {status()}.")
            next_word *= 2
        time.sleep(min(0.005 + waited / 20, 0.5))
    raise UserError(f"Gave up after {timeout:g} s (--timeout): {status()}.\n{advice}")


def open_store(place: Place, me: Member, timeout: float, beat: Callable[[str], None]) -> dist.Store:
    if multiprocessing.parent_process() and "TORCHELASTIC_RUN_ID" in os.environ:
        raise UserError("mp.spawn ran inside torchrun, so ranks are doubled. Drop mp.spawn, and call main() directly.")
    server, where = None, f"MASTER_ADDR={place.address} MASTER_PORT={place.port}"
    errors: list[Exception] = []
    if place.rank == 0 and not place.agent_store:
        try:  # the store has no authentication, so on one machine it listens on loopback alone
            both = place.address != LOOPBACK and socket.has_dualstack_ipv6()
            family, interface = socket.AF_INET6 if both else socket.AF_INET, LOOPBACK * (place.address == LOOPBACK)
            listener = socket.create_server((interface, place.port), family=family, dualstack_ipv6=both).detach()
        except OSError as error:
            advice = "Another job, or a second rank 0, has that port. Choose another MASTER_PORT, and use one launcher."
            raise UserError(f"Rank 0 cannot listen at {where}: {error.strerror}.\n{advice}") from None
        libuv = torch.__version__ >= "2.8" and os.name == "posix"  # before that, it could not take over a socket
        server = dist.TCPStore(LOOPBACK, place.port, None, True, master_listen_fd=listener, use_libuv=libuv)
    advice = "Check that rank 0 started, that MASTER_ADDR names its host, and that no firewall closes MASTER_PORT."
    for _ in waiting(timeout, lambda: f"rank {me.rank} cannot reach rank 0 at {where} ({errors[-1]})", advice, beat):
        try:
            with socket.create_connection((place.address, place.port), min(timeout / 2, 5)) as probe:
                me.ip = probe.getsockname()[0]
            break
        except (OSError, UnicodeError) as error:
            errors.append(error)
    beat(f"waiting for an answer from {where}, where another program may be listening")
    return server or store_client(place, timeout)


def store_client(place: Place, timeout: float) -> dist.Store:
    longer = timedelta(seconds=min(timeout + 60, 1e6))  # so that the watchdog acts first
    return dist.TCPStore(place.address, place.port, timeout=longer)


def roll_call(
    store: dist.Store, place: Place, me: Member, timeout: float, beat: Callable[[str], None]
) -> tuple[int, list[Member]]:
    """Return this attempt's number and members. Keys outlive torchrun's restarts, so rank 0 opens a new attempt."""
    members: list[Member] = []
    joined = None

    def status() -> str:
        missing = sorted(set(range(me.size)) - {m.rank for m in members})
        present = ", ".join(f"rank {m.rank} from {m.host}" for m in members)
        return f"{len(members)} of {me.size} ranks joined ({present}); missing ranks: {missing}"

    store.add("attempt", me.rank == 0)
    advice = f"They never started, crashed, or were not given {place.address}:{place.port}. Start all with torchrun."
    for _ in waiting(timeout, status, advice, beat):
        attempt = store.add("attempt", 0)
        room: Any = dist.PrefixStore(f"attempt{attempt}", store)
        if attempt != joined:
            if place.agent_store and room.check(["complete"]):
                continue
            room.append("members", json.dumps(asdict(me)) + "\n")  # JSON, as anyone can write to the store
            joined = attempt
        complete = room.check(["complete"])
        members = [Member(**json.loads(line)) for line in room.get("members").splitlines()]
        members.sort(key=lambda member: member.rank)
        for one, other in zip(members, members[1:], strict=False):
            if one.size != other.size:
                sides = " and ".join(f"WORLD_SIZE={m.size} for rank {m.rank} on {m.host}" for m in (one, other))
                raise UserError(f"Ranks disagree: {sides}. Give every rank the same value.")
            if one.rank == other.rank and not place.agent_store:
                sides = " and ".join(f"pid {m.pid} on {m.host}" for m in (one, other))
                raise UserError(f"Two processes are rank {one.rank}: {sides}. Use one launcher, and one RANK each.")
        if complete:
            break
        if me.rank == 0 and len(members) == me.size:
            room.set("complete", "yes")
    return attempt, members


def gloo_interface(members: list[Member]) -> str | None:
    """The interface that reaches the others. Gloo's own guess, from the host name, is often 127.0.1.1."""
    if len({m.ip for m in members}) == 1:
        return socket.if_indextoname(1) if os.name == "posix" else None  # loopback
    if sys.platform == "linux":
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((max((m.ip for m in members), key=lambda ip: ip != LOOPBACK), 9))  # routes; sends nothing
            for _, name in socket.if_nameindex():
                with suppress(OSError):
                    address = fcntl.ioctl(probe, 0x8915, name.encode().ljust(40, b"\0"))[20:24]  # SIOCGIFADDR
                    if socket.inet_ntoa(address) == probe.getsockname()[0]:
                        return name
    return None
