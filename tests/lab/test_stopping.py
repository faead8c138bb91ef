"""Signals, damaged checkpoints, and disks and devices that are too small."""

import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from optax_mup._lab.train import learner, loop, sizes
from tests.lab.helpers import (
    CHEAP,
    assert_same_run,
    before_step,
    main,
    metrics,
    saved,
    status,
    steps_saved,
    terminate,
)

pytestmark = pytest.mark.usefixtures("workspace", "no_run_plots")


def one_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.slow_except("0")
@pytest.mark.parametrize("every", [0, 4])
def test_sigterm_saves_that_step_and_the_run_ends_as_an_unbroken_one(every, capsys):
    before = signal.getsignal(signal.SIGTERM)
    with before_step(6, terminate):
        assert main(f"{CHEAP} --checkpoint-every {every} --out a") == 75
    assert "after step 6, which is saved" in one_line(capsys)
    assert (status("a"), steps_saved("a")[-1]) == ("preempted", 6)
    assert signal.getsignal(signal.SIGTERM) == before
    assert main("train --resume a --checkpoint-every 4") == 0
    assert main(f"{CHEAP} --checkpoint-every 4 --out b") == 0
    assert steps_saved("a") == [8, 10]
    assert_same_run("a", "b")


def test_sigterm_in_the_last_step_finishes_a_run_but_stops_an_experiment():
    with before_step(10, terminate):
        assert main(f"{CHEAP} --out a") == 0
    with before_step(10, terminate):
        assert main(f"{CHEAP.replace('train', 'sweep')} --out b") == 75
    assert [status(file.parent) for file in Path("b").rglob("run.json")] == ["finished"]


@pytest.mark.slow
@pytest.mark.usefixtures("in_the_foreground")
@pytest.mark.skipif(os.name == "nt", reason="it sends a POSIX signal")
@pytest.mark.parametrize("module", ["numpy", "jax._src.lib", "flax.nnx"])
def test_ctrl_c_while_the_command_loads(module):
    command = [Path(sys.executable).with_name("optax-mup"), *CHEAP.split()]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.split()[-1] == module)
        process.send_signal(signal.SIGINT)
        rest = [line for line in process.stderr if not line.startswith("import time")]
    assert (process.returncode, rest) == (130, ["optax-mup: interrupted.\n"])
    assert not Path("runs").exists()


@pytest.mark.usefixtures("in_the_foreground")
def test_ctrl_c_in_a_callback_of_the_garbage_collector_is_not_lost(capsys):
    def collect():
        gc.callbacks.append(lambda *_: (gc.callbacks.pop(), signal.raise_signal(signal.SIGINT)))
        gc.collect(0)

    with before_step(3, collect):
        assert main(f"{CHEAP} --out a") == 130
    assert (status("a"), one_line(capsys)) == ("interrupted", "optax-mup: interrupted.")


@pytest.mark.usefixtures("in_the_foreground")
@pytest.mark.slow_except("compare c.toml --seeds 0")
@pytest.mark.parametrize("command", ["train --resume", "compare c.toml --seeds 0"])
def test_ctrl_c_saves_that_step_and_the_run_ends_as_an_unbroken_one(command, capsys):
    Path("c.toml").touch()
    flags = CHEAP.replace("train", command)
    with before_step(6, lambda: signal.raise_signal(signal.SIGINT)):
        assert main(f"{flags} --out a") == 130
    assert "after step 6, which is saved" in capsys.readouterr().out
    (run,) = (file.parent for file in Path("a").rglob("run.json"))
    assert (status(run), steps_saved(run)) == ("interrupted", [6])
    assert main(f"{flags} --out a") == 0
    assert main(f"{CHEAP} --out b") == 0
    jax.tree.map(np.testing.assert_array_equal, saved(run), saved("b"))


def largest_file(folder):
    files = Path(folder).glob("default/ocdbt.process_0/d/*")
    return max(files, key=lambda file: file.stat().st_size)


