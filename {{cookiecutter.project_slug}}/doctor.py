"""Report on this machine, for pasting into a bug report, and say what would stop a launch.

    python doctor.py [--device TYPE] [--timeout SECONDS]

Started as train.py would be (torchrun, srun, mpirun), it also times an all-reduce between all ranks.
"""

from __future__ import annotations

import ipaddress
import os
import platform
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

import torch
import torch.distributed as dist

from engine.base.errors import UserError
from engine.launch.devices import Member, choose_device, obstacle, probe_hardware
from engine.launch.place import LAUNCHERS, Place, read_place
from engine.launch.world import World
from engine.settings.sources import read_flags
from engine.settings.values import convert

# Only variables that steer a launch are shown. The rest of the environment may hold secrets.
LAUNCH_VARIABLES = [
    *(name for pair in LAUNCHERS.values() for name in pair),
    *("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_STEP_NODELIST", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_DEBUG"),
]

Finding = tuple[str, str]  # a heading and its text; "PROBLEM" and "note" are for the verdict


def versions() -> Iterator[Finding]:
    yield "system", f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    for package in ("torch", "torch-geometric", "numpy", "tqdm", "pyyaml", "tensorboard"):
        try:
            yield package, metadata.version(package)
        except metadata.PackageNotFoundError:
            yield package, "not installed"
    builds = {name: getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu")}
    yield "build", ", ".join(f"{name} {version}" for name, version in builds.items() if version) or "CPU only"
    names = [name for name in dist.Backend.backend_list if name not in ("undefined", "fake")]
    yield "back ends", ", ".join(filter(dist.is_backend_available, names))


def devices(wanted: str) -> Iterator[Finding]:
    me = Member(0, 1, socket.gethostname())
    probe_hardware(me)
    name_of = getattr(torch.get_device_module(me.accelerator), "get_device_name", str) if me.count else str
    yield "devices", ", ".join(f"{me.accelerator}:{n} {name_of(n)}" for n in range(me.count)) or "the CPU"
    yield "hidden by", me.visible or "no visible-devices variable"
    if reason := obstacle(replace(me, size=2)):
        yield "note", f"Several ranks will run on the CPU: {reason}."
    tools = [tool for tool in ("nvidia-smi", "rocm-smi", "hy-smi", "xpu-smi", "npu-smi") if shutil.which(tool)]
    if tools and not me.count:
        yield "note", f"{tools[0]} is installed. If it lists a device, install that vendor's build of torch."
    try:
        choose_device(wanted, me, [me])
    except UserError as error:
        yield "PROBLEM", str(error)


def resolve(name: str) -> list[str]:
    try:
        return sorted({str(entry[4][0]) for entry in socket.getaddrinfo(name, None)})
    except (OSError, UnicodeError):
        return []


def network(place: Place) -> Iterator[Finding]:
    host = socket.gethostname()
    for name in filter(None, dict.fromkeys([host, "localhost", place.address])):
        yield "resolves", f"{name} -> {', '.join(resolve(name)) or 'nothing'}"
    if not resolve(socket.getfqdn()):
        yield "note", "This machine's name does not resolve. Give torchrun --local-addr 127.0.0.1, as `make` does."
    elif resolve(host) and all(ipaddress.ip_address(ip.split("%")[0]).is_loopback for ip in resolve(host)):
        yield "note", f"{host} resolves to loopback. For several nodes, give an IP address as the master address."
    if place.address and not resolve(place.address):
        yield "PROBLEM", f"MASTER_ADDR={place.address} does not resolve. Use the IP address of rank 0's host."
    interfaces = [name for _, name in socket.if_nameindex()]
    yield "interfaces", ", ".join(interfaces)
    if unknown := set(filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))) - set(interfaces):
        yield "PROBLEM", f"GLOO_SOCKET_IFNAME names {', '.join(sorted(unknown))}, which is not here. Unset it."
    if place.rank == 0 and not place.agent_store:
        port = place.port or int(re.sub(r"\D", "", os.environ.get("MASTER_PORT", "")) or 29500)
        try:
            socket.create_server(("127.0.0.1", port)).close()
            yield "port", f"{port} is free"
        except (OSError, OverflowError) as error:
            yield "PROBLEM" if place.port else "note", f"Port {port} cannot be used ({error}). Set another MASTER_PORT."


def shared_memory() -> Iterator[Finding]:
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free / 2**20
        yield "shared memory", f"{free:,.0f} MiB free"
        if free < 512:
            yield "note", "Loader workers and NCCL need shared memory. In Docker, pass --shm-size 8g."


def all_reduce(wanted: str, timeout: float) -> Iterator[Finding]:
    with World() as world:
        world.join(wanted, timeout)
        for count, label in ((1, "4 bytes"), (2**22, "16 MiB")):
            seconds = []
            for _ in range(6):
                world.watchdog.beat("timing an all-reduce")
                values, start = torch.full((count,), world.rank + 1.0, device=world.device), time.perf_counter()
                dist.all_reduce(values)
                last = float(values[-1])  # waits for the device
                seconds.append(time.perf_counter() - start)
                if last != world.size * (world.size + 1) / 2 or not values.eq(last).all():
                    raise UserError(f"An all-reduce on {world.device} gave a wrong sum. Suspect the driver or network.")
            yield "all-reduce", f"{label} between {world.size} ranks in {min(seconds) * 1000:.2f} ms"


def main() -> None:
    findings = list(versions())
    findings += [("variable", f"{name}={os.environ[name]}") for name in LAUNCH_VARIABLES if name in os.environ]
    place, wanted, timeout = Place(), "auto", 60.0
    try:
        flags = read_flags(sys.argv[1:])
        wanted, timeout = flags.pop("device", wanted), convert("timeout", flags.pop("timeout", timeout), float)
        if flags:
            raise SystemExit(__doc__)
        place = read_place(os.environ)
    except UserError as error:
        findings.append(("PROBLEM", str(error)))
    findings += [*devices(wanted), *network(place), *shared_memory()]
    problems = [text for heading, text in findings if heading == "PROBLEM"]

    def show(lines: list[Finding]) -> None:
        for heading, text in lines if place.rank == 0 or problems else []:
            print(f"{heading:16}{text}", flush=True)

    show(sorted(findings, key=lambda finding: {"note": 1, "PROBLEM": 2}.get(finding[0], 0)))
    if place.address and not problems:
        show(list(all_reduce(wanted, timeout)))
    show([("verdict", f"{len(problems)} problem(s) above would stop a launch" if problems else "ready to train")])
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
