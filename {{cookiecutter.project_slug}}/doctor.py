"""Report on this machine, for pasting into a bug report, and say what would stop a launch.

    python doctor.py [--device TYPE] [--timeout SECONDS]

Started as train.py would be (torchrun, srun, mpirun), it also times an all-reduce between all ranks.
"""

from __future__ import annotations

import argparse
import ipaddress
import os
import platform
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from importlib import metadata

import torch
import torch.distributed as dist

import train
from ddp_extras.devices import check_devices, hiding_variables, why_no_accelerator

# Only variables that steer a launch are shown. The rest of the environment may hold secrets.
LAUNCH_VARIABLES = [
    *(name for pair in train.LAUNCHERS.items() for name in pair),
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
    if not train.HAS_EXTRAS:
        yield "note", "ddp_extras/ needs torch 2.6 or newer, so train.py will do without it."


def devices(wanted: str) -> Iterator[Finding]:
    try:
        device, backend = train.choose_device("auto")
        module = getattr(torch, device.type)
        count = 0 if device.type == "cpu" else module.device_count()
        name_of = getattr(module, "get_device_name", str)
        yield "devices", ", ".join(f"{device.type}:{n} {name_of(n)}" for n in range(count)) or "the CPU"
        yield "hidden by", hiding_variables()
        if backend == "gloo":
            yield "note", f"Several ranks will run on the CPU: {why_no_accelerator()}."
        tools = [tool for tool in ("nvidia-smi", "rocm-smi", "hy-smi", "xpu-smi", "npu-smi") if shutil.which(tool)]
        if tools and not count:
            yield "note", f"{tools[0]} is installed. If it lists a device, install that vendor's build of torch."
        train.choose_device(wanted)
    except train.UserError as error:
        if wanted != "cpu":
            yield "PROBLEM", str(error)


def resolve(name: str) -> list[str]:
    try:
        return sorted({str(entry[4][0]) for entry in socket.getaddrinfo(name, None)})
    except (OSError, UnicodeError):
        return []


def network(rank: int, address: str, port: int) -> Iterator[Finding]:
    host = socket.gethostname()
    for name in dict.fromkeys([host, "localhost", address]):
        yield "resolves", f"{name} -> {', '.join(resolve(name)) or 'nothing'}"
    if not resolve(socket.getfqdn()):
        yield "note", "This machine's name does not resolve. Give torchrun --local-addr 127.0.0.1, as `make` does."
    elif resolve(host) and all(ipaddress.ip_address(ip.split("%")[0]).is_loopback for ip in resolve(host)):
        yield "note", f"{host} resolves to loopback. For several nodes, give an IP address as the master address."
    if not resolve(address):
        yield "PROBLEM", f"MASTER_ADDR={address} does not resolve. Use the IP address of rank 0's host."
    interfaces = [name for _, name in socket.if_nameindex()]
    yield "interfaces", ", ".join(interfaces)
    if unknown := set(filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))) - set(interfaces):
        yield "PROBLEM", f"GLOO_SOCKET_IFNAME names {', '.join(sorted(unknown))}, which is not here. Unset it."
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        tried = port or int(re.sub(r"\D", "", os.environ.get("MASTER_PORT", "")) or 29500)
        try:
            socket.create_server(("127.0.0.1", tried)).close()
            yield "port", f"{tried} is free"
        except (OSError, OverflowError) as error:
            yield "PROBLEM" if port else "note", f"Port {tried} cannot be used ({error}). Set another MASTER_PORT."


def shared_memory() -> Iterator[Finding]:
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free / 2**20
        yield "shared memory", f"{free:,.0f} MiB free"
        if free < 512:
            yield "note", "Loader workers and NCCL need shared memory. In Docker, pass --shm-size 8g."


def all_reduce(wanted: str, timeout: float) -> Iterator[Finding]:
    with train.distributed(wanted, timeout) as device:
        rank, size = dist.get_rank(), dist.get_world_size()
        if train.HAS_EXTRAS:
            check_devices(device, wanted, "fp32", train.all_gather)
        for count, label in ((1, "4 bytes"), (2**22, "16 MiB")):
            seconds = []
            for _ in range(6):
                train.job.seconds_left = timeout
                values, start = torch.full((count,), rank + 1.0, device=device), time.perf_counter()
                dist.all_reduce(values)
                last = float(values[-1])  # waits for the device
                seconds.append(time.perf_counter() - start)
                if last != size * (size + 1) / 2 or not values.eq(last).all():
                    raise train.UserError(f"An all-reduce on {device} gave a wrong sum. Suspect the driver or network.")
            yield "all-reduce", f"{label} between {size} ranks in {min(seconds) * 1000:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", help="auto, or a device type such as cpu or cuda")
    parser.add_argument("--timeout", type=float, default=60.0, help="seconds to wait for the other ranks")
    flags = parser.parse_args()
    findings = list(versions())
    findings += [("variable", f"{name}={os.environ[name]}") for name in LAUNCH_VARIABLES if name in os.environ]
    rank, size, address, port = 0, 1, "127.0.0.1", 0
    try:
        rank, size, address, port = train.read_launcher(os.environ)
    except (KeyError, ValueError, train.UserError) as error:
        findings.append(("PROBLEM", train.explain(error)))
    findings += [*devices(flags.device), *network(rank, address, port), *shared_memory()]
    problems = [text for heading, text in findings if heading == "PROBLEM"]

    def show(lines: list[Finding]) -> None:
        for heading, text in lines if rank == 0 or problems else []:
            print(f"{heading:16}{text}", flush=True)

    show(sorted(findings, key=lambda finding: {"note": 1, "PROBLEM": 2}.get(finding[0], 0)))
    if size > 1 and not problems:
        show(list(all_reduce(flags.device, flags.timeout)))
    show([("verdict", f"{len(problems)} problem(s) above would stop a launch" if problems else "ready to train")])
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
