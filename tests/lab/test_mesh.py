import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from optax_mup._lab import entry
from tests.lab.test_train import TINY, metrics

RUN = f"train {TINY} --steps 10 --log-every 2 --data text.txt"


def in_two_processes(flags, second="", folders=(".", ".")):
    """Each has two CPU devices and a working folder. Returns the status and output of both."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    started = [
        subprocess.Popen(
            [
                Path(sys.executable).with_name("optax-mup"),
                *f"{RUN} {flags} {own} --coordinator {address} --processes 2".split(),
            ],
            cwd=folder,
            env=os.environ | settings | {"JAX_COORDINATOR_BIND_ADDRESS": address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for own, folder in zip(("--process-id 0", f"--process-id 1 {second}"), folders, strict=True)
    ]
    try:
        printed = [process.communicate(timeout=240)[0] for process in started]
    finally:
        for process in started:
            process.kill()
    return [process.returncode for process in started], printed


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 30)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
def test_two_processes_train_as_one_does():
    statuses, printed = in_two_processes("--mesh-fsdp -1 --mesh-tensor 2")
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
    assert os.listdir("runs/sso-1/checkpoints") == ["10"]

    assert entry.main(RUN.split()) == 0
    for two, one in zip(metrics("runs/sso-1"), metrics("runs/sso-2"), strict=True):
        for key in ("loss", "validation_loss", "worst_ratio"):
            assert two[key] == pytest.approx(one[key], rel=1e-3) if key in one else key not in two


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two processes compute on CPUs")
def test_processes_that_share_no_disk_train_without_checkpoints():
    Path("other/run").mkdir(parents=True)
    shutil.copy("text.txt", "other")
    flags = "--mesh-data -1 --rule optax_adamw --learning-rate 0.01 --out run"
    statuses, printed = in_two_processes(flags, folders=(".", "other"))
    assert statuses == [0, 0], printed
    assert "No checkpoints" in printed[0]
    assert metrics("run")[-1]["step"] == 10
    assert not Path("run/checkpoints").exists()
    assert not os.listdir("other/run")


@pytest.mark.parametrize(
    ("second", "messages"),
    [
        ("--data absent.txt", ["process 1 could not start", "absent.txt"]),
        ("--seed 1", ["differ in their settings"] * 2),
    ],
)
def test_bad_input_on_one_process_stops_both(second, messages):
    statuses, printed = in_two_processes("--mesh-data -1", second)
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
        ("--coordinator localhost:1 --processes 2 --process-id 2", "Count from 0"),
    ],
)
def test_a_launch_that_cannot_work(flags, message, capsys):
    assert entry.main(f"{RUN} {flags}".split()) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_mesh_that_does_not_divide_the_model(capsys):
    assert entry.main(f"{RUN} --mesh-tensor 4".split()) == 1
    assert "heads (2) must be a multiple of `mesh_tensor` (4)" in capsys.readouterr().err


def test_distributed_outside_a_cluster(monkeypatch, capsys):
    def finds_none():
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", finds_none)
    assert entry.main(f"{RUN} --distributed".split()) == 1
    assert "`--distributed false`" in capsys.readouterr().err
