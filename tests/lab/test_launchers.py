"""Jobs of Slurm and MPI, as their variables describe them. Nothing here opens a connection."""

import os
import sys
from unittest import mock

import jax
import pytest
from jax._src import distributed
from jax._src.clusters import ClusterEnv, OmpiCluster, SlurmCluster

from optax_mup._lab import terminal
from optax_mup._lab.config import Config
from optax_mup._lab.train import cluster
from tests.lab.helpers import CHEAP, main

pytestmark = pytest.mark.usefixtures("workspace")
BY_HAND = {"coordinator": "first:8476", "processes": 16, "process_id": 11}
ALL, EIGHT = "all", {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


def slurm(rank, count, each):
    job = {"JOB_ID": 7, "STEP_NODELIST": "node[01-02]", "STEP_TASKS_PER_NODE": f"{each}(x2)"}
    job |= {"PROCID": rank, "NTASKS": count, "LOCALID": rank % each}
    return {f"SLURM_{name}": value for name, value in job.items()}


def open_mpi(rank, count, each):
    place = {"RANK": rank, "SIZE": count, "LOCAL_RANK": rank % each, "LOCAL_SIZE": each}
    job = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
    return job | {"PMIX_NAMESPACE": "prterun-first-7021@1"}


def hydra(rank, count, each):
    local = {"MPI_LOCALRANKID": rank % each, "MPI_LOCALNRANKS": each}
    return {"PMI_RANK": rank, "PMI_SIZE": count} | local


@pytest.fixture
def inside(monkeypatch):
    """Sets a job's variables. JAX then does all but connect, and asks no cloud where it is."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI", "MPI_", "CUDA_VISIBLE", "JAX_COORD")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(ClusterEnv, "_cluster_types", [OmpiCluster, SlurmCluster])
    for name in ("_jax", "config"):
        monkeypatch.setattr(distributed, name, mock.Mock())
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    return lambda job: [monkeypatch.setenv(name, str(value)) for name, value in job.items()]


def joined(**keys):
    cluster.join(Config(distributed=True, **keys))
    state = distributed.global_state
    options = dict(call.args for call in distributed.config.update.call_args_list)
    cards = options.get("jax_cuda_visible_devices", ALL)
    return state.coordinator_address, state.num_processes, state.process_id, cards


@pytest.mark.parametrize("launcher", [slurm, open_mpi, hydra])
@pytest.mark.parametrize("keys", [BY_HAND, {"coordinator": "first:8476"}])
@pytest.mark.parametrize(
    ("each", "more", "cards"),
    [
        (8, {}, "3"),
        (8, EIGHT, "3"),
        (1, {}, ALL),
        (1, EIGHT, ALL),
        (2, EIGHT, "4,5,6,7"),
        (8, {"CUDA_VISIBLE_DEVICES": "3"}, ALL),
        (2, {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_PER_TASK": 4}, ALL),
        (8, {"JAX_LOCAL_DEVICE_IDS": "5"}, "5"),
    ],
)
def test_with_a_coordinator_a_task_takes_its_own_cards(inside, launcher, keys, each, more, cards):
    inside(launcher(11, 16, each) | more)
    assert joined(**keys) == ("first:8476", 16, 11, cards)


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (slurm(11, 16, 8) | EIGHT, ("node01:61447", 16, 11, "3")),
        (slurm(1, 2, 1) | EIGHT, ("node01:61447", 2, 1, ALL)),
        (
            open_mpi(11, 16, 8) | {"OMPI_MCA_orte_hnp_uri": "8192.0;tcp://first:34911"},
            ("first:61442", 16, 11, "3"),
        ),
        (open_mpi(3, 8, 8), ("127.0.0.1:65334", 8, 3, "3")),
        (slurm(0, 1, 1) | open_mpi(3, 8, 8), ("127.0.0.1:65334", 8, 3, "3")),
    ],
    ids=["Slurm", "a task a node", "Open MPI 4", "Open MPI 5", "Open MPI 5 inside Slurm"],
)
def test_distributed_finds_the_job(inside, job, expected):
    inside(job)
    assert joined() == expected


def test_a_process_started_by_hand_in_a_batch_script_takes_all_cards(inside):
    inside({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 16})
    assert joined(**BY_HAND) == ("first:8476", 16, 11, ALL)


@pytest.mark.parametrize(
    ("job", "flags", "message"),
    [
        ({}, "--distributed", "`--distributed false`"),
        ({}, "--coordinator first:8476", "Give `--processes` and `--process-id`"),
        (open_mpi(11, 16, 8), "--distributed", "Add `--coordinator HOST:PORT`"),
        (slurm(1, 2, 1) | open_mpi(11, 16, 8), "--distributed", "Add `--coordinator HOST:PORT`"),
        (hydra(1, 2, 2), "--distributed", "Add `--coordinator HOST:PORT`"),
        (open_mpi(0, 2, 2) | {"OMPI_MCA_orte_hnp_uri": "1.0;"}, "--distributed", "Could not parse"),
        ({"OMPI_MCA_orte_hnp_uri": "1.0;tcp://first:1"}, "--distributed", "OMPI_COMM_WORLD_SIZE"),
        (slurm(0, 2, 1) | {"SLURM_NTASKS": ""}, "--distributed", "SLURM_NTASKS is ''"),
        (hydra(2, 2, 2), "--coordinator first:8476", "cannot join the processes at first:8476"),
    ],
)
def test_a_job_that_cannot_be_joined_gets_one_line(inside, job, flags, message, capsys):
    inside(job)
    assert main(f"{CHEAP} {flags}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_terminal_that_open_mpi_makes_up_gets_no_progress_bar(inside, monkeypatch):
    monkeypatch.setattr(sys, "stdout", mock.Mock(isatty=lambda: True))
    assert terminal.console().is_terminal
    inside(open_mpi(0, 2, 2))
    assert not terminal.console().is_terminal


def test_idle_gpus_are_told(inside, monkeypatch):
    inside({"SLURM_STEP_NUM_NODES": 2, "SLURM_GPUS_ON_NODE": 8})
    assert cluster.idle_gpus() is None
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "device_count", lambda: 12)
    assert "12 of the job's 16 GPUs" in cluster.idle_gpus()
    monkeypatch.setattr(jax, "device_count", lambda: 16)
    assert cluster.idle_gpus() is None
