"""MPI and srun give each rank its number, but no place to meet. This derives one that all ranks agree on."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping


def meeting_place(env: Mapping[str, str], rank_name: str, size: int) -> dict[str, str]:
    """MASTER_ADDR and MASTER_PORT. The address is empty if the launcher's variables do not tell it."""
    nodes = env.get("SLURM_STEP_NODELIST", "") if env.get("SLURM_STEP_NUM_TASKS") == str(size) else ""
    first_node = re.sub(r"\[(\d+).*?\]", r"\1", nodes).split(",")[0]
    is_one_node = str(size) in (env.get("OMPI_COMM_WORLD_LOCAL_SIZE"), env.get("MPI_LOCALNRANKS"))
    step = None if "OMPI" in rank_name else env.get("SLURM_STEP_ID")  # of mpirun's ranks, only remote ones have it
    job = repr((env.get("SLURM_JOB_ID"), step, env.get("PMIX_NAMESPACE")))
    port = 20000 + int(hashlib.blake2b(job.encode()).hexdigest(), 16) % 10000
    address = "localhost" if is_one_node or (nodes and nodes == first_node) else first_node
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