def change_a_byte(folder):
    content = bytearray(largest_file(folder).read_bytes())
    content[len(content) // 2] ^= 1
    largest_file(folder).write_bytes(content)


def save_again(folder, change, checksums):
    """Orbax itself finds nothing wrong with the result."""
    arrays, item = jax.tree.map(np.array, saved("a")), folder.absolute() / "default"
    arrays["params"]["head/kernel"][0, 0] += change
    kept = json.loads((item / "_METADATA").read_text())["custom_metadata"] if checksums else None
    writer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    writer.save(item, args=ocp.args.StandardSave(arrays, custom_metadata=kept), force=True)


DAMAGE = {
    "a changed byte": change_a_byte,
    "a changed value": lambda folder: save_again(folder, 1e-3, checksums=True),
    "NaN, with no checksums": lambda folder: save_again(folder, np.nan, checksums=False),
    "a short file": lambda folder: os.truncate(largest_file(folder), 100),
    "a missing file": lambda folder: largest_file(folder).unlink(),
    "empty metadata": lambda folder: [file.write_text("") for file in folder.rglob("*_METADATA")],
}


@pytest.mark.slow_except("a changed value", "NaN, with no checksums")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_passed_over_and_kept(damage, capsys):
    flags = f"{CHEAP} --checkpoint-every 2"
    with before_step(6, terminate):
        assert main(f"{flags} --out a") == 75
    DAMAGE[damage](Path("a/checkpoints/6"))
    capsys.readouterr()
    assert main("train --resume a") == 0
    printed = capsys.readouterr()
    assert "the checkpoint a/checkpoints/6 is damaged" in printed.out
    assert "Resumed after step 4" in printed.out
    assert not printed.err
    assert Path("a/damaged-checkpoint-6/default").is_dir()
    assert main(f"{flags} --out b") == 0
    assert_same_run("a", "b")


@pytest.mark.slow_except("failure0", "failure2")
@pytest.mark.parametrize(
    "failure",
    [
        ValueError("UNAVAILABLE: HTTP response code: 503"),
        RuntimeError("Backend Error, 503"),
        PermissionError(errno.EACCES, "Permission denied"),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
    ],
)
def test_a_checkpoint_that_is_only_out_of_reach_is_not_passed_over(failure, capsys):
    with before_step(6, terminate):
        assert main(f"{CHEAP} --checkpoint-every 2 --out a") == 75
    capsys.readouterr()
    wrapped = Exception("Encountered error while reading array index")
    wrapped.__cause__ = failure
    with mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", side_effect=wrapped):
        assert main("train --resume a") == 1
    assert "cannot load the checkpoint a/checkpoints/6" in one_line(capsys)
    assert (steps_saved("a"), metrics("a")[-1]["step"]) == ([4, 6], 6)


def test_a_users_copy_of_a_checkpoint_and_damaged_metrics_do_not_stop_a_resume(capsys):
    assert main(f"{CHEAP} --checkpoint-every 2 --out a") == 0
    finished = json.loads(Path("a/run.json").read_text())
    shutil.copytree("a/checkpoints/8", "a/checkpoints/keep_12")
    first = Path("a/metrics.jsonl").read_bytes().splitlines(keepends=True)[0]
    for content, told in {first + b"\0\0\n[1]\n": "damaged lines", b"": "lacks records"}.items():
        Path("a/metrics.jsonl").write_bytes(content)
        Path("a/run.json").write_text(json.dumps(finished | {"status": "running"}))
        assert main("train --resume a") == 0
        assert told in capsys.readouterr().out
        run = json.loads(Path("a/run.json").read_text())
        assert run["validation_loss"] == finished["validation_loss"]
    assert Path("a/damaged-metrics.jsonl").read_bytes().endswith(b"[1]\n")
    assert Path("a/checkpoints/keep_12/default").exists()


@pytest.mark.slow
def test_a_pattern_means_the_same_when_the_run_resumes(monkeypatch):
    Path("e[1]").mkdir()
    monkeypatch.chdir("e[1]")
    Path("a.jsonl").write_text('{"text": "one more document"}\n' * 50)
    with before_step(2, terminate):
        assert main(f"{CHEAP} --data **/*.jsonl") == 75
    assert main("train --resume runs/optax_adamw-1") == 0


@pytest.mark.usefixtures("in_the_foreground")
def test_ctrl_c_lets_a_save_end(monkeypatch):
    real = ocp.CheckpointManager.save

    def save(self, step, **named):
        if step == 4:
            signal.raise_signal(signal.SIGINT)
        return real(self, step, **named)

    monkeypatch.setattr(ocp.CheckpointManager, "save", save)
    assert main(f"{CHEAP} --checkpoint-every 4 --out a") == 130
    assert steps_saved("a") == [4, 5]


def test_a_full_disk_leaves_a_true_status_and_a_run_that_resumes(monkeypatch, capsys):
    real = Path.open

    def no_room(self, mode="r", *rest, **named):
        if "r" not in mode:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(self, mode, *rest, **named)

    with monkeypatch.context() as disk, before_step(5, lambda: disk.setattr(Path, "open", no_room)):
        assert main(f"{CHEAP} --checkpoint-every 2 --out a") == 1
    assert "cannot write a/metrics.jsonl: No space left on device" in one_line(capsys)
    assert (status("a"), steps_saved("a")) == ("failed", [2, 4])
    assert main("train --resume a") == 0
    assert not [name for name in os.listdir("a") if "failed" in name or "draft" in name]


def test_a_checkpoint_that_cannot_be_written_fails_the_run(capsys):
    with before_step(1, Path("a/checkpoints").touch):
        assert main(f"{CHEAP} --out a") == 1
    assert "cannot write a/checkpoints" in one_line(capsys)
    assert status("a") == "failed"


def test_training_goes_on_while_a_checkpoint_is_written(monkeypatch):
    """The first checkpoint cannot be committed until two more steps have started."""
    real, go, waited = ocp.PyTreeCheckpointHandler.finalize, [], []

    def finalize(self, folder):
        deadline = time.monotonic() + 20
        while not go and time.monotonic() < deadline:
            time.sleep(0.01)
        waited.append(bool(go))
        real(self, folder)

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "finalize", finalize)
    with before_step(7, lambda: go.append(True)):
        assert main(f"{CHEAP} --checkpoint-every 5 --out a") == 0
    assert (waited, steps_saved("a")) == ([True, True], [5, 10])


@pytest.mark.parametrize(
    "flags", ["--width 1000000", "--layers 1000000000", "--batch-size 1000000000000"]
)
def test_a_run_that_cannot_fit_is_refused_untraced(flags, monkeypatch, capsys):
    monkeypatch.delattr(loop, "Learner")
    assert main(f"{CHEAP} {flags}") == 1
    assert "GB a device, and each has" in one_line(capsys)
    assert not Path("runs").exists()


def test_a_step_that_cannot_fit_is_refused_unallocated(monkeypatch, capsys):
    monkeypatch.setattr(sizes, "capacity", lambda _: 150_000)
    monkeypatch.delattr(learner.Learner, "initialize")
    assert main(f"{CHEAP} --out a") == 1
    assert "raise `accumulation_steps` or set `remat`" in one_line(capsys)
    assert status("a") == "failed"


def test_a_device_that_runs_out_of_memory(capsys):
    def exhausted():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to...")

    with before_step(3, exhausted):
        assert main(f"{CHEAP} --out a") == 1
    assert "a device ran out of memory" in one_line(capsys)
    assert (status("a"), metrics("a")[-1]["step"]) == ("failed", 2)
