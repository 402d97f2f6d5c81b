"""Devices: ask torch what there is. ROCm and Hygon DCU answer as cuda, Intel as xpu, Ascend as npu."""

from __future__ import annotations

import ctypes
import os
import sys
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from engine.base.errors import UserError
from engine.settings.values import Settings


@dataclass
class Member:
    """What a process tells the others about itself at the roll-call."""

    rank: int
    size: int  # of the world, as this process was told
    host: str
    ip: str = ""
    pid: int = 0
    local_rank: int | None = None
    cores: int = 0  # equal for ranks that may use the same ones
    accelerator: str = ""  # the device type that this torch was built for
    count: int = 0  # of usable devices
    backend: str = ""  # that can run DDP on them
    visible: str = ""  # the variables that hide devices
    first_id: str = ""  # tells one GPU a task, each numbered 0, from one GPU that tasks share


def probe_hardware(member: Member) -> None:
    hiding = [name for name in sorted(os.environ) if name.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))]
    member.visible = " ".join(f"{name}={os.environ[name]}" for name in hiding)
    if not torch.accelerator.is_available():  # ask this first: with none usable, torch 2.6 raises below
        member.accelerator = "cuda" if torch.backends.cuda.is_built() else ""
        return
    kind = member.accelerator = str(torch.accelerator.current_accelerator())
    member.count = torch.accelerator.device_count()
    for backend in ("gloo", dist.Backend.default_device_backend_map.get(kind, "gloo")):
        if dist.is_backend_available(backend) and kind in dist.Backend.backend_capability.get(backend, []):
            member.backend = backend
    if properties := getattr(torch.get_device_module(kind), "get_device_properties", None):
        member.first_id = str(getattr(properties(0), "uuid", ""))


def obstacle(member: Member) -> str:
    """Why this member cannot train on an accelerator, if it cannot."""
    if not member.accelerator:
        return "this build of torch finds no accelerator"
    if not member.count:
        hidden = f", or {member.visible} hides them" if member.visible else ""
        return f"torch finds no usable {member.accelerator} device (none is here, the driver is missing or old{hidden})"
    if member.size > 1 and not member.backend:
        return f"this torch has no backend for several ranks on {member.accelerator}"
    return ""


def choose_device(wanted: str, me: Member, members: list[Member]) -> torch.device:
    kind, _, number = wanted.partition(":")
    if number:
        raise UserError(
            f"--device {wanted} would put every rank on one device. Pass --device {kind}, "
            f"and choose devices with the visible-devices variable, such as CUDA_VISIBLE_DEVICES={number}."
        )
    if kind == "auto":
        kind = common_device_type(members)
    if kind == "cpu":
        return torch.device("cpu")
    if obstacle(me) or kind != me.accelerator:
        reason = obstacle(me) or f"this torch offers {me.accelerator}"
        raise UserError(f"--device {kind} cannot be used: {reason}. Mend that, or pass --device auto or --device cpu.")
    sharing = [m for m in members if (m.host, m.visible, m.first_id) == (me.host, me.visible, me.first_id)]
    indices = [device_index(member, position) for position, member in enumerate(sharing)]
    if max(indices) >= me.count or len(set(indices)) < len(indices):
        raise UserError(
            f"{len(sharing)} rank(s) on {me.host} ask for {kind} devices {indices}, but it has {me.count} "
            f"({me.visible or 'no visible-devices variable is set'}). Each rank needs its own: "
            f"pass --nproc-per-node {me.count}, or --device cpu."
        )
    return torch.device(kind, indices[sharing.index(me)])


def common_device_type(members: list[Member]) -> str:
    kinds = {"cpu" if obstacle(member) else member.accelerator: member for member in members}
    if len(kinds) > 1:
        sides = "; ".join(f"rank {m.rank} on {m.host} has {kind} {obstacle(m)}".strip() for kind, m in kinds.items())
        raise UserError(f"Ranks would train on different devices: {sides}. Mend that node, or pass --device cpu.")
    return next(iter(kinds))


def device_index(member: Member, position: int) -> int:
    """`position` is the member's among those that see the same devices."""
    if member.count == 1:
        return 0
    return position if member.local_rank is None else member.local_rank


def hides_devices_from_neighbours(neighbours: list[Member]) -> bool:
    """As Slurm's --gpus-per-task does: ranks of one host each see one device, under the same number."""
    views = {(member.count, member.visible) for member in neighbours}
    return len(neighbours) > 1 and views == {(1, neighbours[0].visible)}


def ranks_on_my_cores(neighbours: list[Member], me: Member) -> list[int]:
    """Only this one, if the launcher gave each rank its own."""
    return [member.rank for member in neighbours if member.cores == me.cores]


def tune_process(device: torch.device, neighbours: list[Member], me: Member) -> None:
    if len(neighbours) > 1 and "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it; other launchers do not
        rivals = ranks_on_my_cores(neighbours, me)
        torch.set_num_threads(max(1, torch.get_num_threads() // len(rivals)))
    if sys.platform == "linux" and device.type == "cpu" and len(neighbours) > 1:
        with suppress(OSError, AttributeError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # so gloo's threads do not pre-empt each other
            ctypes.CDLL(None).mallopt(-3, 2**25)  # glibc: reuse freed tensors of up to 32 MiB rather than remap them,
            ctypes.CDLL(None).mallopt(-1, 2**28)  # and keep up to 256 MiB for that


def take_share_of_cores(neighbours: list[Member], me: Member) -> None:
    """For ranks that compute on the CPU. Otherwise one rank's gloo threads wait behind another rank's work."""
    rivals = ranks_on_my_cores(neighbours, me)
    with suppress(OSError, AttributeError):  # only Linux has these
        cores = sorted(os.sched_getaffinity(0))
        if len(rivals) > 1 and len(cores) % len(rivals) == 0:
            share = len(cores) // len(rivals)
            start = rivals.index(me.rank) * share
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), cores[start : start + share])


def release_memory() -> None:
    """After a copy of the whole state is freed, glibc would keep it."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def own_cores() -> int:
    """A checksum of the cores that this process may use."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    return zlib.crc32(str(cores).encode())


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32")


def check_precision(precision: str, device: torch.device) -> None:
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    not_emulated = {"including_emulation": False} if device.type == "cuda" else {}
    if precision == "bf16" and supported and not supported(**not_emulated):
        raise UserError(f"{device} has no hardware for bf16. Pass --precision fp16 or --precision fp32.")


def set_arithmetic(config: Settings, device: torch.device, cleanup: ExitStack) -> None:
    """Apply the settings that change how numbers are rounded."""
    check_precision(config.precision, device)
    if config.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = config.tf32
        torch.backends.cudnn.allow_tf32 = config.tf32
    if config.deterministic:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_num_threads(1)  # each number of threads splits a sum in its own way
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
