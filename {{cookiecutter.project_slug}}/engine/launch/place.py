"""This process's place among the others, from the variables that its launcher has set."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from engine.base.errors import UserError

LOOPBACK = "127.0.0.1"
LAUNCHERS = {  # the variables for rank and size; in this order, because torchrun and mpirun inherit Slurm's
    "torchrun": ("RANK", "WORLD_SIZE"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # not SLURM_NTASKS, which sbatch sets for its one process
}


@dataclass
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    address: str = ""  # of the store where ranks meet; none for a lone process
    port: int = 0
    agent_store: bool = False  # torchrun serves the store, rather than rank 0


def read_place(env: Mapping[str, str]) -> Place:
    launcher = find_launcher(env)
    if launcher is None:
        return Place()
    rank_name, size_name = LAUNCHERS[launcher]
    size = whole_variable(env, size_name, 1, 1_000_000)
    place = Place(whole_variable(env, rank_name, 0, size - 1), size)
    place.agent_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if "LOCAL_RANK" in env:
        place.local_rank = whole_variable(env, "LOCAL_RANK", 0, 1_000_000)
    if size == 1 and not place.agent_store:
        return place
    if launcher != "torchrun":  # the others name no meeting place, so derive one that all ranks agree on
        env = {"MASTER_ADDR": derived_address(env, place), "MASTER_PORT": derived_port(env, launcher), **env}
    if not env.get("MASTER_ADDR"):
        raise UserError(f"{size_name}={size}, but MASTER_ADDR is not set. Set it on each rank to rank 0's host.")
    place.address = LOOPBACK if env["MASTER_ADDR"] == "localhost" else env["MASTER_ADDR"]  # not ::1 for some ranks
    place.port = whole_variable(env, "MASTER_PORT", 1, 65535)
    return place


def find_launcher(env: Mapping[str, str]) -> str | None:
    in_slurm_shell = "SLURM_PTY_PORT" in env  # `srun --pty bash`: its other tasks will never run this program
    for launcher, names in LAUNCHERS.items():
        if all(name in env for name in names) and not (launcher == "srun" and in_slurm_shell):
            return launcher
    is_half_set = any(name in env for name in LAUNCHERS["torchrun"])
    return "torchrun" if is_half_set else None


def whole_variable(env: Mapping[str, str], name: str, least: int, most: int) -> int:
    if not env.get(name, "").strip().isdecimal() or not least <= int(env[name]) <= most:
        seen = f"{name}={env[name]!r}" if name in env else f"{name} is not set"
        raise UserError(f"{seen}, but this launch needs a whole number from {least} to {most} on each rank.")
    return int(env[name])


def derived_address(env: Mapping[str, str], place: Place) -> str:
    if str(place.size) in (env.get("OMPI_COMM_WORLD_LOCAL_SIZE"), env.get("MPI_LOCALNRANKS")):
        return LOOPBACK
    started_by_srun = env.get("SLURM_PROCID") == str(place.rank) and env.get("SLURM_STEP_NUM_TASKS") == str(place.size)
    nodes = env.get("SLURM_STEP_NODELIST", "") if started_by_srun else ""
    first_node = re.sub(r"\[(\d+).*?\]", r"\1", nodes).split(",")[0]
    return LOOPBACK if nodes and nodes == first_node else first_node


def derived_port(env: Mapping[str, str], launcher: str) -> str:
    # mpirun starts its remote ranks through srun, so only they have a step.
    step = None if launcher == "Open MPI" else env.get("SLURM_STEP_ID")
    job = [env.get("SLURM_JOB_ID"), step, env.get("PMIX_NAMESPACE")]
    return str(20000 + zlib.crc32(str(job).encode()) % 10000)
