"""What MPI and Slurm tell a process of its place in the job, and so which GPUs are its own."""

import os
import re
import zlib
from typing import NamedTuple

from optax_mup._lab.errors import UserError


class Task(NamedTuple):
    launcher: str
    rank: int
    size: int
    # The same two, among the tasks of its node.
    local_rank: int
    local_size: int


# In the order of `Task`. MPI comes first: inside a Slurm job, its tasks inherit the variables that
# Slurm gave to MPI's own daemon.
_VARIABLES = {
    "Open MPI": [f"OMPI_COMM_WORLD_{x}" for x in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    "MPICH or Intel MPI": ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    "Slurm": ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
}
# JAX takes a job's port from this range too.
_PORTS = range(61440, 65536)


def _number(name: str) -> int:
    # Slurm lists the tasks of all nodes, as in "8(x3),7".
    counts = re.sub(r"\(x\d+\)", "", os.environ[name]).split(",")
    if not all(map(str.isdecimal, counts)):
        raise UserError(f"the variable {name} is {os.environ[name]!r}. Unset it, or give a number.")
    return max(map(int, counts))


def task() -> Task | None:
    for launcher, names in _VARIABLES.items():
        if all(name in os.environ for name in names):
            return Task(launcher, *map(_number, names))
    return None


def own_gpus(task: Task | None) -> list[int] | None:
    """As JAX's `local_device_ids`: empty for all that the process sees, or None to let JAX choose.

    JAX would give a task one card even if it is alone on its node, and with a coordinator all.
    """
    if task is None or os.getenv("JAX_LOCAL_DEVICE_IDS"):
        return None
    if task.local_size == 1 or "SLURM_GPUS_PER_TASK" in os.environ:
        return []
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    # A task that sees fewer cards than its node has tasks has been given its own already.
    each = len(visible.split(",")) // task.local_size if visible else 1
    return list(range(task.local_rank * each, (task.local_rank + 1) * each))


def known_to_jax(task: Task) -> bool:
    """Whether JAX can find the job's first host. Open MPI named it only until version 5."""
    return task.launcher == "Slurm" or "OMPI_MCA_orte_hnp_uri" in os.environ


def local_coordinator(task: Task) -> str:
    """An address that all tasks of a job on one node agree on, where JAX cannot find one."""
    job = os.getenv("PMIX_NAMESPACE")
    if not job or task.local_size < task.size:
        raise UserError(
            f"{task.launcher} does not tell the processes where to meet. Add `--coordinator "
            "HOST:PORT`, with the host of rank 0 and a free port."
        )
    return f"127.0.0.1:{_PORTS[zlib.crc32(job.encode()) % len(_PORTS)]}"
