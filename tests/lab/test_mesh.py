import contextlib
import functools
import json
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from optax_mup._lab import entry
from tests.lab import bucket, processes
from tests.lab.helpers import CHEAP, SSO, metrics, shard, status, steps_saved

pytestmark = pytest.mark.usefixtures("workspace", "no_run_plots")


def in_two_processes(
    flags, second="", folders=(".", "."), setting=contextlib.nullcontext, then=None
):
    """Each has two CPU devices and a working folder. Returns the status and output of both.

    `then` is called with the two while they run.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags += f" --coordinator {address} --processes 2"
    how = {
        "options": {"jax_num_cpu_devices": 2, "jax_platforms": "cpu"},
        "environment": {"JAX_COORDINATOR_BIND_ADDRESS": address},
        "setting": setting,
    }
    with (
        processes.started(f"{flags} --process-id 0", "0.log", folders[0], **how) as one,
        processes.started(f"{flags} --process-id 1 {second}", "1.log", folders[1], **how) as two,
    ):
        if then:
            then(one, two)
        one.join(240)
        two.join(30)
    return [one.exitcode, two.exitcode], [Path(f"{i}.log").read_text() for i in range(2)]


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
@pytest.mark.xdist_group("sso_run")
def test_two_processes_train_as_one_does(sso_run):
    statuses, printed = in_two_processes(f"{SSO} --mesh-fsdp -1 --mesh-tensor 2")
    assert statuses == [0, 0], printed
    assert "Mesh: data 1, fsdp 2, tensor 2" in printed[0]
    assert "validation loss" not in printed[1]
    assert os.listdir("runs") == ["sso-1"]
    assert "coordinator" not in Path("runs/sso-1/config.toml").read_text()

    # The two wrote one checkpoint together, and one process on another mesh takes it up.
    run = Path("runs/sso-1/run.json")
    finished = json.loads(run.read_text())
    run.write_text(json.dumps(finished | {"status": "running"}))
    assert (
        entry.main(["train", "--resume", "runs/sso-1", "--mesh-fsdp", "1", "--mesh-tensor", "1"])
        == 0
    )
    assert json.loads(run.read_text())["validation_loss"] == finished["validation_loss"]
    assert steps_saved("runs/sso-1") == [20, 40]

    for two, one in zip(metrics("runs/sso-1"), metrics(sso_run.folder), strict=True):
        for key in ("loss", "validation_loss", "worst_ratio"):
            assert two[key] == pytest.approx(one[key], rel=1e-3) if key in one else key not in two


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
def test_processes_that_share_no_disk_train_only_if_no_checkpoint_is_wanted():
    Path("other/run").mkdir(parents=True)
    shutil.copy("text.txt", "other")
    flags = f"{CHEAP} --mesh-data -1 --out run"
    statuses, printed = in_two_processes(flags, folders=(".", "other"))
    assert statuses == [1, 1], printed
    assert all("run is not on a disk that every process sees" in text for text in printed)
    assert sorted(os.listdir()) == ["0.log", "1.log", "other", "text.txt"]

    statuses, printed = in_two_processes(f"{flags} --checkpoint-every 0", folders=(".", "other"))
    assert statuses == [0, 0], printed
    assert metrics("run")[-1]["step"] == 10
    assert not Path("run/checkpoints").exists()
    assert not os.listdir("other/run")


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
def test_two_tasks_of_open_mpi_5_find_each_other():
    def started(rank):
        place = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank, "LOCAL_SIZE": 2}
        environment = {f"OMPI_COMM_WORLD_{name}": str(x) for name, x in place.items()}
        return processes.started(
            f"{CHEAP} --mesh-data -1 --distributed --out a",
            f"{rank}.log",
            options={"jax_num_cpu_devices": 2, "jax_platforms": "cpu"},
            environment=environment | {"PMIX_NAMESPACE": f"prterun-host-{os.getpid()}@1"},
        )

    with started(0) as one, started(1) as two:
        one.join(240)
        two.join(30)
    assert [one.exitcode, two.exitcode] == [0, 0], Path("0.log").read_text()
    assert "Mesh: data 4," in Path("0.log").read_text()
    assert (status("a"), steps_saved("a")) == ("finished", [10])


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
def test_a_signal_to_one_process_stops_both_at_one_saved_step():
    Path("store/mine").mkdir(parents=True)
    flags = f"{CHEAP} --steps 100000 --mesh-fsdp -1 --checkpoint-every 40 --log-every 1000"
    run, setting = "store/mine/run", functools.partial(bucket.standing_in, "store")

    def stopped(number, which, ready):
        def send(*both):
            while not ready() and both[which].is_alive():
                time.sleep(0.01)
            os.kill(both[which].pid, number)

        statuses, printed = in_two_processes(
            f"{flags} --out gs://mine/run --resume", setting=setting, then=send
        )
        assert statuses == [75, 75], printed
        (step,) = {int(re.search(r"stopped on request after step (\d+)", x)[1]) for x in printed}
        assert (status(run), steps_saved(run)[-1], metrics(run)[-1]["step"]) == (
            ("preempted", step, step)
        )
        return step, printed[0]

    first, _ = stopped(signal.SIGTERM, 1, lambda: Path(run, "checkpoints/40").exists())
    # A resumed run gets Ctrl-C while it compiles, before JAX has been told of any step.
    second, printed = stopped(signal.SIGINT, 0, lambda: status(run) == "running")
    assert f"Resumed after step {first}" in printed
    assert 40 <= first < second


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
def test_each_process_reads_only_its_own_sequences_and_a_bad_one_stops_both():
    # The second half of the second batch belongs to process 1.
    starts = np.random.default_rng([0, 1]).integers(9 * 10**6 - 16, size=8)
    tokens = np.zeros(10**7, int)
    tokens[starts[-1]] = 999
    shard("t.bin", tokens)
    flags = CHEAP.replace("--data text.txt", "--tokens t.bin --vocabulary 256 --mesh-data -1")
    statuses, printed = in_two_processes(f"{flags} --sampling random --out a")
    assert statuses == [1, 1], printed
    assert "process 1 could not go on" in printed[0]
    assert "holds the token 999" in printed[1]
    assert (status("a"), metrics("a")[-1]["step"]) == ("failed", 1)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
def test_a_process_that_fails_inside_a_save_does_not_wait_for_the_other():
    flags = f"{CHEAP} --mesh-data -1 --out a"
    statuses, printed = in_two_processes(flags, setting=processes.the_leader_cannot_save)
    assert (statuses[0], status("a")) == (1, "failed"), printed
    assert "cannot write a/checkpoints: No space left" in printed[0]
    assert statuses[1] not in (0, 75)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "messages"),
    [
        ("--data absent.txt", ["process 1 could not go on", "absent.txt"]),
        ("--seed 1", ["differ in their settings"] * 2),
    ],
)
def test_bad_input_on_one_process_stops_both(second, messages):
    statuses, printed = in_two_processes(f"{CHEAP} --mesh-data -1", second)
    assert statuses == [1, 1]
    assert all(message in text for message, text in zip(messages, printed, strict=True)), printed
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mesh-data 4096", "has 4096 devices, but the run has"),
        ("--mesh-data -1 --mesh-fsdp -1", "one may be -1"),
        ("--mesh-tensor 0", "at least 1"),
        ("--processes 2", "go together"),
        ("--coordinator localhost --processes 2 --process-id 0", "host:port"),
        ("--coordinator localhost:65536", "host:port"),
        ("--coordinator localhost:1 --processes 2 --process-id 2", "Count from 0"),
    ],
)
def test_a_launch_that_cannot_work(flags, message, capsys):
    assert entry.main(f"{CHEAP} {flags}".split()) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_mesh_that_does_not_divide_the_model(capsys):
    assert entry.main(f"{CHEAP} --mesh-tensor 4".split()) == 1
    assert "heads (2) must be a multiple of `mesh_tensor` (4)" in capsys.readouterr().err
