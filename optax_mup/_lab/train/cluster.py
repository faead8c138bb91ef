"""Joins the processes of a run, and makes them start or stop together."""

import contextlib
import os
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from numpy.typing import ArrayLike

from optax_mup._lab import storage
from optax_mup._lab.config import LAUNCH_KEYS, SOURCE_KEYS, Config
from optax_mup._lab.data.corpus import Corpus
from optax_mup._lab.errors import Abort, UserError
from optax_mup._lab.train import launchers

# How long a network disk may take to show a new file to the other hosts.
_DISK_SECONDS = 5


def _meeting(config: Config, task: launchers.Task | None) -> dict[str, Any]:
    """The arguments that tell JAX where the processes meet, or none if it is to find out."""
    if config.processes is not None:
        place = {"num_processes": config.processes, "process_id": config.process_id}
    elif task and (config.coordinator or not launchers.known_to_jax(task)):
        place = {"num_processes": task.size, "process_id": task.rank}
    elif config.coordinator:
        raise UserError(
            "`coordinator` is set, but neither Slurm nor MPI started this process. Give "
            "`--processes` and `--process-id` too."
        )
    else:
        return {}
    given: dict[str, Any] = {"coordinator_address": config.coordinator}
    if task and not config.coordinator:
        address = launchers.local_coordinator(task)
        given = {"coordinator_address": address, "coordinator_bind_address": address}
    return given | place | {"cluster_detection_method": "deactivate"}


def join(config: Config) -> None:
    if not (config.distributed or config.coordinator):
        return
    task = launchers.task()
    meeting, gpus = _meeting(config, task), launchers.own_gpus(task)
    try:
        jax.distributed.initialize(**meeting, local_device_ids=gpus)
    except Exception as error:  # Each kind of cluster that JAX asks has errors of its own.
        if meeting:
            raise UserError(
                f"cannot join the processes at {meeting['coordinator_address']}: "
                f"{storage.reason(error)}. Give `--coordinator` process 0's host and a free port."
            ) from error
        raise UserError(
            "`distributed` is set, but JAX found no TPU pod, Slurm or MPI job that it can join "
            f"({storage.reason(error)}). Give `--coordinator`, `--processes` and `--process-id`, "
            "or `--distributed false` for one machine."
        ) from error


def idle_gpus() -> str | None:
    """A notice if Slurm gave a node GPUs that its tasks cannot share out evenly."""
    names = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_NUM_NODES")
    per_node, nodes = (
        int(text) if text.isdecimal() else 0 for text in (os.getenv(n, "") for n in names)
    )
    if jax.distributed.is_initialized() and per_node * nodes > jax.device_count():
        return (
            f"Only {jax.device_count()} of the job's {per_node * nodes} GPUs are in use. "
            f"Start it with --ntasks-per-node={per_node}."
        )
    return None


def leads() -> bool:
    """Whether this is the one process that prints and writes."""
    return jax.process_index() == 0


def _from_each(numbers: ArrayLike) -> np.ndarray:
    """Every process's `numbers`, stacked."""
    own = np.array([numbers], np.uint32)
    return process_allgather(own, tiled=True) if jax.process_count() > 1 else own


def first_of(own: bool) -> int | None:
    """The first process for which `own` is true, if any."""
    each = _from_each(own)
    return int(each.argmax()) if each.any() else None


def from_leader(text: str) -> str:
    """Process 0's `text`, on every process."""
    if not (length := _from_each(len(text))[0]):
        return ""
    return "".join(map(chr, _from_each([*map(ord, text.ljust(length)[:length])])[0]))


def all_see(folder: Path) -> bool:
    """Whether the leader's folder is on a shared disk, and not just one of the same name.

    The leader makes a file in it, or in the nearest folder above that exists, and all look for it.
    """
    if jax.process_count() == 1 or storage.in_bucket(folder):
        return True
    sign = next(filter(os.path.isdir, (folder, *folder.parents)), folder) / f".{uuid.uuid4().hex}"
    with together(), storage.writing(folder):
        if leads():
            sign.touch()
    sign, deadline = Path(from_leader(str(sign))), time.monotonic() + _DISK_SECONDS
    while not os.path.exists(sign) and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = bool(_from_each(os.path.exists(sign)).all())
    if leads():
        sign.unlink()
    return seen


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Raises on every process if a `UserError` is raised on one. All must enter the block."""
    try:
        yield
    except UserError:
        first_of(True)
        raise
    if (failed := first_of(False)) is not None:
        raise UserError(f"process {failed} could not go on. Its own message says why.")


@contextlib.contextmanager
def aborting() -> Iterator[None]:
    """For a block with collectives, where a process that fails cannot tell the rest, and exits."""
    try:
        yield
    except UserError as error:
        raise Abort(error) if jax.process_count() > 1 else error from error.__cause__


def require_same_run(config: Config, corpus: Corpus) -> None:
    """Refuses processes that differ in their settings or corpus, by comparing checksums."""
    settings = config.model_dump_json(exclude={*SOURCE_KEYS, *LAUNCH_KEYS}).encode()
    for name, own in (("settings", zlib.crc32(settings)), ("text", corpus.checksum)):
        sums = _from_each(own)
        if (differs := sums != sums[0]).any():
            raise UserError(
                f"processes 0 and {differs.argmax()} differ in their {name}. Give every process "
                "the same config, flags and `--data`."
            )
